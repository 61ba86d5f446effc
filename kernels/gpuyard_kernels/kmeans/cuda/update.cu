// The centroids' update, repeatable without a sort.
//
// `sums` is [cluster][limb][column] in fixed point, with the weights as one more column. Taking a row out undoes
// putting it in exactly, so only rows that changed cluster are touched.
#include "common.cuh"
#include "fixed_point.cuh"

constexpr double LEAST_LENGTH = 1e-150;  // As in interface.py.
enum Manner { AS_THEY_ARE, ONTO_SPHERE, WITH_MASSES };

// A warp looks at 32 rows, then moves each changed one with its lanes across the columns. `counted` is the cluster
// whose sums hold the row, or -1.
extern "C" __global__ void move_rows(ROWS_PARAMETERS, i64 rows, const double* weights, const int* labels, int* counted,
                                     const int* base, int limbs, u64* sums, u64* moved) {
    const i64 my_row = global_thread(), line = columns + 1;
    const int lane = threadIdx.x % WARP;
    const int my_old = my_row < rows ? counted[my_row] : -1, my_new = my_row < rows ? labels[my_row] : -1;
    if (my_old != my_new) counted[my_row] = my_new;
    unsigned waiting = __ballot_sync(ALL_LANES, my_old != my_new);
    if (lane == 0 && waiting) atomicAdd(moved, static_cast<u64>(__popc(waiting)));
    for (; waiting; waiting &= waiting - 1) {
        const int owner = __ffs(waiting) - 1;
        const i64 from = __shfl_sync(ALL_LANES, my_old, owner), to = __shfl_sync(ALL_LANES, my_new, owner);
        const i64 row = my_row - lane + owner;
        const double weight = weights ? weights[row] : 1.0;
        for (int column = lane; column <= columns; column += WARP) {
            const double value = column < columns ? ROWS.value(row, column) : 1.0;
            const auto move = [&](double term) {
                if (to >= 0) add_value(sums + to * limbs * line + column, line, term, base[column]);
                if (from >= 0) add_value(sums + from * limbs * line + column, line, -term, base[column]);
            };
            const double product = __dmul_rn(weight, value);
            move(product);
            if (weights) move(fma(weight, value, -product));
        }
    }
}

// A thread for each word of another card's sums.
extern "C" __global__ void add_sums(const u64* others, i64 count, u64* sums) {
    const i64 at = global_thread();
    if (at < count) sums[at] += others[at];
}

// A warp for each cluster. `report` gets each one's squared move, or -1 if it is empty, and then the counters: all
// that the host needs of an iteration, in one copy. WITH_MASSES, it gets each one's weight in place of its move.
extern "C" __global__ void mean_centroids(const double* vectors, int columns, int clusters, int manner,
                                          const int* base, int limbs, const u64* sums, const u64* counters,
                                          int tally_count, double* centroids, double* report) {
    const Frame frame{vectors, columns};
    const i64 cluster = global_thread() / WARP, line = columns + 1;
    const int lane = threadIdx.x % WARP;
    if (cluster >= clusters) return;
    sums += cluster * limbs * line;
    const Precise weight = read_sum(sums + columns, line, limbs);
    const auto mean = [&](int column) {
        return ldexp(read_sum(sums + column, line, limbs).over(weight), base[column] - base[columns]);
    };
    const bool empty = weight.high == 0;
    double length = 1, shift = 0;
    if (manner == ONTO_SPHERE && !empty) {
        double square = 0;
        for (int column = lane; column < columns; column += WARP) {
            const double scaled = mean(column) / frame.scale(column);
            square += scaled * scaled;
        }
        length = sqrt(lane_sum(square, WARP));
    }
    for (int column = lane; !empty && length > LEAST_LENGTH && column < columns; column += WARP) {
        const double place = mean(column) / length;
        shift += frame.square(place, centroids[cluster * columns + column], column);
        centroids[cluster * columns + column] = place;
    }
    shift = lane_sum(shift, WARP);
    if (manner == WITH_MASSES) shift = ldexp(weight.high + weight.low, base[columns] + limbs * LIMB_BITS);
    if (lane == 0) report[cluster] = empty ? -1.0 : shift;
    if (cluster == 0 && lane < tally_count) report[clusters + lane] = counters[lane];
}
