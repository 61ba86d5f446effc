// Rows and centroids as the scans read them: the fast space times `shrink`, rounded to fp32 or fp16.
//
// Each gets two facts, its rounded squared length and how far the rounding moved it. decide.cu rests on those, so
// what is too large for fp16 can be clamped, and what is too small can be dropped.
#include "common.cuh"

constexpr double GREATEST_HALF = 65504, LEAST_HALF = 1.0 / 16384;
constexpr int SLAB = 32;
// Beyond any real score, and still finite when doubled.
constexpr float PADDING_BIAS = 8e37f;

__device__ inline double clamped(double value) { return fmin(fmax(value, -GREATEST_HALF), GREATEST_HALF); }

// Stores `value` at `at`, and returns it as it was stored.
__device__ inline double store(double value, void* out, i64 at, bool as_half) {
    if (!as_half) return static_cast<float*>(out)[at] = value;
    return from_half(static_cast<half_bits*>(out)[at] = to_half(fabs(value) < LEAST_HALF ? 0.0 : clamped(value)));
}

// ROW_LANES lanes for each row. `packed` is [row][depth]. A squared length of -1 marks a skipped row.
extern "C" __global__ void pack_rows(ROWS_PARAMETERS, i64 rows, const unsigned char* skipped, double shrink, int depth,
                                     int as_half, void* packed, float2* facts) {
    const i64 row = global_thread() / ROW_LANES;
    const int lane = threadIdx.x % ROW_LANES;
    const bool used = row < rows && !(skipped && skipped[row]);
    double square = 0, moved = 0;
    for (int column = lane; row < rows && column < depth; column += ROW_LANES) {
        const double value = used && column < columns ? ROWS.frame.fast(ROWS.value(row, column), column) * shrink : 0.0;
        const double stored = store(value, packed, row * depth + column, as_half);
        square += stored * stored;
        moved += (value - stored) * (value - stored);
    }
    square = lane_sum(square, ROW_LANES);
    moved = lane_sum(moved, ROW_LANES);
    if (lane == 0 && row < rows)
        facts[row] = {used ? static_cast<float>(square) : -1.0f, __double2float_ru(sqrt(moved))};
}

// A warp for each of the `pitch` slots, which holds centroid `order[slot]`, or is padding if that is -1.
//
// `panels` holds -c: as [slab][slot][SLAB] in fp16, or as [column][slot] in fp32. `drifts` gets how far each centroid
// is from `previous`. `extremes` holds the bits of floats that start at 0: the greatest rounding of a centroid
// beyond `dropped`, relative to its length, and then each group's greatest drift.
extern "C" __global__ void pack_centroids(const double* vectors, int columns, const double* centroids, const int* order,
                                          int pitch, int width, double shrink, int depth, int as_half, float error,
                                          float dropped, void* panels, float* bias, float2* facts, double* previous,
                                          float* drifts, unsigned* extremes) {
    const Frame frame{vectors, columns};
    const i64 slot = global_thread() / WARP;
    const int lane = threadIdx.x % WARP;
    if (slot >= pitch) return;
    const i64 cluster = order[slot];
    double square = 0, moved = 0, rounded = 0, drift = 0;
    for (i64 column = lane; column < depth; column += WARP) {
        double value = 0;
        if (cluster >= 0 && column < columns) {
            const i64 at = cluster * columns + column;
            value = -frame.fast(centroids[at], column) * shrink;
            if (previous) drift += frame.square(centroids[at], previous[at], column), previous[at] = centroids[at];
        }
        const i64 at = as_half ? (column / SLAB * pitch + slot) * SLAB + column % SLAB : column * pitch + slot;
        const double stored = store(value, panels, at, as_half), near = as_half ? clamped(value) : value;
        square += stored * stored;
        moved += (value - stored) * (value - stored);
        rounded += (near - stored) * (near - stored);
    }
    square = lane_sum(square, WARP), moved = lane_sum(moved, WARP);
    rounded = sqrt(lane_sum(rounded, WARP)), drift = sqrt(lane_sum(drift, WARP));
    if (lane != 0) return;
    bias[slot] = cluster >= 0 ? static_cast<float>(square * (1.0 - error) / 2) : PADDING_BIAS;
    facts[slot] = {static_cast<float>(square), __double2float_ru(sqrt(moved))};
    if (rounded > dropped) atomicMax(extremes, __float_as_uint(__double2float_ru((rounded - dropped) / sqrt(square))));
    if (previous && cluster >= 0) {
        drifts[cluster] = __double2float_ru(drift * shrink);
        atomicMax(extremes + 1 + slot / width, __float_as_uint(drifts[cluster]));
    }
}
