// The centroids' update, repeatable without a sort.
//
// A cluster's sum of a column is a fixed-point integer in units of 2^base[column], held in `limbs` signed 64-bit
// words that each take LIMB_BITS of a value and keep the rest for carries. Integer addition is exact and has no
// order, so atomics give the same bits every time, and only rows that changed cluster need to be added or removed.
// `sums` is [cluster][limb][column]. A cluster may hold up to 2^32 rows.
#include "common.cuh"

constexpr int LIMB_BITS = 30;

__device__ inline void add_value(u64* sum, i64 limb_stride, double value, int base, bool remove) {
    const u64 bits = __double_as_longlong(value);
    const int exponent = bits >> 52 & 0x7ff;
    const bool subtract = (bits >> 63 != 0) != remove;
    u64 mantissa = (bits & ((1ULL << 52) - 1)) | (exponent ? 1ULL << 52 : 0);
    int shift = (exponent ? exponent : 1) - 1075 - base;
    if (shift < 0) {
        mantissa = shift > -53 ? mantissa >> -shift : 0;
        shift = 0;
    }
    for (int limb = shift / LIMB_BITS, offset = shift % LIMB_BITS; mantissa; ++limb, offset = 0) {
        const u64 piece = mantissa << offset & ((1ULL << LIMB_BITS) - 1);
        if (piece) atomicAdd(sum + limb * limb_stride, subtract ? 0 - piece : piece);
        mantissa >>= LIMB_BITS - offset;
    }
}

// A warp looks at 32 rows, then moves each changed one with its lanes across the columns. `counted` is the cluster
// whose sums hold the row, or -1.
extern "C" __global__ void move_rows(TABLE_PARAMETERS, const double* frame, i64 rows, const int* labels, int* counted,
                                     const int* base, int limbs, u64* sums, u64* counts, u64* moved) {
    const i64 my_row = global_thread();
    const int lane = threadIdx.x % WARP;
    const int my_old = my_row < rows ? counted[my_row] : -1, my_new = my_row < rows ? labels[my_row] : -1;
    if (my_old != my_new) {
        counted[my_row] = my_new;
        atomicAdd(counts + my_new, 1ULL);
        if (my_old >= 0) atomicAdd(counts + my_old, 0 - 1ULL);
    }
    unsigned waiting = __ballot_sync(ALL_LANES, my_old != my_new);
    if (lane == 0 && waiting) atomicAdd(moved, static_cast<u64>(__popc(waiting)));
    for (; waiting; waiting &= waiting - 1) {
        const int owner = __ffs(waiting) - 1;
        const i64 from = __shfl_sync(ALL_LANES, my_old, owner), to = __shfl_sync(ALL_LANES, my_new, owner);
        for (int column = lane; column < columns; column += WARP) {
            const double value = Frame{frame, columns}.filled(TABLE.raw(my_row - lane + owner, column), column);
            add_value(sums + to * limbs * columns + column, columns, value, base[column], false);
            if (from >= 0) add_value(sums + from * limbs * columns + column, columns, value, base[column], true);
        }
    }
}

// A warp for each cluster. `report` gets each one's squared move, or -1 if it is empty, and then the moved rows:
// all that the host needs of an iteration, in one copy.
extern "C" __global__ void mean_centroids(const double* frame, int columns, int clusters, const int* base, int limbs,
                                          const u64* sums, const u64* counts, const u64* moved, double* centroids,
                                          double* report) {
    const i64 cluster = global_thread() / WARP;
    const int lane = threadIdx.x % WARP;
    if (cluster >= clusters) return;
    const i64 count = counts[cluster];
    double shift = 0;
    for (int column = lane; count > 0 && column < columns; column += WARP) {
        // Long division, so that the mean of equal values is that value exactly.
        double mean = 0;
        i64 rest = 0;
        for (int limb = limbs - 1; limb >= 0; --limb) {
            rest = rest * (1LL << LIMB_BITS) + static_cast<i64>(sums[(cluster * limbs + limb) * columns + column]);
            const i64 digit = rest / count;
            rest -= digit * count;
            mean += ldexp(static_cast<double>(digit), base[column] + limb * LIMB_BITS);
        }
        shift += Frame{frame, columns}.square(mean, centroids[cluster * columns + column], column);
        centroids[cluster * columns + column] = mean;
    }
    shift = lane_sum(shift, WARP);
    if (lane == 0) report[cluster] = count > 0 ? shift : -1.0;
    if (lane == 0 && cluster == 0) report[clusters] = *moved;
}

// A warp for each of the `pitch` slots, padding included: the centroids as assign.cu reads them.
extern "C" __global__ void pack_centroids(const double* frame, int columns, int clusters, const double* centroids,
                                          int depth, int pitch, float error, float* panels, float* bias, float* norms) {
    const i64 slot = global_thread() / WARP;
    const int lane = threadIdx.x % WARP;
    if (slot >= pitch) return;
    double norm = 0;
    for (int column = lane; column < depth; column += WARP) {
        const bool real = slot < clusters && column < columns;
        const float value = real ? Frame{frame, columns}.fast(centroids[slot * columns + column], column) : 0.0f;
        panels[static_cast<i64>(column) * pitch + slot] = -2 * value;
        norm += static_cast<double>(value) * value;
    }
    norm = lane_sum(norm, WARP);
    if (lane == 0) {
        norms[slot] = norm;
        bias[slot] = slot < clusters ? static_cast<float>(norm * (1.0 - error)) : float_infinity();
    }
}
