// The tensor-core scan for up to 256 columns. A warp holds its 32 rows in registers for the whole scan, so a row is
// read once, and shared memory serves only centroids.
// Needs capability 7.5.
#include "scan_tensor.cuh"

template <int SLABS>
struct Held : TensorLayout {
    static constexpr int SLAB_PIECES = STAGE_PIECES / SLABS, WIDTH = SLAB_PIECES / LINE_PIECES;

    template <typename Sink>
    static __device__ __forceinline__ void run(const Operands& in, const Tile& tile, Shared& shared, Sink& sink) {
        __syncthreads();  // The last tile may still be read.
        fetch<SLABS>(in, 0, tile.from, shared, 0);
        Operand rows[SLABS][2];
#pragma unroll
        for (int half = 0; half < 2; ++half)
#pragma unroll
            for (int i = 0; i < LANE_PIECES; ++i) {
                const uint4* piece = row_piece(in, tile, half, i);
#pragma unroll
                for (int slab = 0; slab < SLABS; ++slab) rows[slab][half].pieces[i] = piece[slab * LINE_PIECES];
            }
        sink.begin(tile);
        // Each step's scores are offered beside the next step's products, so the tensor cores never wait for minima.
        Step pending;
#pragma unroll
        for (int i = 0; i < HELD * SLOTS; ++i) score(pending, i / SLOTS, i % SLOTS) = 3e38f;
#pragma unroll 1
        for (int first = tile.from, buffer = 0; first < tile.to; first += WIDTH, buffer ^= 1) {
            await_copies();
            __syncthreads();
            if (first + WIDTH < tile.to) fetch<SLABS>(in, 0, first + WIDTH, shared, buffer ^ 1);
            if (!tile.has(warp_place())) continue;
#pragma unroll
            for (int step = 0; step < WIDTH / STEP; ++step) {
                Step sums;
                start_from_bias(sums, shared.bias[buffer], step);
#pragma unroll
                for (int slab = 0; slab < SLABS; ++slab)
                    add_slab(sums, rows[slab], shared.pieces[buffer] + slab * SLAB_PIECES + step * STEP * LINE_PIECES);
                offer(pending, tile, first + (step - 1) * STEP, sink);
                if (step == 0) sink.reach(tile, first);
#pragma unroll
                for (int i = 0; i < HELD * SLOTS; ++i)
                    score(pending, i / SLOTS, i % SLOTS) = score(sums, i / SLOTS, i % SLOTS);
            }
        }
        if (!tile.has(warp_place())) return;
        offer(pending, tile, tile.to - STEP, sink);
        sink.reach(tile, tile.to);
    }
};

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 1) nearest_held_64(NEAREST_PARAMETERS) {
    __shared__ TensorLayout::Shared shared;
    nearest<Held<2>>(NEAREST_ARGUMENTS, shared);
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 1) nearest_held_128(NEAREST_PARAMETERS) {
    __shared__ TensorLayout::Shared shared;
    nearest<Held<4>>(NEAREST_ARGUMENTS, shared);
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 1) nearest_held_256(NEAREST_PARAMETERS) {
    __shared__ TensorLayout::Shared shared;
    nearest<Held<8>>(NEAREST_ARGUMENTS, shared);
}
