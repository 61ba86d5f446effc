// The tensor-core scan for any multiple of 64 columns. A warp holds the sums of 32 rows by 128 slots, and loads each
// slab of its rows while it multiplies the one before.
// Needs capability 7.0.
#include "scan_tensor.cuh"

struct Deep : TensorLayout {
    static constexpr int SLABS = 2, SLAB_PIECES = STAGE_PIECES / SLABS, WIDTH = SLAB_PIECES / LINE_PIECES;

    template <typename Sink>
    static __device__ __forceinline__ void run(const Operands& in, const Tile& tile, Shared& shared, Sink& sink) {
        __syncthreads();  // The last tile may still be read.
        fetch<SLABS>(in, 0, tile.from, shared, 0);
        const int slabs = in.depth / MMA_DEPTH;
        const bool idle = !tile.has(warp_place());
        const uint4* pieces[2][LANE_PIECES];
        Operand rows[SLABS][2];
        const auto load = [&](Operand(&operands)[2], int slab) {
#pragma unroll
            for (int half = 0; half < 2; ++half)
#pragma unroll
                for (int i = 0; i < LANE_PIECES; ++i) operands[half].pieces[i] = pieces[half][i][slab * LINE_PIECES];
        };
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
            for (int i = 0; i < LANE_PIECES; ++i) pieces[half][i] = row_piece(in, tile, half, i);
        load(rows[0], 0);
        sink.begin(tile);
        await_copies();
        __syncthreads();

        int buffer = 0;
        for (int first = tile.from; first < tile.to; first += WIDTH) {
            Step sums[WIDTH / STEP];
#pragma unroll
            for (int step = 0; step < WIDTH / STEP; ++step) start_from_bias(sums[step], shared.bias[buffer], step);
#pragma unroll 1
            for (int slab = 0; slab < slabs; slab += SLABS, buffer ^= 1) {
                const bool wraps = slab + SLABS == slabs;
                const int next_slab = wraps ? 0 : slab + SLABS, next_first = wraps ? first + WIDTH : first;
                if (next_first < tile.to) fetch<SLABS>(in, next_slab, next_first, shared, buffer ^ 1);
                if (!idle) {
#pragma unroll
                    for (int part = 0; part < SLABS; ++part) {
                        load(rows[1 - part], part ? next_slab : slab + 1);
#pragma unroll
                        for (int step = 0; step < WIDTH / STEP; ++step)
                            add_slab(sums[step], rows[part],
                                     shared.pieces[buffer] + part * SLAB_PIECES + step * STEP * LINE_PIECES);
                    }
                }
                await_copies();
                __syncthreads();
            }
            if (idle) continue;
#pragma unroll
            for (int step = 0; step < WIDTH / STEP; ++step) offer(sums[step], tile, first + step * STEP, sink);
            sink.reach(tile, first + WIDTH);
        }
    }
};

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 1) nearest_deep(NEAREST_PARAMETERS) {
    __shared__ TensorLayout::Shared shared;
    nearest<Deep>(NEAREST_ARGUMENTS, shared);
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 1) list_contenders_deep(CONTENDER_PARAMETERS) {
    __shared__ TensorLayout::Shared shared;
    contenders<Deep>(CONTENDER_ARGUMENTS, shared);
}
