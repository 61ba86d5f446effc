// Greedy k-means++ on a sample in the fast space: two launches for each seed, and no word from the host.
//
// `squares` is [trial][row], each candidate's squared distances, and `costs` is [trial][tile], what a tile's rows
// would cost if that candidate became a seed. `closest` and `owners` lag one seed behind: the next launch folds in
// squares[*winner]. Distances subtract before they square, so they do not cancel far from the origin.
#include "common.cuh"

constexpr int TOGETHER = 8, TILE_ROWS = 128;

// The sample is stored as [tile][depth][TILE_ROWS]. This is where a row's first column is.
__device__ inline i64 tile_offset(i64 row, int depth) { return row / TILE_ROWS * depth * TILE_ROWS + row % TILE_ROWS; }

// A thread for each row of the sample, which packs it if it is among the `count` rows of this chunk, from `first` on.
extern "C" __global__ void pack_sample(ROWS_PARAMETERS, i64 first, i64 count, const i64* sample, i64 size,
                                       float* tiles) {
    const i64 at = global_thread(), row = at < size ? sample[at] - first : -1;
    for (i64 column = 0; row >= 0 && row < count && column < columns; ++column)
        tiles[tile_offset(at, columns) + column * TILE_ROWS] = ROWS.frame.fast(ROWS.value(row, column), column);
}

// A block for each tile, a thread for each of its rows. `trials` is a multiple of TOGETHER.
extern "C" __global__ void try_candidates(const float* tiles, int depth, i64 size, const float* weights, int seed,
                                          int trials, const i64* drawn, const int* winner, int* owners,
                                          float* closest, float* squares, double* costs) {
    __shared__ float candidates[TILE_ROWS][TOGETHER];
    __shared__ double spare[WARP];
    const i64 row = global_thread();
    const int thread = threadIdx.x;
    const float* y = tiles + tile_offset(row, depth);
    float nearest = float_infinity();
    if (row < size) {
        if (seed > 0) {
            const float latest = squares[*winner * size + row];
            if (latest < closest[row]) owners[row] = seed - 1;
            nearest = fminf(closest[row], latest);
        }
        closest[row] = nearest;
    }
    for (int first = 0; first < trials; first += TOGETHER) {
        float totals[TOGETHER] = {};
        for (int start = 0; start < depth; start += TILE_ROWS) {
            const int span = depth - start < TILE_ROWS ? depth - start : TILE_ROWS;
            for (int trial = 0; trial < TOGETHER && thread < span; ++trial)
                candidates[thread][trial] =
                    tiles[tile_offset(drawn[first + trial], depth) + (start + thread) * TILE_ROWS];
            __syncthreads();
            for (int column = 0; column < span; ++column) {
                const float value = y[(start + column) * TILE_ROWS];
#pragma unroll
                for (int trial = 0; trial < TOGETHER; ++trial) {
                    const float gap = value - candidates[column][trial];
                    totals[trial] = fmaf(gap, gap, totals[trial]);
                }
            }
            __syncthreads();
        }
#pragma unroll
        for (int trial = 0; trial < TOGETHER; ++trial) {
            double cost = 0;
            if (row < size) {
                squares[(first + trial) * size + row] = totals[trial];
                cost = static_cast<double>(weights[row]) * fminf(nearest, totals[trial]);
            }
            cost = block_sum(cost, spare);
            if (thread == 0) costs[static_cast<i64>(first + trial) * gridDim.x + blockIdx.x] = cost;
        }
    }
}

// One warp, a lane for each trial. Keeps the cheapest candidate, and draws those of the next seed: first a tile by
// its cost, then a row within it.
extern "C" __global__ void keep_and_draw(i64 size, const float* weights, const float* closest, const float* squares,
                                         const double* costs, int seed, int clusters, int trials, const double* draws,
                                         i64* drawn, int* winner, i64* seeds) {
    __shared__ double totals[WARP];
    const int trial = threadIdx.x;
    const i64 tiles = (size + TILE_ROWS - 1) / TILE_ROWS;
    double total = 0;
    for (i64 tile = 0; trial < trials && tile < tiles; ++tile) total += costs[trial * tiles + tile];
    totals[trial] = total;
    __syncthreads();
    int best = 0;
    for (int other = 1; other < trials; ++other) best = totals[other] < totals[best] ? other : best;
    if (trial == best) {
        seeds[seed] = drawn[trial];
        *winner = trial;
    }
    if (trial >= trials || seed + 1 == clusters) return;

    double left = draws[static_cast<i64>(seed + 1) * trials + trial] * totals[best];
    i64 tile = 0;
    for (; tile + 1 < tiles && left >= costs[best * tiles + tile]; ++tile) left -= costs[best * tiles + tile];
    i64 row = tile * TILE_ROWS;
    for (; row + 1 < size && (row + 1) % TILE_ROWS; ++row) {
        left -= static_cast<double>(weights[row]) * fminf(closest[row], squares[best * size + row]);
        if (left < 0) break;
    }
    drawn[trial] = row;
}
