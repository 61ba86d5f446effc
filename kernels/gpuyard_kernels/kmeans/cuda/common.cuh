// What the k-means kernels share. A launch sees one chunk of rows, numbered from 0.
#pragma once
#include "strided.cuh"

// Chunks start at multiples of STRIP rows, and no floating-point sum crosses a strip. So no answer depends on how
// the rows are split between chunks or cards.
constexpr int STRIP = 128;
// The lanes that share a row when it is read in float64.
constexpr int ROW_LANES = 8;

// A vector of each kind, one after the other.
struct Frame {
    const double* vectors;
    int columns;

    __device__ double origin(int column) const { return vectors[column]; }
    __device__ double gain(int column) const { return vectors[columns + column]; }
    __device__ double center(int column) const { return vectors[2 * columns + column]; }
    __device__ double scale(int column) const { return vectors[3 * columns + column]; }
    // What 1 in a row that is kept as fp16 stands for.
    __device__ double half_unit(int column) const { return vectors[4 * columns + column]; }

    __device__ double fast(double value, int column) const { return (value - origin(column)) * gain(column); }
    // One column's share of the true squared distance.
    __device__ double square(double value, double centroid, int column) const {
        const double gap = (value - centroid) * gain(column);
        return gap * gap;
    }
};

// The rows as a fit sees them: filled in and stretched, or brought back from fp16 if `compact`.
struct Rows {
    Table table;
    Frame frame;
    const double* stretch;
    int compact;

    __device__ __forceinline__ double value(i64 row, int column) const {
        const double raw = table.raw(row, column);
        if (compact) return fma(raw, frame.half_unit(column), frame.origin(column));
        const double filled = raw == raw ? raw : frame.center(column);
        return stretch ? __dmul_rn(filled, stretch[row]) : filled;
    }

    // The true squared distance, by ROW_LANES lanes; 0 if `cluster` is negative. The whole warp must call it.
    __device__ __forceinline__ double square(i64 row, const double* centroids, i64 cluster) const {
        double sum = 0;
        for (int column = threadIdx.x % ROW_LANES; cluster >= 0 && column < table.columns; column += ROW_LANES) {
            const double gap = (value(row, column) - centroids[cluster * table.columns + column]) * frame.gain(column);
            sum = fma(gap, gap, sum);
        }
        return lane_sum(sum, ROW_LANES);
    }
};
#define ROWS_PARAMETERS TABLE_PARAMETERS, const double *frame, const double *stretch, int compact
#define ROWS Rows{TABLE, Frame{frame, columns}, stretch, compact}
