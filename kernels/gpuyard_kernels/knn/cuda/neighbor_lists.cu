// Each query's nearest rows so far: a list in global memory, sorted by float64 distance and then by index, so the
// order in which rows are offered changes nothing. A block serves one query. A place that is not yet filled has
// index -1 and an infinite distance, or NaN if the query can have no neighbours.
#include "common.cuh"
#include "strided.cuh"

constexpr int THREADS = 128;
constexpr i64 NO_INDEX = 1LL << 62;  // with an infinite distance, it sorts after every place of a list
// A sum of squares under TINY^2 may have lost terms to underflow, and is taken again with the gaps times LIFT.
constexpr double TINY = 3.4395525670743494e-136, LIFT = 4.149515568880993e+180;  // 2^-450 and 2^600
// How far a line can be from its row, as a share of its length, and all that underflow can lose.
constexpr double ROUNDING = 1.01 / 2048, FLOOR = 1e-30;

// A distance is never negative, so its bits compare as it does, and at the rate of integers.
struct Entry {
    i64 key, index;

    __device__ bool operator<(Entry other) const { return key < other.key || (key == other.key && index < other.index); }
};

__device__ inline Entry entry_of(double distance, i64 index) { return Entry{__double_as_longlong(distance), index}; }

struct List {
    i64* indices;
    double* distances;
    int size;

    __device__ Entry operator[](int place) const { return entry_of(distances[place], indices[place]); }
    __device__ void put(int place, Entry entry) const {
        if (place < size) distances[place] = __longlong_as_double(entry.key), indices[place] = entry.index;
    }
};
#define LIST_PARAMETERS i64 *indices, double *distances, int neighbors
#define LIST List{indices + i64(blockIdx.x) * neighbors, distances + i64(blockIdx.x) * neighbors, neighbors}

template <typename Sorted>
__device__ inline int count_before(const Sorted& sorted, int size, Entry entry) {
    int low = 0;
    while (low < size) {
        const int middle = (low + size) / 2;
        if (sorted[middle] < entry) low = middle + 1;
        else size = middle;
    }
    return low;
}

// Merges the first `count` of `offers`, which all differ, into the list. The whole block must call it.
__device__ inline void insert(List list, Entry* offers, int count) {
    const int thread = threadIdx.x;
    __syncthreads();
    Entry mine{};
    int rank = 0, place = list.size;
    if (thread < count) {
        mine = offers[thread];
        for (int other = 0; other < count; ++other) rank += offers[other] < mine;
        place = rank + count_before(list, list.size, mine);
    }
    __syncthreads();
    if (thread < count) offers[rank] = mine;
    // Entries only move back, so going from the back overwrites none that is still to be read.
    for (int at = (list.size - 1) / THREADS * THREADS + thread; at >= 0; at -= THREADS) {
        const Entry old = list[min(at, list.size - 1)];
        __syncthreads();
        const int shift = at < list.size ? count_before(offers, count, old) : 0;
        if (shift) list.put(at + shift, old);
    }
    list.put(place, mine);
    __syncthreads();
}

// Where true distances take a chunk's values from: the input, or with `rounded` the lines.
struct Chunk {
    Table table;
    const half_bits* lines;
    const Reading* readings;
    int depth;
    bool cosine, rounded;

    template <typename Visit>
    __device__ __forceinline__ void each_value(i64 line, i64 row, Visit visit) const {
        const int lane = threadIdx.x % ROW_LANES;
        const Reading reading = readings[line];
        if (rounded) {
            for (int column = lane; column < table.columns; column += ROW_LANES)
                visit(column, from_half(lines[line * depth + column]) * reading.factor);
        } else if (table.type == F4) {
            // With no test of the type inside the loop, several loads are in flight at once.
            const char* start = table.data + row * table.row_stride;
#pragma unroll 8
            for (int column = lane; column < table.columns; column += ROW_LANES)
                visit(column, reading.of(value_at<float>(start + column * table.column_stride), cosine));
        } else {
            for (int column = lane; column < table.columns; column += ROW_LANES)
                visit(column, reading.of(table.raw(row, column), cosine));
        }
    }

    // Step for step as on the CPU. ROW_LANES lanes share a row, or have none if it is -1. The whole warp must call it.
    __device__ double distance(const double* query, i64 line, i64 row) const {
        double square = 0, product = 0;
        if (row >= 0)
            each_value(line, row, [&](int column, double value) {
                const double gap = query[column] - value;
                square = __dadd_rn(square, __dmul_rn(gap, gap));
                if (cosine) product = __dadd_rn(product, __dmul_rn(query[column], value));
            });
        square = lane_sum(square, ROW_LANES);
        if (cosine) {
            product = lane_sum(product, ROW_LANES);
            return fmin(square < 1 || rounded ? square / 2 : 1 - product, 2.0);
        }
        const bool tiny = row >= 0 && square < TINY * TINY;
        if (!__any_sync(ALL_LANES, tiny)) return sqrt(square);
        double lifted = 0;
        if (tiny)
            each_value(line, row, [&](int column, double value) {
                const double gap = (query[column] - value) * LIFT;
                lifted = __dadd_rn(lifted, __dmul_rn(gap, gap));
            });
        lifted = lane_sum(lifted, ROW_LANES);
        return tiny ? fmin(sqrt(lifted) / LIFT, TINY) : sqrt(square);
    }
};

// Empties the lists, and sets the cutoffs so that every usable row passes.
extern "C" __global__ void start(const void* query_terms, float* cutoffs, LIST_PARAMETERS) {
    const bool usable = static_cast<const Terms*>(query_terms)[blockIdx.x].bias < float_infinity();
    const i64 key = usable ? __double_as_longlong(double_infinity()) : 0x7ff8000000000000LL;
    for (int place = threadIdx.x; place < neighbors; place += blockDim.x) LIST.put(place, Entry{key, -1});
    cutoffs[blockIdx.x] = usable ? HIGHEST_CUTOFF : -float_infinity();
}

// Measures the marked lines among `span` from `first_line` on, merges them into the lists, and lowers the cutoffs.
// `first_own` is the index of the row that the first query is, or so low that no query is any row.
extern "C" __global__ void __launch_bounds__(THREADS) settle(
    TABLE_PARAMETERS, const half_bits* lines, const void* readings, int depth, int cosine, int rounded, i64 first_row,
    i64 rows, i64 step, const void* hits, i64 first_line, int span, const double* wide, const void* query_terms,
    i64 first_own, double gain, double error, float* cutoffs, LIST_PARAMETERS) {
    __shared__ Entry offers[THREADS];
    __shared__ int listed[THREADS];
    __shared__ int count;
    const Chunk chunk{TABLE, lines, static_cast<const Reading*>(readings), depth, cosine != 0, rounded != 0};
    const List list = LIST;
    const int thread = threadIdx.x, words = span / 64;
    const i64 query = blockIdx.x;
    if (thread == 0) count = 0;
    __syncthreads();

    bool changed = false;
    for (int word = thread; word - thread < words; word += THREADS) {
        u64 bits = word < words ? static_cast<const u64*>(hits)[query * words + word] : 0;
        for (bool full = true; full;) {
            for (int slot; bits && (slot = atomicAdd(&count, 1)) < THREADS; bits &= bits - 1) {
                const unsigned low = static_cast<unsigned>(bits);
                listed[slot] = word * 64 + (low ? __ffs(low) - 1 : 31 + __ffs(static_cast<unsigned>(bits >> 32)));
            }
            __syncthreads();
            const int waiting = min(count, THREADS);
            __syncthreads();
            full = waiting == THREADS;
            if (!full && (!waiting || word - thread + THREADS < words)) break;

            const Entry worst = list[neighbors - 1];
            for (int slot = thread / ROW_LANES; slot - thread / ROW_LANES < waiting; slot += THREADS / ROW_LANES) {
                const i64 line = slot < waiting ? first_line + listed[slot] : 0, row = line * step % rows;
                // The last test spares the many rows that equal a query which has enough such neighbours already.
                const Entry ideal = entry_of(0, first_row + row);
                const bool real = slot < waiting && ideal.index != first_own + query && ideal < worst;
                const double distance = chunk.distance(wide + query * columns, line, real ? row : -1);
                if (thread % ROW_LANES == 0)
                    offers[slot] = real ? entry_of(distance, ideal.index)
                                        : entry_of(double_infinity(), NO_INDEX + slot);
            }
            if (thread == 0) count = 0;
            insert(list, offers, waiting);
            changed = true;
        }
    }

    if (thread || !changed) return;
    // A row within `reach` of the query is at most `reach` longer, which bounds what rounding did to its line.
    const double worst = list.distances[neighbors - 1], bias = static_cast<const Terms*>(query_terms)[query].bias;
    const double reach = (cosine ? sqrt(2 * worst) : worst) * gain;
    const double outer = reach * (1 + ROUNDING) + 2 * ROUNDING * sqrt((bias + FLOOR) / (1 - error));
    // Opposite rows that were rounded may be further apart than the 2 at which a cosine distance is held.
    const bool open = cosine && worst == 2;
    cutoffs[query] = __double2float_ru(open ? HIGHEST_CUTOFF : fmin(outer * outer - bias + FLOOR, HIGHEST_CUTOFF));
}

// Merges in the lists that another card made from other rows.
extern "C" __global__ void __launch_bounds__(THREADS) join(const i64* their_indices, const double* their_distances,
                                                           LIST_PARAMETERS) {
    __shared__ Entry offers[THREADS];
    for (int first = 0; first < neighbors; first += THREADS) {
        const int place = first + threadIdx.x;
        const i64 at = i64(blockIdx.x) * neighbors + place;
        const bool real = place < neighbors && their_indices[at] >= 0;
        if (distances[at - place] != distances[at - place]) return;
        offers[threadIdx.x] =
            real ? entry_of(their_distances[at], their_indices[at]) : entry_of(double_infinity(), NO_INDEX + place);
        insert(LIST, offers, min(neighbors - first, THREADS));
    }
}

// A thread for each query. If one has too few neighbours, status[1] is one more than it has.
extern "C" __global__ void review(int queries, LIST_PARAMETERS, int* status) {
    const i64 first = global_thread() * neighbors;
    if (global_thread() >= queries || distances[first + neighbors - 1] != double_infinity()) return;
    int found = 0;
    while (indices[first + found] >= 0) ++found;
    status[1] = found + 1;
}
