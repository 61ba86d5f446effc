// What the portable and the tensor-core scans share: which rows and slots a block takes, and what it keeps of them.
//
// A scan computes score = bias - y.c for a tile of rows and a run of slots, and never stores the scores. It hands them
// to a sink, a few for each row at a time. `Nearest` keeps each group's two least. `Contenders` lists, for a row in
// doubt, the slots that score within its reach. A Layout says which rows and slots a thread holds.
#pragma once
#include "basics.cuh"

constexpr int SCAN_THREADS = 256;
constexpr int MAX_CONTENDERS = 8;

struct Operands {
    const void *packed, *panels;
    const float* bias;
    int depth, pitch, half_rows;
};
#define OPERAND_PARAMETERS \
    const void *packed, const void *panels, const float *bias, int depth, int pitch, int half_rows
#define OPERANDS Operands{packed, panels, bias, depth, pitch, half_rows}

// Places `first` onwards in a list of `count` rows, against slots `from` to `to`. No list means all rows, in order.
struct Tile {
    const int* list;
    int first, count, from, to;

    __device__ __forceinline__ bool has(int place) const { return first + place < count; }
    // A place past the end repeats the last row, so that loads need no condition.
    __device__ __forceinline__ int row(int place) const {
        const int at = min(first + place, count - 1);
        return list ? list[at] : at;
    }
};

// A score carries in its last bits which of a thread's slots it belongs to, so that minima alone find the index.
constexpr int TAG = 7;
__device__ __forceinline__ float tagged(float score, int tag) {
    return __int_as_float((__float_as_int(score) & ~TAG) | tag);
}

template <typename Layout>
struct Nearest {
    int width, stride;
    float2* leaders;
    int* winners;
    float best[Layout::HELD], second[Layout::HELD];
    int start[Layout::HELD];  // of the run of slots that `best` came from
    int group, group_end;

    __device__ __forceinline__ void begin(const Tile& tile) {
        group = tile.from / width, group_end = min(tile.from + width, tile.to);
#pragma unroll
        for (int i = 0; i < Layout::HELD; ++i) best[i] = second[i] = float_infinity(), start[i] = tile.from;
    }

    __device__ __forceinline__ void offer(const Tile&, int i, const float (&scores)[Layout::SLOTS], int first_slot) {
        const float before = best[i];
#pragma unroll
        for (int j = 0; j < Layout::SLOTS; j += 2) {
            const float a = tagged(scores[j], j), b = tagged(scores[j + 1], j + 1), low = fminf(a, b);
            second[i] = fminf(fminf(second[i], fmaxf(a, b)), fmaxf(best[i], low));
            best[i] = fminf(best[i], low);
        }
        start[i] = best[i] < before ? first_slot : start[i];
    }

    // All slots before `end` have been offered. The whole warp must call it.
    __device__ __forceinline__ void reach(const Tile& tile, int end) {
        if (end != group_end) return;
#pragma unroll
        for (int i = 0; i < Layout::HELD; ++i) {
            float least = best[i], next = second[i];
            int slot = start[i] + Layout::slot(__float_as_int(least) & (Layout::SLOTS - 1));
#pragma unroll
            for (int step = 1; step < WARP; step *= 2) {
                if (!(Layout::MATES & step)) continue;
                const float other = __shfl_xor_sync(ALL_LANES, least, step);
                const int other_slot = __shfl_xor_sync(ALL_LANES, slot, step);
                next = fminf(fminf(next, __shfl_xor_sync(ALL_LANES, next, step)), fmaxf(least, other));
                slot = other < least ? other_slot : slot;
                least = fminf(least, other);
            }
            if (!(threadIdx.x & Layout::MATES) && tile.has(Layout::place(i))) {
                const int at = group * stride + tile.row(Layout::place(i));
                leaders[at] = {least, next};
                winners[at] = slot;
            }
            best[i] = second[i] = float_infinity();
        }
        group += 1, group_end = min(group_end + width, tile.to);
    }
};

template <typename Layout>
struct Contenders {
    const float* reaches;
    int *counts, *slots;
    float limit[Layout::HELD];

    __device__ __forceinline__ void begin(const Tile& tile) {
#pragma unroll
        for (int i = 0; i < Layout::HELD; ++i)
            limit[i] = tile.has(Layout::place(i)) ? reaches[tile.first + Layout::place(i)] : -float_infinity();
    }

    __device__ __forceinline__ void offer(const Tile& tile, int i, const float (&scores)[Layout::SLOTS],
                                          int first_slot) {
        unsigned within = 0;
#pragma unroll
        for (int j = 0; j < Layout::SLOTS; ++j) within |= scores[j] <= limit[i] ? 1u << j : 0u;
        for (; within; within &= within - 1) {
            const int entry = tile.first + Layout::place(i), at = atomicAdd(counts + entry, 1);
            if (at < MAX_CONTENDERS) slots[entry * MAX_CONTENDERS + at] = first_slot + Layout::slot(__ffs(within) - 1);
            else limit[i] = -float_infinity();
        }
    }

    __device__ __forceinline__ void reach(const Tile&, int) {}
};

// Without `lists`, every row meets every group. Else list g holds the rows that need group g, and list `groups` those
// that need them all. Tiles at the same place in their lists run together, and so share rows in the cache.
// `leaders` and `winners` are [group][stride], as `lists` is.
#define NEAREST_PARAMETERS \
    OPERAND_PARAMETERS, int rows, int width, const int *lists, const int *lengths, int stride, \
        float2 *leaders, int *winners
#define NEAREST_ARGUMENTS OPERANDS, rows, width, lists, lengths, stride, leaders, winners

template <typename Scan>
__device__ __forceinline__ void nearest(Operands in, int rows, int width, const int* lists, const int* lengths,
                                        int stride, float2* leaders, int* winners, typename Scan::Shared& shared) {
    const int groups = (in.pitch + width - 1) / width, kinds = lists ? groups + 1 : 1;
    for (int item = blockIdx.x; item / kinds * Scan::TILE_ROWS < rows; item += gridDim.x) {
        const int kind = item % kinds, from = kind == kinds - 1 ? 0 : kind * width;
        const Tile tile{lists ? lists + kind * stride : nullptr, item / kinds * Scan::TILE_ROWS,
                        lists ? lengths[kind] : rows, from, kind == kinds - 1 ? in.pitch : min(from + width, in.pitch)};
        if (!tile.has(0)) continue;
        Nearest<Scan> sink{width, stride, leaders, winners};
        Scan::run(in, tile, shared, sink);
    }
}

// The rows in doubt are few, so each tile of them is split between blocks, `width` slots to each.
#define CONTENDER_PARAMETERS \
    OPERAND_PARAMETERS, int width, const int *doubtful, const int *length, const float *reaches, int *counts, int *slots
#define CONTENDER_ARGUMENTS OPERANDS, width, doubtful, *length, reaches, counts, slots

template <typename Scan>
__device__ __forceinline__ void contenders(Operands in, int width, const int* doubtful, int length,
                                           const float* reaches, int* counts, int* slots,
                                           typename Scan::Shared& shared) {
    const int runs = (in.pitch + width - 1) / width;
    for (int item = blockIdx.x; item / runs * Scan::TILE_ROWS < length; item += gridDim.x) {
        const int from = item % runs * width;
        Contenders<Scan> sink{reaches, counts, slots};
        const Tile tile{doubtful, item / runs * Scan::TILE_ROWS, length, from, min(from + width, in.pitch)};
        Scan::run(in, tile, shared, sink);
    }
}
