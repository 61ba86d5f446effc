// The filter for any card: which rows could be nearer to a query than its worst neighbour so far.
//
// A block of 16 x 16 threads takes 128 queries by 128 lines, and a thread holds 8 x 8 products in registers. Slabs of
// 8 columns are widened to float32 on their way into double-buffered shared memory: one barrier for each slab. A
// thread's 8 lines are stored as two runs of four that are 64 apart, so that it reads float4s without bank conflicts.
#include "common.cuh"

constexpr int THREADS = 256, SIDE = 16, OWN = 8;

extern "C" __global__ void __launch_bounds__(THREADS, 2) mark_portably(FILTER_PARAMETERS) {
    __shared__ float4 storage[2 * 2 * PIECE * TILE / 4];
    float(*slabs)[2][PIECE][TILE] = reinterpret_cast<float(*)[2][PIECE][TILE]>(storage);  // [buffer][side]
    const Tile tile(queries);
    if (tile.first_line >= span) return;
    const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;
    const int side = threadIdx.x / TILE, place = threadIdx.x % TILE;
    const int line = place % 64 / 4 * OWN + place / 64 * 4 + place % 4;
    const half_bits* start = side ? lines + tile.first_line * depth : query_lines + tile.first_query * depth;
    const uint4* pieces = reinterpret_cast<const uint4*>(start + static_cast<i64>(line) * depth);
    const bool busy = tile.first_query + down * OWN < queries;

    float products[OWN][OWN] = {};
    uint4 next = pieces[0];
    for (int slab = 0; slab < depth / PIECE; ++slab) {
        // This buffer was last read two slabs ago, and the barrier of the slab between has been passed since.
        const unsigned pairs[4] = {next.x, next.y, next.z, next.w};
#pragma unroll
        for (int column = 0; column < PIECE; ++column)
            slabs[slab % 2][side][column][place] = from_half(static_cast<half_bits>(pairs[column / 2] >> column % 2 * 16));
        __syncthreads();
        if (slab + 1 < depth / PIECE) next = pieces[slab + 1];
        if (!busy) continue;
#pragma unroll
        for (int column = 0; column < PIECE; ++column) {
            float q[OWN], y[OWN];
            read_fours<SIDE>(slabs[slab % 2][0][column], down, q);
            read_fours<SIDE>(slabs[slab % 2][1][column], across, y);
#pragma unroll
            for (int i = 0; i < OWN; ++i)
#pragma unroll
                for (int j = 0; j < OWN; ++j) products[i][j] = fmaf(q[i], y[j], products[i][j]);
        }
    }

    Terms rows[OWN];
#pragma unroll
    for (int j = 0; j < OWN; ++j) rows[j] = static_cast<const Terms*>(terms)[tile.first_line + across * OWN + j];
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
        const i64 query = tile.first_query + down * OWN + i;
        if (query >= queries) break;
        const float scale = static_cast<const Terms*>(query_terms)[query].scale, cutoff = cutoffs[query];
        unsigned bits = 0;
#pragma unroll
        for (int j = 0; j < OWN; ++j) bits |= passes(products[i][j], rows[j], scale, cutoff) << j;
        static_cast<unsigned char*>(hits)[(query * span + tile.first_line) / 8 + across] = bits;
    }
}
