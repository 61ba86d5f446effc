// Passes over the input as it lies in memory.
#include "common.cuh"
#include "strided.cuh"

constexpr double MAX_MAGNITUDE = 1e140, RADIUS = 1LL << 48;

__device__ inline double power_of_two(int exponent) { return __longlong_as_double((exponent + 1023LL) << 52); }

// A thread for each value. Copies rows of any strides into rows without gaps.
extern "C" __global__ void gather(TABLE_PARAMETERS, i64 rows, int bytes, void* out) {
    const i64 at = global_thread();
    if (at >= rows * columns) return;
    const char* value = TABLE.data + at / columns * row_stride + at % columns * column_stride;
    for (int byte = 0; byte < bytes; ++byte) static_cast<char*>(out)[at * bytes + byte] = value[byte];
}

// ROW_LANES threads for each line, padding included. Sets status[0] on meeting a value that has no distance.
//
// With `rounded`, a row is what its line says from here on, and its reading's factor is the line's power of two.
// For queries, `wide` gets the values that true distances take.
extern "C" __global__ void pack(TABLE_PARAMETERS, i64 rows, i64 step, const double* origin, double gain, double error,
                                int cosine, int rounded, int depth, half_bits* lines, void* terms, void* readings,
                                double* wide, int* status) {
    const i64 line = global_thread() / ROW_LANES, row = line * step % rows;
    const int lane = threadIdx.x % ROW_LANES;
    int end = line < rows ? columns : 0;

    double peak = 0, reach = 0, missing = 0;
    for (int column = lane; column < end; column += ROW_LANES) {
        const double value = TABLE.raw(row, column);
        peak = fmax(peak, fabs(value));
        reach = fmax(reach, fabs(value - origin[column]));
        if (value != value) missing = 1;
    }
    peak = lane_max(peak, ROW_LANES);
    if (peak > MAX_MAGNITUDE) status[0] = 1;
    if (lane_max(missing, ROW_LANES) > 0 || peak > MAX_MAGNITUDE || (cosine && peak == 0)) end = 0;

    Reading reading{peak, 1};
    if (cosine) {
        double square = 0;
        for (int column = lane; column < end; column += ROW_LANES) {
            const double value = TABLE.raw(row, column) / peak;
            square = __dadd_rn(square, __dmul_rn(value, value));
        }
        reading.factor = 1 / sqrt(lane_sum(square, ROW_LANES));
        reach = 0;
        for (int column = lane; column < end; column += ROW_LANES)
            reach = fmax(reach, fabs(reading.of(TABLE.raw(row, column), true) - origin[column]));
    }

    // The largest gap becomes 128 to 256, which leaves fp16's full precision to values 2^21 times smaller.
    reach = lane_max(reach, ROW_LANES);
    const int exponent = min(max(static_cast<int>(__double_as_longlong(reach) >> 52) - 1030, -1000), 1000);
    const double unit = power_of_two(exponent), inverse = power_of_two(-exponent);
    double norm = 0;
    for (int column = lane; column < depth; column += ROW_LANES) {
        half_bits bits = 0;
        if (column < end) {
            const double value = reading.of(TABLE.raw(row, column), cosine);
            bits = to_half(static_cast<float>((value - origin[column]) * inverse));
            const double kept = from_half(bits);
            norm += kept * kept;
            if (wide) wide[row * columns + column] = rounded ? kept * unit : value;
        }
        lines[line * depth + column] = bits;
    }
    norm = lane_sum(norm, ROW_LANES);
    if (lane) return;
    // A row beyond RADIUS is drawn in to it, which can only shorten its distances.
    const float scale = norm > 0 ? fmin(unit * gain, RADIUS / sqrt(norm)) : 0;
    const float bias = end ? __double2float_rd((1 - error) * norm * scale * scale) : float_infinity();
    static_cast<Terms*>(terms)[line] = Terms{bias, scale};
    if (readings) static_cast<Reading*>(readings)[line] = rounded ? Reading{1, unit} : reading;
}
