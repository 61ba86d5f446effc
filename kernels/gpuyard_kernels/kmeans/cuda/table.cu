// Passes over the input as it lies in memory.
#include "common.cuh"
#include "fixed_point.cuh"

constexpr int HAS_NAN = 1, HAS_INFINITY = 2;

// A thread for each value of `out`. Without a list of `rows`, it takes the first ones.
extern "C" __global__ void take_rows(TABLE_PARAMETERS, const i64* rows, i64 count, double* out) {
    const i64 at = global_thread();
    if (at < count * columns) out[at] = TABLE.raw(rows ? rows[at / columns] : at / columns, at % columns);
}

// Greater for a greater value, and never 0.
__device__ inline u64 in_order(double value) {
    const u64 bits = __double_as_longlong(value);
    return bits >> 63 ? ~bits : bits | 1ULL << 63;
}

// A thread for each strip and column. `out` is added to, and has these lines of `columns` words: the count, the
// greatest of -value, the greatest value, the limbs of the total and the limbs of the squares.
extern "C" __global__ void column_moments(TABLE_PARAMETERS, i64 rows, const double* origin, const double* unit,
                                          const unsigned char* skipped, u64* out) {
    const i64 first = global_thread() / columns * STRIP, line = columns;
    const int column = global_thread() % columns;
    double total = 0, squares = 0, low = double_infinity(), high = -double_infinity();
    u64 present = 0;
    for (i64 row = first; row < min(first + STRIP, rows); ++row) {
        const double value = TABLE.raw(row, column);
        if (value != value || (skipped && skipped[row])) continue;
        const double offset = (value - origin[column]) * unit[column];
        present += 1;
        total += offset;
        squares = fma(offset, offset, squares);
        low = fmin(low, value);
        high = fmax(high, value);
    }
    if (!present) return;
    out += column;
    atomicAdd(out, present);
    atomicMax(out + line, in_order(-low));
    atomicMax(out + 2 * line, in_order(high));
    add_value(out + 3 * line, line, total, WIDE_BASE);
    add_value(out + (3 + WIDE_LIMBS) * line, line, squares, WIDE_BASE);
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

// ROW_LANES lanes for each row. It is measured against its largest value, so that no square overflows or vanishes.
extern "C" __global__ void row_lengths(TABLE_PARAMETERS, i64 rows, const double* fill, const double* gain,
                                       double* lengths) {
    const i64 row = global_thread() / ROW_LANES;
    const int lane = threadIdx.x % ROW_LANES, end = row < rows ? columns : 0;
    const auto value = [&](int column) {
        const double raw = TABLE.raw(row, column);
        return (raw == raw ? raw : fill[column]) * gain[column];
    };
    double largest = 0, sum = 0;
    for (int column = lane; column < end; column += ROW_LANES) largest = fmax(largest, fabs(value(column)));
    largest = lane_max(largest, ROW_LANES);
    const double unit = largest > 1e100 ? ldexp(1.0, -600) : largest < 1e-100 ? ldexp(1.0, 600) : 1.0;
    for (int column = lane; column < end; column += ROW_LANES) {
        const double scaled = value(column) * unit;
        sum = fma(scaled, scaled, sum);
    }
    sum = lane_sum(sum, ROW_LANES);
    if (lane == 0 && row < rows) lengths[row] = sqrt(sum) / unit;
}

// Each row's true distance to its centroid; a block for each strip. `totals` is [limb][squares, distances].
extern "C" __global__ void measure(ROWS_PARAMETERS, i64 rows, const double* weights, const int* labels,
                                   const double* centroids, float* distances, u64* totals) {
    __shared__ double spare[WARP];
    double squares = 0, lengths = 0;
    for (int at = threadIdx.x / ROW_LANES; at < STRIP; at += blockDim.x / ROW_LANES) {
        const i64 row = static_cast<i64>(blockIdx.x) * STRIP + at, label = row < rows ? labels[row] : -1;
        const double square = ROWS.square(row, centroids, label);
        if (threadIdx.x % ROW_LANES == 0 && row < rows) {
            const double length = sqrt(square), weight = weights ? weights[row] : 1.0;
            distances[row] = label >= 0 ? length : -1.0;
            squares = fma(weight, square, squares);
            lengths = fma(weight, length, lengths);
        }
    }
    squares = block_sum(squares, spare);
    lengths = block_sum(lengths, spare);
    if (threadIdx.x < 2) add_value(totals + threadIdx.x, 2, threadIdx.x ? lengths : squares, WIDE_BASE);
}
