// What every kernel may use. No header of the toolkit is included anywhere, so that NVRTC alone can compile them.
#pragma once

typedef long long i64;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ inline float float_infinity() { return __int_as_float(0x7f800000); }
__device__ inline double double_infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
__device__ inline i64 global_thread() { return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; }

// Into registers, as runs of four that are STRIDE runs apart.
template <int STRIDE, int COUNT>
__device__ __forceinline__ void read_fours(const void* from, int first_run, float (&values)[COUNT]) {
#pragma unroll
    for (int at = 0; at < COUNT; at += 4) {
        const float4 four = static_cast<const float4*>(from)[at / 4 * STRIDE + first_run];
        values[at] = four.x, values[at + 1] = four.y, values[at + 2] = four.z, values[at + 3] = four.w;
    }
}

// The sum over each aligned run of `lanes` lanes, in a fixed order. The whole warp must call it.
__device__ inline double lane_sum(double value, int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// Likewise the greatest.
__device__ inline double lane_max(double value, int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) value = fmax(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

// The sum over the block, in a fixed order. The whole block must call it; `spare` holds a value for each warp.
__device__ inline double block_sum(double value, double* spare) {
    value = lane_sum(value, WARP);
    if (threadIdx.x % WARP == 0) spare[threadIdx.x / WARP] = value;
    __syncthreads();
    double total = 0;
    for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) total += spare[warp];
    __syncthreads();
    return total;
}
