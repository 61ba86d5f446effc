// From scores to labels that are float64's, and the bounds that let later scans skip rows.
// docs/internals/kmeans.md derives them.
//
// `bounds` is [1 + group][bound_stride]: first a distance that the row's centroid is within, and then, for each group
// of slots, one that all its other centroids are beyond. Every rounding of a bound is outwards.
#include "common.cuh"
#include "scan.cuh"

constexpr int MAX_GROUPS = 32, CROWD_THREADS = 256;
constexpr float UP = 1 + 1.0f / (1 << 21), DOWN = 1 - 1.0f / (1 << 21);

__device__ inline unsigned all_groups(int groups) { return ~0u >> (MAX_GROUPS - groups); }

// A thread for each row. Loosens its bounds by the centroids' drifts, and lists it under the groups that they no
// longer rule out. `masks` has a bit for each of those. A block takes its places in a list with one atomic.
extern "C" __global__ void list_rows(int rows, const int* labels, const int* group_of, const float* drifts,
                                     const unsigned* extremes, int groups, float* bounds, i64 bound_stride,
                                     unsigned* masks, int* lists, int* lengths, int stride, u64* scanned) {
    __shared__ int places[MAX_GROUPS + 1];
    const int row = global_thread(), thread = threadIdx.x, label = row < rows ? labels[row] : -1;
    if (thread <= groups) places[thread] = 0;
    __syncthreads();
    unsigned mask = 0;
    if (label >= 0) {
        float upper = bounds[row];
        if (drifts[label] > 0) bounds[row] = upper = (upper + drifts[label]) * UP;
        for (int group = 0; group < groups; ++group) {
            float* place = bounds + (1 + group) * bound_stride + row;
            float lower = *place;
            const float drift = __uint_as_float(extremes[1 + group]);
            if (drift > 0) *place = lower = fmaxf((lower - drift) * DOWN, 0.0f);
            mask |= lower > upper ? 0u : 1u << group;
        }
        if (mask) mask |= 1u << group_of[label];
    }
    // One scan of all groups reads the row once, and so beats scanning most of them apart.
    const bool whole = 2 * __popc(mask) > groups;
    if (row < rows) masks[row] = whole ? all_groups(groups) : mask;
    if (whole) mask = 1;
    const int first_list = whole ? groups : 0;
    for (unsigned left = mask; left; left &= left - 1) atomicAdd(places + first_list + __ffs(left) - 1, 1);
    __syncthreads();
    if (thread <= groups && places[thread]) {
        atomicAdd(scanned, static_cast<u64>(places[thread]) * (thread == groups ? groups : 1));
        places[thread] = atomicAdd(lengths + thread, places[thread]);
    }
    __syncthreads();
    for (; mask; mask &= mask - 1) {
        const int list = first_list + __ffs(mask) - 1;
        lists[list * stride + atomicAdd(places + list, 1)] = row;
    }
}

// A thread for each row. Labels it with the best slot of the groups that were scanned, and lists it as doubtful if
// another slot's score is within its reach. `masks` and `bounds` may be null.
extern "C" __global__ void decide(int rows, const float2* row_facts, const unsigned* masks, int groups, int stride,
                                  const float2* leaders, const int* winners, const int* order,
                                  const float2* slot_facts, const unsigned* extremes, float error, float dropped,
                                  float underflow, int* labels, float* bounds, i64 bound_stride, int* doubtful,
                                  int* length, float* reaches, int* counts) {
    const int row = global_thread();
    if (row >= rows) return;
    const unsigned mask = masks ? masks[row] : all_groups(groups);
    if (!mask) return;
    const double square = row_facts[row].x, moved = row_facts[row].y;
    if (square < 0) {
        labels[row] = -1;
        return;
    }
    float best = float_infinity(), second = best;
    int best_group = __ffs(mask) - 1;
    for (unsigned left = mask; left; left &= left - 1) {
        const float2 pair = leaders[(__ffs(left) - 1) * stride + row];
        second = fminf(fminf(second, pair.y), fmaxf(best, pair.x));
        if (pair.x < best) best = pair.x, best_group = __ffs(left) - 1;
    }
    const int slot = winners[best_group * stride + row];
    labels[row] = order[slot];

    // Between the rounded row and a rounded centroid, the squared distance is at least 2 score + least.
    const double least = square * (1.0 - error) - underflow;
    const double most = 2.0 * best + square * (1.0 + error) + 2.0 * error * slot_facts[slot].x + underflow;
    const double upper = (sqrt(fmax(most, 0.0)) + moved + slot_facts[slot].y) * UP;
    // The true distance is at least that distance times `keep`, less `slack`.
    const double rounding = __uint_as_float(extremes[0]), keep = (1 - rounding) * DOWN;
    const double slack = (moved + rounding * sqrt(square) + dropped) * UP, radius = (upper + slack) / keep;
    const float reach = __double2float_ru((radius * radius - least) / 2);
    const bool in_doubt = !(second > reach);
    if (in_doubt) {
        const int entry = atomicAdd(length, 1);
        doubtful[entry] = row, reaches[entry] = reach, counts[entry] = 0;
    }
    if (!bounds) return;
    bounds[row] = __double2float_ru(upper);
    const float base = __double2float_rd(least), times = __double2float_rd(keep), less = __double2float_ru(slack);
    for (unsigned left = mask; left; left &= left - 1) {
        const int group = __ffs(left) - 1;
        const float2 pair = leaders[group * stride + row];
        // A doubtful row's label may yet change, so its bounds exempt no centroid.
        const float score = group == best_group && !in_doubt ? pair.y : pair.x;
        bounds[(1 + group) * bound_stride + row] = fmaf(sqrtf(fmaxf(fmaf(2.0f, score, base), 0.0f)), times, -less);
    }
}

// The nearest centroid so far; of equally near ones, the first.
struct Choice {
    double square;
    int cluster;

    __device__ void offer(double other_square, int other) {
        if (other >= 0 && (cluster < 0 || other_square < square || (other_square == square && other < cluster)))
            square = other_square, cluster = other;
    }

    __device__ void agree_in_warp() {
        for (int step = ROW_LANES; step < WARP; step *= 2) {
            const double other_square = __shfl_xor_sync(ALL_LANES, square, step);
            offer(other_square, __shfl_xor_sync(ALL_LANES, cluster, step));
        }
    }
};

// A warp for each doubtful row in turn measures its contenders in float64. A row with too many is listed as crowded.
extern "C" __global__ void settle(ROWS_PARAMETERS, const double* centroids, const int* order, const int* doubtful,
                                  const int* length, const int* counts, const int* slots, int* labels, int* crowded,
                                  int* crowded_length) {
    const int lane = threadIdx.x % WARP;
    for (int entry = global_thread() / WARP; entry < *length; entry += gridDim.x * blockDim.x / WARP) {
        const int row = doubtful[entry], count = counts[entry];
        if (count > MAX_CONTENDERS || count == 0) {
            if (lane == 0) crowded[atomicAdd(crowded_length, 1)] = row;
            continue;
        }
        Choice choice{0, -1};
        for (int first = 0; first < count; first += WARP / ROW_LANES) {
            const int at = first + lane / ROW_LANES;
            const int cluster = at < count ? order[slots[entry * MAX_CONTENDERS + at]] : -1;
            choice.offer(ROWS.square(row, centroids, cluster), cluster);
        }
        choice.agree_in_warp();
        if (lane == 0) labels[row] = choice.cluster;
    }
}

// A block for each crowded row in turn measures every centroid in float64.
extern "C" __global__ void settle_crowded(ROWS_PARAMETERS, const double* centroids, int clusters, const int* crowded,
                                          const int* length, int* labels, u64* counter) {
    __shared__ Choice choices[CROWD_THREADS / WARP];
    if (global_thread() == 0) *counter += *length;
    for (int entry = blockIdx.x; entry < *length; entry += gridDim.x) {
        Choice choice{0, -1};
        for (int first = 0; first < clusters; first += CROWD_THREADS / ROW_LANES) {
            const int at = first + threadIdx.x / ROW_LANES, cluster = at < clusters ? at : -1;
            choice.offer(ROWS.square(crowded[entry], centroids, cluster), cluster);
        }
        choice.agree_in_warp();
        if (threadIdx.x % WARP == 0) choices[threadIdx.x / WARP] = choice;
        __syncthreads();
        if (threadIdx.x == 0) {
            for (const Choice& other : choices) choice.offer(other.square, other.cluster);
            labels[crowded[entry]] = choice.cluster;
        }
        __syncthreads();
    }
}
