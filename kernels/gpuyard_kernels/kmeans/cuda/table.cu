// Passes over the input as it lies in memory.
#include "common.cuh"

constexpr int HAS_NAN = 1, HAS_INFINITY = 2;
constexpr int MEASURE_LANES = 8;

// A thread for each value of `out`.
extern "C" __global__ void take_rows(TABLE_PARAMETERS, const i64* rows, i64 count, double* out) {
    const i64 at = global_thread();
    if (at < count * columns) out[at] = TABLE.raw(rows[at / columns], at % columns);
}

// A thread for each part and column; part p is rows p, p + parts, ..., so neighbours read neighbouring values.
// `out` is [part][present, total, squares, low, high][column].
extern "C" __global__ void column_moments(TABLE_PARAMETERS, i64 rows, const double* origin, const double* unit,
                                          const unsigned char* skipped, i64 parts, double* out) {
    const i64 part = global_thread() / columns;
    const int column = global_thread() % columns;
    if (part >= parts) return;
    double moments[5] = {0, 0, 0, double_infinity(), -double_infinity()};
    for (i64 row = part; row < rows; row += parts) {
        const double value = TABLE.raw(row, column);
        if (value != value || skipped[row]) continue;
        const double offset = (value - origin[column]) * unit[column];
        moments[0] += 1;
        moments[1] += offset;
        moments[2] += offset * offset;
        moments[3] = fmin(moments[3], value);
        moments[4] = fmax(moments[4], value);
    }
    for (int moment = 0; moment < 5; ++moment) out[(part * 5 + moment) * columns + column] = moments[moment];
}

// A thread for each row.
extern "C" __global__ void row_flags(TABLE_PARAMETERS, i64 rows, unsigned char* flags) {
    const i64 row = global_thread();
    if (row >= rows) return;
    int found = 0;
    for (int column = 0; column < columns; ++column) {
        const double value = TABLE.raw(row, column);
        found |= (value != value ? HAS_NAN : 0) | (fabs(value) == double_infinity() ? HAS_INFINITY : 0);
    }
    flags[row] = found;
}

// Writes a row of the input to place `at` of the fast space, or zeros if `row` is -1. Returns its squared norm.
__device__ inline double pack(Table table, Frame frame, i64 row, i64 at, int depth, float* tiles) {
    float* out = tiles + tile_offset(at, depth);
    double norm = 0;
    for (int column = 0; column < depth; ++column) {
        const bool real = row >= 0 && column < table.columns;
        const float value = real ? frame.fast(frame.filled(table.raw(row, column), column), column) : 0.0f;
        out[column * TILE_ROWS] = value;
        norm += static_cast<double>(value) * value;
    }
    return norm;
}

// A block for each tile, a thread for each of its rows. A norm of -1 marks a skipped row.
extern "C" __global__ void pack_rows(TABLE_PARAMETERS, const double* frame, i64 rows, const unsigned char* skipped,
                                     int depth, float* tiles, float* norms) {
    const i64 row = global_thread();
    const bool used = row < rows && !skipped[row];
    const float norm = pack(TABLE, Frame{frame, columns}, used ? row : -1, row, depth, tiles);
    if (row < rows) norms[row] = used ? norm : -1.0f;
}

// As pack_rows, for a list of rows.
extern "C" __global__ void pack_sample(TABLE_PARAMETERS, const double* frame, const i64* rows, i64 count, int depth,
                                       float* tiles) {
    const i64 at = global_thread();
    pack(TABLE, Frame{frame, columns}, at < count ? rows[at] : -1, at, depth, tiles);
}

// Each row's true distance to its centroid, MEASURE_LANES lanes to a row. `totals` is [block][squares, distances].
// Every thread of a block runs the same number of rounds, so the shuffles always see whole warps.
extern "C" __global__ void measure(TABLE_PARAMETERS, const double* frame, i64 rows, const int* labels,
                                   const double* centroids, float* distances, double* totals) {
    __shared__ double spare[WARP];
    const int lane = threadIdx.x % MEASURE_LANES;
    const i64 block_rows = blockDim.x / MEASURE_LANES;
    double squares = 0, lengths = 0;
    for (i64 first = blockIdx.x * block_rows; first < rows; first += gridDim.x * block_rows) {
        const i64 row = first + threadIdx.x / MEASURE_LANES;
        const i64 label = row < rows ? labels[row] : -1;
        double square = 0;
        for (int column = lane; label >= 0 && column < columns; column += MEASURE_LANES)
            square += Frame{frame, columns}.square(TABLE.raw(row, column), centroids[label * columns + column], column);
        square = lane_sum(square, MEASURE_LANES);
        if (lane == 0 && row < rows) {
            const double length = sqrt(square);
            distances[row] = label >= 0 ? length : -1.0;
            squares += square;
            lengths += length;
        }
    }
    squares = block_sum(squares, spare);
    lengths = block_sum(lengths, spare);
    if (threadIdx.x == 0) {
        totals[2 * blockIdx.x] = squares;
        totals[2 * blockIdx.x + 1] = lengths;
    }
}
