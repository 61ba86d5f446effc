// Each row's nearest centroid, with distance and argmin fused: no rows x clusters matrix is ever stored.
//
// A block of 16 x 16 threads takes one tile of 128 rows past all centroids, 128 (or 64) at a time. A thread holds
// 8 rows x 8 (or 4) centroids in registers, in runs of four that are 64 apart, so that its reads of shared memory
// are float4s without bank conflicts. Slabs of 8 columns are double-buffered: one barrier for each slab.
//
// `panels` is [depth][pitch] of -2c, with pitch a multiple of the centroid tile. `bias` is |c|^2 less its share of
// the error bound, and infinite for padding. So score = bias - 2 y.c is, up to a constant of the row, a lower bound
// on the squared distance, and score + 2 * doubt an upper one. A row whose runner-up scores within that reach is
// listed, and `recheck` decides it in float64.
#include "common.cuh"

constexpr int THREADS = 256, SIDE = 16, RUN = 4, RUN_GAP = SIDE * RUN, THREAD_ROWS = TILE_ROWS / SIDE;
constexpr int RECHECK_THREADS = 128;

struct Slabs {
    float4 rows[2][DEPTH_STEP * TILE_ROWS / RUN];
    float4 centroids[2][DEPTH_STEP * TILE_ROWS / RUN];
};

// The two least scores of a row so far, and whose the least is.
struct Leaders {
    float best, second;
    int index;

    __device__ void offer(float score, int candidate) {
        second = fminf(second, fmaxf(score, best));
        index = score < best ? candidate : index;
        best = fminf(best, score);
    }
};

__device__ inline int spread(int thread, int item) { return item / RUN * RUN_GAP + thread * RUN + item % RUN; }

template <int COUNT>
__device__ __forceinline__ void read_runs(const float4* line, int thread, float (&values)[COUNT]) {
#pragma unroll
    for (int run = 0; run < COUNT / RUN; ++run) {
        const float4 four = line[run * SIDE + thread];
        values[run * RUN] = four.x;
        values[run * RUN + 1] = four.y;
        values[run * RUN + 2] = four.z;
        values[run * RUN + 3] = four.w;
    }
}

// Leaves in `leaders` those among this thread's own centroids.
template <int THREAD_CENTROIDS>
__device__ __forceinline__ void scan(const float* tile, const float* panels, const float* bias, int depth, int pitch,
                                     Slabs& slabs, Leaders (&leaders)[THREAD_ROWS]) {
    constexpr int WIDTH = THREAD_CENTROIDS * SIDE, LINE = WIDTH / RUN;
    const int thread = threadIdx.x, across = thread % SIDE, down = thread / SIDE;
    // With the narrow tile the upper half of the threads loads what the lower half does, and stores it unread.
    const int line = thread / LINE % DEPTH_STEP;
    const float* my_rows = tile + thread * RUN;
    const float* my_centroids = panels + static_cast<i64>(line) * pitch + thread % LINE * RUN;
    float4 next_rows = *reinterpret_cast<const float4*>(my_rows);
    float4 next_centroids = *reinterpret_cast<const float4*>(my_centroids);
    int buffer = 0;

    for (int first = 0; first < pitch; first += WIDTH) {
        float products[THREAD_ROWS][THREAD_CENTROIDS] = {};
        for (int column = 0; column < depth; column += DEPTH_STEP, buffer ^= 1) {
            // This buffer was last read two slabs ago, and the barrier of the slab between has been passed since.
            slabs.rows[buffer][thread] = next_rows;
            slabs.centroids[buffer][thread] = next_centroids;
            __syncthreads();
            const bool wraps = column + DEPTH_STEP == depth;
            const int next_column = wraps ? 0 : column + DEPTH_STEP, next_first = wraps ? first + WIDTH : first;
            if (next_first < pitch) {
                next_rows = *reinterpret_cast<const float4*>(my_rows + next_column * TILE_ROWS);
                next_centroids =
                    *reinterpret_cast<const float4*>(my_centroids + static_cast<i64>(next_column) * pitch + next_first);
            }
#pragma unroll
            for (int step = 0; step < DEPTH_STEP; ++step) {
                float y[THREAD_ROWS], c[THREAD_CENTROIDS];
                read_runs(slabs.rows[buffer] + step * (TILE_ROWS / RUN), down, y);
                read_runs(slabs.centroids[buffer] + step * LINE, across, c);
#pragma unroll
                for (int i = 0; i < THREAD_ROWS; ++i)
#pragma unroll
                    for (int j = 0; j < THREAD_CENTROIDS; ++j) products[i][j] = fmaf(y[i], c[j], products[i][j]);
            }
        }
#pragma unroll
        for (int j = 0; j < THREAD_CENTROIDS; ++j) {
            const int centroid = first + spread(across, j);
            const float offset = bias[centroid];
#pragma unroll
            for (int i = 0; i < THREAD_ROWS; ++i) leaders[i].offer(products[i][j] + offset, centroid);
        }
    }
}

#define NEAREST_PARAMETERS                                                                                          \
    const float *tiles, const float *norms, i64 rows, int depth, const float *panels, const float *bias,           \
        const float *centroid_norms, int pitch, float error, float least_doubt, int *labels, float *reaches,       \
        i64 *doubtful, u64 *doubtful_count
#define NEAREST_ARGUMENTS                                                                                           \
    tiles, norms, rows, depth, panels, bias, centroid_norms, pitch, error, least_doubt, labels, reaches, doubtful, \
        doubtful_count

template <int THREAD_CENTROIDS>
__device__ __forceinline__ void nearest(NEAREST_PARAMETERS, Slabs& slabs) {
    const int across = threadIdx.x % SIDE, down = threadIdx.x / SIDE;
    const i64 first_row = static_cast<i64>(blockIdx.x) * TILE_ROWS;
    Leaders leaders[THREAD_ROWS];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) leaders[i] = Leaders{float_infinity(), float_infinity(), 0};
    scan<THREAD_CENTROIDS>(tiles + first_row * depth, panels, bias, depth, pitch, slabs, leaders);

    // The 16 threads that share a row are half a warp. Thread i of them finishes row i.
    Leaders mine = leaders[0];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) {
#pragma unroll
        for (int step = SIDE / 2; step > 0; step /= 2) {
            const float best = __shfl_xor_sync(ALL_LANES, leaders[i].best, step);
            const float second = __shfl_xor_sync(ALL_LANES, leaders[i].second, step);
            leaders[i].offer(best, __shfl_xor_sync(ALL_LANES, leaders[i].index, step));
            leaders[i].second = fminf(leaders[i].second, second);
        }
        if (across == i) mine = leaders[i];
    }
    const i64 row = first_row + spread(down, across);
    if (across >= THREAD_ROWS || row >= rows) return;
    const float norm = norms[row];
    const float reach = mine.best + 2 * (error * (norm + centroid_norms[mine.index]) + least_doubt);
    labels[row] = norm < 0 ? -1 : mine.index;
    if (norm >= 0 && mine.second <= reach) {
        reaches[row] = reach;
        doubtful[atomicAdd(doubtful_count, 1ULL)] = row;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) nearest_128(NEAREST_PARAMETERS) {
    __shared__ Slabs slabs;
    nearest<8>(NEAREST_ARGUMENTS, slabs);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) nearest_64(NEAREST_PARAMETERS) {
    __shared__ Slabs slabs;
    nearest<4>(NEAREST_ARGUMENTS, slabs);
}

// A block for each listed row in turn. Its threads score all centroids again, and measure in float64 those within
// the row's reach. The order of the list changes nothing.
extern "C" __global__ void recheck(TABLE_PARAMETERS, const double* frame, const float* tiles, int depth,
                                   const float* panels, const float* bias, int pitch, const double* centroids,
                                   int clusters, const float* reaches, const i64* doubtful, const u64* doubtful_count,
                                   int* labels) {
    __shared__ double squares[RECHECK_THREADS];
    __shared__ int indices[RECHECK_THREADS];
    const int thread = threadIdx.x;
    for (u64 item = blockIdx.x; item < *doubtful_count; item += gridDim.x) {
        const i64 row = doubtful[item];
        const float* y = tiles + tile_offset(row, depth);
        double best = double_infinity();
        int index = clusters;
        for (int centroid = thread; centroid < clusters; centroid += RECHECK_THREADS) {
            float product = 0;
            for (i64 column = 0; column < columns; ++column)
                product = fmaf(y[column * TILE_ROWS], panels[column * pitch + centroid], product);
            if (product + bias[centroid] > reaches[row]) continue;
            const double* c = centroids + static_cast<i64>(centroid) * columns;
            double square = 0;
            for (int column = 0; column < columns; ++column)
                square += Frame{frame, columns}.square(TABLE.raw(row, column), c[column], column);
            if (square < best) best = square, index = centroid;
        }
        for (int half = RECHECK_THREADS / 2; half > 0; half /= 2) {
            if (thread >= half && thread < 2 * half) squares[thread] = best, indices[thread] = index;
            __syncthreads();
            if (thread < half) {
                const double other = squares[thread + half];
                const int other_index = indices[thread + half];
                if (other < best || (other == best && other_index < index)) best = other, index = other_index;
            }
        }
        if (thread == 0) labels[row] = index;
        __syncthreads();
    }
}
