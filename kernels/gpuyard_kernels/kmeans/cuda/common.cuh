// What the k-means kernels share. No header is included, so that NVRTC alone can compile them.
#pragma once

typedef long long i64;
typedef unsigned long long u64;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
// The fast space is stored as [tile][depth][TILE_ROWS], padded with zeros; depth is a multiple of DEPTH_STEP.
constexpr int TILE_ROWS = 128;
constexpr int DEPTH_STEP = 8;

// The input as it lies in memory: float32 or float64, with strides in bytes.
struct Table {
    const char* data;
    i64 row_stride, column_stride;
    int is_double, columns;

    __device__ double raw(i64 row, int column) const {
        const char* place = data + row * row_stride + column * column_stride;
        return is_double ? *reinterpret_cast<const double*>(place) : *reinterpret_cast<const float*>(place);
    }
};
#define TABLE_PARAMETERS const void *data, i64 row_stride, i64 column_stride, int is_double, int columns
#define TABLE Table{static_cast<const char*>(data), row_stride, column_stride, is_double, columns}

// The frame's origin, gain and fill for NaN, one after the other.
struct Frame {
    const double* vectors;
    int columns;

    __device__ double gain(int column) const { return vectors[columns + column]; }
    __device__ double filled(double value, int column) const {
        return value == value ? value : vectors[2 * columns + column];
    }
    __device__ float fast(double value, int column) const { return (value - vectors[column]) * gain(column); }
    // One column's share of the true squared distance.
    __device__ double square(double value, double centroid, int column) const {
        const double gap = (filled(value, column) - centroid) * gain(column);
        return gap * gap;
    }
};

__device__ inline float float_infinity() { return __int_as_float(0x7f800000); }
__device__ inline double double_infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
__device__ inline i64 global_thread() { return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x; }

// Where a row's first column is in the fast space. Its next one is TILE_ROWS further on.
__device__ inline i64 tile_offset(i64 row, int depth) {
    return row / TILE_ROWS * depth * TILE_ROWS + row % TILE_ROWS;
}

// The sum over each aligned run of `lanes` lanes, in a fixed order. The whole warp must call it.
__device__ inline double lane_sum(double value, int lanes) {
    for (int step = lanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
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
