// What the tensor-core scans share.
//
// A block of 8 warps takes 256 rows, 32 to a warp. No two warps share a row, so rows go from global memory straight
// to registers, from wherever a list says. The centroids pass through shared memory in stages of 16 KiB, and one
// stage is copied while the other is multiplied: one barrier for each stage.
#pragma once
#include "scan.cuh"
#include "tensor_core.cuh"

constexpr int STAGE_PIECES = 1024, STEP = 2 * MMA_LINES;

// A step is a warp's 32 rows by 32 slots: [half of the rows][half of the slots].
typedef float Step[2][2][8];

struct TensorLayout {
    static constexpr int TILE_ROWS = 256, HELD = 4, SLOTS = 8, MATES = ROW_MATE_A | ROW_MATE_B;

    struct Shared {
        uint4 pieces[2][STAGE_PIECES], bias[2][32];
    };

    static __device__ __forceinline__ int warp_place() { return threadIdx.x / WARP * STEP; }
    static __device__ __forceinline__ int place(int i) { return warp_place() + i / 2 * MMA_LINES + sum_row(i % 2); }
    static __device__ __forceinline__ int slot(int j) { return j / 4 * MMA_LINES + sum_column(j % 4); }

    // Where this lane's i-th piece of the first slab is, for one half of the warp's rows.
    static __device__ __forceinline__ const uint4* row_piece(const Operands& in, const Tile& tile, int half, int i) {
        const i64 row = tile.row(warp_place() + half * MMA_LINES + row_line(i));
        return static_cast<const uint4*>(in.packed) + row * (in.depth / 8) + piece_of(i);
    }

    // Starts to copy a stage: SLABS slabs of as many slots as fill it, and their bias.
    template <int SLABS>
    static __device__ __forceinline__ void fetch(const Operands& in, int slab, int first, Shared& shared, int buffer) {
        constexpr int SLAB_PIECES = STAGE_PIECES / SLABS;
        const i64 pitch = static_cast<i64>(in.pitch) * LINE_PIECES;
        const uint4* from = static_cast<const uint4*>(in.panels) + (slab + threadIdx.x / SLAB_PIECES) * pitch +
                            first * LINE_PIECES + threadIdx.x % SLAB_PIECES;
#pragma unroll
        for (int at = 0; at < STAGE_PIECES; at += SCAN_THREADS)
            start_copy(shared.pieces[buffer] + at + threadIdx.x, from + at / SLAB_PIECES * pitch + at % SLAB_PIECES);
        const uint4* bias = reinterpret_cast<const uint4*>(in.bias + first) + threadIdx.x;
        if (threadIdx.x < SLAB_PIECES / LINE_PIECES / 4) start_copy(shared.bias[buffer] + threadIdx.x, bias);
    }

    static __device__ __forceinline__ void start_from_bias(Step& sums, const uint4* stage_bias, int step) {
        const float* bias = reinterpret_cast<const float*>(stage_bias) + step * STEP;
#pragma unroll
        for (int j = 0; j < SLOTS; j += 2) {
            const float2 pair = *reinterpret_cast<const float2*>(bias + slot(j));
#pragma unroll
            for (int i = 0; i < HELD; ++i) score(sums, i, j) = pair.x, score(sums, i, j + 1) = pair.y;
        }
    }

    // `lines` are the step's slots in one slab.
    static __device__ __forceinline__ void add_slab(Step& sums, const Operand (&rows)[2], const uint4* lines) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const Operand slots = load_columns(lines + half * MMA_LINES * LINE_PIECES, LINE_PIECES);
            multiply(sums[0][half], rows[0], slots);
            multiply(sums[1][half], rows[1], slots);
        }
    }

    template <typename Sink>
    static __device__ __forceinline__ void offer(Step& sums, const Tile& tile, int first, Sink& sink) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            float scores[SLOTS];
#pragma unroll
            for (int j = 0; j < SLOTS; ++j) scores[j] = score(sums, i, j);
            sink.offer(tile, i, scores, first);
        }
    }

    static __device__ __forceinline__ float& score(Step& sums, int i, int j) {
        return sums[i / 2][j / 4][j % 4 / 2 * 4 + i % 2 * 2 + j % 2];
    }
};
