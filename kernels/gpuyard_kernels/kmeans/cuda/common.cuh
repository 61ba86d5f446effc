// What the k-means kernels share.
#pragma once
#include "basics.cuh"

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

// Where a row's first column is in the fast space. Its next one is TILE_ROWS further on.
__device__ inline i64 tile_offset(i64 row, int depth) {
    return row / TILE_ROWS * depth * TILE_ROWS + row % TILE_ROWS;
}
