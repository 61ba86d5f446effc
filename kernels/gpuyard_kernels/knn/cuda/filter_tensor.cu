// Needs capability 7.0.
// The filter on tensor cores: which rows could be nearer to a query than its worst neighbour so far.
//
// A block takes 128 queries by 128 lines, and each of its 8 warps 64 by 32, which is one word of hits for each
// query. Slabs of 32 columns are copied into double-buffered shared memory: one barrier for each slab.
#include "common.cuh"
#include "tensor_core.cuh"

constexpr int THREADS = 256, DOWN = 4, ACROSS = 2, SLAB_PIECES = TILE * LINE_PIECES;

__device__ __forceinline__ void start_slab(uint4* slab, const half_bits* lines, int depth) {
#pragma unroll
    for (int at = threadIdx.x, round = 0; round < SLAB_PIECES / THREADS; ++round, at += THREADS)
        start_copy(slab + at, reinterpret_cast<const uint4*>(lines + at / LINE_PIECES * depth) + at % LINE_PIECES);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) mark_on_tensor_cores(FILTER_PARAMETERS) {
    __shared__ uint4 slabs[2][2][SLAB_PIECES];  // [buffer][side]
    const Tile tile(queries);
    if (tile.first_line >= span) return;
    const int warp = threadIdx.x / WARP, top = warp / 4 * DOWN * MMA_LINES, left = warp % 4 * ACROSS * MMA_LINES;
    const bool busy = tile.first_query + top < queries;
    query_lines += tile.first_query * depth;
    lines += tile.first_line * depth;

    float sums[DOWN][ACROSS][8] = {};
    start_slab(slabs[0][0], query_lines, depth);
    start_slab(slabs[0][1], lines, depth);
    for (int next = MMA_DEPTH, buffer = 0; next <= depth; next += MMA_DEPTH, buffer ^= 1) {
        await_copies();
        __syncthreads();  // This slab has arrived, and every warp is done with the one before.
        if (next < depth) {
            start_slab(slabs[buffer ^ 1][0], query_lines + next, depth);
            start_slab(slabs[buffer ^ 1][1], lines + next, depth);
        }
        if (!busy) continue;
        Operand rows[ACROSS];
#pragma unroll
        for (int j = 0; j < ACROSS; ++j)
            rows[j] = load_columns(slabs[buffer][1] + (left + j * MMA_LINES) * LINE_PIECES, LINE_PIECES);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
            const Operand asked = load_rows(slabs[buffer][0] + (top + i * MMA_LINES) * LINE_PIECES, LINE_PIECES);
#pragma unroll
            for (int j = 0; j < ACROSS; ++j) multiply(sums[i][j], asked, rows[j]);
        }
    }
    if (!busy) return;

    Terms rows[ACROSS * 4];
#pragma unroll
    for (int j = 0; j < ACROSS * 4; ++j)
        rows[j] = static_cast<const Terms*>(terms)[tile.first_line + left + j / 4 * MMA_LINES + sum_column(j % 4)];
#pragma unroll
    for (int i = 0; i < DOWN * 2; ++i) {
        const i64 query = tile.first_query + top + i / 2 * MMA_LINES + sum_row(i % 2);
        const float scale = static_cast<const Terms*>(query_terms)[query].scale, cutoff = cutoffs[query];
        unsigned bits = 0;
#pragma unroll
        for (int j = 0; j < ACROSS * 4; ++j) {
            const float product = sums[i / 2][j / 4][j % 4 / 2 * 4 + i % 2 * 2 + j % 2];
            bits |= static_cast<unsigned>(passes(product, rows[j], scale, cutoff))
                    << (j / 4 * MMA_LINES + sum_column(j % 4));
        }
        bits |= __shfl_xor_sync(ALL_LANES, bits, ROW_MATE_A);
        bits |= __shfl_xor_sync(ALL_LANES, bits, ROW_MATE_B);
        if (query < queries && !(threadIdx.x & (ROW_MATE_A | ROW_MATE_B)))
            static_cast<unsigned*>(hits)[(query * span + tile.first_line + left) / 32] = bits;
    }
}
