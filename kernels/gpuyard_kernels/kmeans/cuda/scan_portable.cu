// The portable scan, in fp32 on any card.
//
// A block of 16 x 16 threads takes 128 rows past 128 (or 64) slots at a time. A thread holds 8 rows x 8 (or 4) slots
// in registers, in runs of four that are 64 apart, so that its reads of shared memory are float4s without bank
// conflicts. Slabs of 8 columns are double-buffered: one barrier for each slab.
#include "ptx.cuh"
#include "scan.cuh"

constexpr int SIDE = 16, RUN = 4, SLAB = 8;

__device__ __forceinline__ int spread(int thread, int item) {
    return (item / RUN * SIDE + thread) * RUN + item % RUN;
}

// Four values of a packed row. Those in fp16 stay as bits in x and y, since converting would wait for the load.
__device__ __forceinline__ uint4 load_four(const char* row, int column, int half_rows) {
    if (!half_rows) return *reinterpret_cast<const uint4*>(row + column * 4);
    const uint2 pairs = *reinterpret_cast<const uint2*>(row + column * 2);
    return {pairs.x, pairs.y, 0, 0};
}

__device__ __forceinline__ float4 as_floats(uint4 four, int half_rows) {
    if (half_rows) return {from_half(four.x), from_half(four.x >> 16), from_half(four.y), from_half(four.y >> 16)};
    return {__uint_as_float(four.x), __uint_as_float(four.y), __uint_as_float(four.z), __uint_as_float(four.w)};
}

template <int THREAD_SLOTS>
struct Portable {
    static constexpr int TILE_ROWS = 128, HELD = TILE_ROWS / SIDE, SLOTS = THREAD_SLOTS, MATES = SIDE - 1;
    static constexpr int WIDTH = SLOTS * SIDE, LINE = WIDTH / RUN;
    // The spare run puts the two threads that store a row in different banks.
    static constexpr int ROW_LINE = TILE_ROWS / RUN + 1;

    struct Shared {
        float4 rows[2][SLAB * ROW_LINE], slots[2][SCAN_THREADS];
    };

    static __device__ __forceinline__ int place(int i) { return spread(threadIdx.x / SIDE, i); }
    static __device__ __forceinline__ int slot(int j) { return spread(threadIdx.x % SIDE, j); }

    template <typename Sink>
    static __device__ __forceinline__ void run(const Operands& in, const Tile& tile, Shared& shared, Sink& sink) {
        const int thread = threadIdx.x, across = thread % SIDE, down = thread / SIDE, side = thread % 2 * RUN;
        const char* my_row = static_cast<const char*>(in.packed) +
                             (static_cast<i64>(tile.row(thread / 2)) * in.depth + side) * (in.half_rows ? 2 : 4);
        // With the narrow tile the upper half of the threads loads what the lower half does, and stores it unread.
        const float* my_slots = static_cast<const float*>(in.panels) +
                                static_cast<i64>(thread / LINE % SLAB) * in.pitch + thread % LINE * RUN;
        uint4 next_row = load_four(my_row, 0, in.half_rows);
        float4 next_slots = *reinterpret_cast<const float4*>(my_slots + tile.from);
        int buffer = 0;
        sink.begin(tile);
        __syncthreads();  // The last tile may still be read.

        for (int first = tile.from; first < tile.to; first += WIDTH) {
            float scores[HELD][SLOTS];
            read_fours<SIDE>(in.bias + first, across, scores[0]);
#pragma unroll
            for (int i = 1; i < HELD; ++i)
#pragma unroll
                for (int j = 0; j < SLOTS; ++j) scores[i][j] = scores[0][j];
#pragma unroll 1
            for (int column = 0; column < in.depth; column += SLAB, buffer ^= 1) {
                // This buffer was last read two slabs ago, and the barrier of the slab between has been passed since.
                const float4 four = as_floats(next_row, in.half_rows);
                float* down_the_slab = reinterpret_cast<float*>(shared.rows[buffer] + side * ROW_LINE) + thread / 2;
                down_the_slab[0] = four.x, down_the_slab[ROW_LINE * RUN] = four.y;
                down_the_slab[2 * ROW_LINE * RUN] = four.z, down_the_slab[3 * ROW_LINE * RUN] = four.w;
                shared.slots[buffer][thread] = next_slots;
                __syncthreads();
                const bool wraps = column + SLAB == in.depth;
                const int next_column = wraps ? 0 : column + SLAB, next_first = wraps ? first + WIDTH : first;
                if (next_first < tile.to) {
                    next_row = load_four(my_row, next_column, in.half_rows);
                    const i64 offset = static_cast<i64>(next_column) * in.pitch + next_first;
                    next_slots = *reinterpret_cast<const float4*>(my_slots + offset);
                }
#pragma unroll
                for (int step = 0; step < SLAB; ++step) {
                    float y[HELD], c[SLOTS];
                    read_fours<SIDE>(shared.rows[buffer] + step * ROW_LINE, down, y);
                    read_fours<SIDE>(shared.slots[buffer] + step * LINE, across, c);
#pragma unroll
                    for (int i = 0; i < HELD; ++i)
#pragma unroll
                        for (int j = 0; j < SLOTS; ++j) scores[i][j] = fmaf(y[i], c[j], scores[i][j]);
                }
            }
#pragma unroll
            for (int i = 0; i < HELD; ++i) sink.offer(tile, i, scores[i], first);
            sink.reach(tile, first + WIDTH);
        }
    }
};

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 2) nearest_128(NEAREST_PARAMETERS) {
    __shared__ Portable<8>::Shared shared;
    nearest<Portable<8>>(NEAREST_ARGUMENTS, shared);
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 2) nearest_64(NEAREST_PARAMETERS) {
    __shared__ Portable<4>::Shared shared;
    nearest<Portable<4>>(NEAREST_ARGUMENTS, shared);
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS, 2) list_contenders(CONTENDER_PARAMETERS) {
    __shared__ Portable<4>::Shared shared;
    contenders<Portable<4>>(CONTENDER_ARGUMENTS, shared);
}
