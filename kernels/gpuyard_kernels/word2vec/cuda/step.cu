// One step of word2vec. `score` and `spread` take a block for each tile, and only read the model; `apply` changes it.
//
// Gradients are summed as integers, so the order in which blocks run changes no bit. Each row that a step
// touches has a place in `sums`. Once the slopes are known a column depends on no other, so `spread` and `apply` may
// go over the columns in pieces. `sums` and `visits` are zeros between steps.
#include "basics.cuh"

constexpr int TILE = 16, THREADS = 128, STAGED = 128;
constexpr float UNIT = 4294967296.f;

__device__ inline u64 to_fixed(float value) { return static_cast<u64>(llrintf(value * UNIT)); }
__device__ inline float from_fixed(u64 value) { return static_cast<float>(static_cast<i64>(value)) / UNIT; }

__device__ inline int noise_word(const unsigned* table, int words, u64 key, i64 place) {
    u64 bits = key + place * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
    bits ^= bits >> 31;
    const i64 row = ((bits >> 32) * words) >> 32;
    return static_cast<unsigned>(bits) < table[2 * row] ? row : table[2 * row + 1];
}

// A tile's notes are runs of TILE floats: a run of slopes for each target, a run of weights for each word of the
// span, and one of the inverses of those weights' sums.
struct Notes {
    int inputs, true_targets, targets, slots;
    i64 slopes, near, shares;

    __device__ Notes(int span, int drawn, int cbow)
        : inputs(cbow ? span : TILE), true_targets(cbow ? TILE : span), targets(true_targets + drawn),
          slots(inputs + targets), slopes(static_cast<i64>(blockIdx.x) * (targets + span + 1) * TILE),
          near(slopes + targets * TILE), shares(near + span * TILE) {}
};

// Thread t has the tile's word t % TILE, and every eighth target. The words' inputs pass through shared memory.
// Leaves each slot's row in `tile_rows`, or -1 for padding.
extern "C" __global__ void __launch_bounds__(THREADS) score(
    const float* __restrict__ model, int words, int width, int window, int span, int drawn, int negative, int cbow,
    const int* __restrict__ text, const int* __restrict__ lines, int first_tile, const unsigned* __restrict__ noise,
    u64 key, int* tile_rows, float* notes, int* visits, int* places, int* touched, int* used, float* losses) {
    __shared__ __align__(16) float hidden[TILE][STAGED + 4];
    __shared__ float weights[TILE];
    __shared__ double spare[THREADS / WARP];
    const Notes at(span, drawn, cbow);
    const int thread = threadIdx.x, word = thread % TILE, tile = first_tile + blockIdx.x;
    int* rows = tile_rows + static_cast<i64>(blockIdx.x) * at.slots;
    float *slopes = notes + at.slopes, *near = notes + at.near, *shares = notes + at.shares;
    text += tile * TILE;
    lines += tile * TILE;

    const int line = lines[window + word];
    for (int other = thread / TILE; other < span; other += THREADS / TILE) {
        const int gap = max(other - window - word, window + word - other);
        const bool paired = gap > 0 && gap <= window && line >= 0 && lines[other] == line;
        near[other * TILE + word] = paired ? static_cast<float>(window + 1 - gap) / window : 0;
    }
    __syncthreads();
    if (thread < TILE) {
        float total = 0;
        for (int other = word; other <= word + 2 * window; ++other) total += near[other * TILE + word];
        shares[word] = total > 0 ? 1 / total : 0;
        weights[word] = cbow ? total > 0 : total;
    }
    __syncthreads();
    float predictions = 0;
    for (int each = 0; each < TILE; ++each) predictions += weights[each];

    for (int slot = thread; slot < at.slots; slot += THREADS) {
        const bool input = slot < at.inputs;
        const int index = input ? slot : slot - at.inputs;
        const i64 draw = static_cast<i64>(tile) * drawn + slot - TILE - span;
        const bool of_span = input == (cbow != 0);
        int row = slot < TILE + span ? text[of_span ? index : window + index] : noise_word(noise, words, key, draw);
        rows[slot] = row += input || row < 0 ? 0 : words;
        if (row >= 0 && atomicAdd(visits + row, 1) == 0) {
            places[row] = atomicAdd(used, 1);
            touched[places[row]] = row;
        }
    }

    for (int start = 0; start < width; start += STAGED) {
        const int columns = min(STAGED, width - start);
        __syncthreads();
        for (int each = 0; each < TILE && thread < columns; ++each) {
            float value = 0;
            for (int slot = each; slot <= each + (cbow ? 2 * window : 0); ++slot) {
                const float share = cbow ? near[slot * TILE + each] * shares[each] : 1;
                if (rows[slot] >= 0) value += share * model[static_cast<i64>(rows[slot]) * width + start + thread];
            }
            hidden[each][thread] = value;
        }
        __syncthreads();
        const float4* own = reinterpret_cast<const float4*>(hidden[word]);
        for (int target = thread / TILE; target < at.targets; target += THREADS / TILE) {
            const i64 row = rows[at.inputs + target];
            float sum = start ? slopes[target * TILE + word] : 0;
            if (row >= 0 && (target >= at.true_targets || (cbow ? target == word : near[target * TILE + word] > 0))) {
                const float4* values = reinterpret_cast<const float4*>(model + row * width + start);
                for (int part = 0; part < columns / 4; ++part) {
                    const float4 a = own[part], b = values[part];
                    sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
                }
            }
            slopes[target * TILE + word] = sum;
        }
    }

    float loss = 0;
    for (int target = thread / TILE; target < at.targets; target += THREADS / TILE) {
        const float sign = target < at.true_targets ? 1 : -1, margin = sign * slopes[target * TILE + word];
        const float weight = sign < 0 ? weights[word] * negative / drawn
                             : cbow   ? weights[word] * (target == word)
                                      : near[target * TILE + word];
        const float odds = expf(-fabsf(margin));
        slopes[target * TILE + word] = sign * weight * (margin > 0 ? odds : 1) / (1 + odds);
        loss += weight * (log1pf(odds) + (margin > 0 ? 0 : -margin));
    }
    loss = block_sum(loss, spare);
    if (thread < 2) losses[2 * tile + thread] = thread ? predictions : loss;
}

// A thread has one column at a time, of the tile's inputs and of their gradients, in registers.
extern "C" __global__ void __launch_bounds__(THREADS) spread(
    const float* __restrict__ model, int width, int span, int drawn, int cbow, const int* __restrict__ tile_rows,
    const float* __restrict__ notes, const int* __restrict__ places, int first_column, int columns, u64* sums) {
    const Notes at(span, drawn, cbow);
    const int* rows = tile_rows + static_cast<i64>(blockIdx.x) * at.slots;
    for (int column = threadIdx.x; column < columns; column += blockDim.x) {
        const float* values = model + first_column + column;
        const auto value_of = [&](int slot) { return values[static_cast<i64>(rows[slot]) * width]; };
        const auto add_to = [&](int slot, float gradient) {
            atomicAdd(sums + static_cast<i64>(places[rows[slot]]) * columns + column, to_fixed(gradient));
        };
        float hidden[TILE], errors[TILE], run[TILE];
#pragma unroll
        for (int word = 0; word < TILE; ++word) {
            hidden[word] = !cbow && rows[word] >= 0 ? value_of(word) : 0;
            errors[word] = 0;
        }
        if (cbow) {
            for (int slot = 0; slot < span; ++slot) {
                const float value = rows[slot] >= 0 ? value_of(slot) : 0;
                read_fours<1>(notes + at.near + slot * TILE, 0, run);
#pragma unroll
                for (int word = 0; word < TILE; ++word) hidden[word] += run[word] * value;
            }
            read_fours<1>(notes + at.shares, 0, run);
#pragma unroll
            for (int word = 0; word < TILE; ++word) hidden[word] *= run[word];
        }
        for (int slot = at.inputs; slot < at.slots; ++slot) {
            if (rows[slot] < 0) continue;
            const float value = value_of(slot);
            float gradient = 0;
            read_fours<1>(notes + at.slopes + (slot - at.inputs) * TILE, 0, run);
#pragma unroll
            for (int word = 0; word < TILE; ++word) {
                gradient += run[word] * hidden[word];
                errors[word] += run[word] * value;
            }
            add_to(slot, gradient);
        }
        for (int slot = 0; cbow && slot < span; ++slot) {
            float gradient = 0;
            read_fours<1>(notes + at.near + slot * TILE, 0, run);
#pragma unroll
            for (int word = 0; word < TILE; ++word) gradient += run[word] * errors[word];
            if (rows[slot] >= 0) add_to(slot, gradient);
        }
#pragma unroll
        for (int word = 0; word < TILE; ++word)
            if (!cbow && rows[word] >= 0) add_to(word, errors[word]);
    }
}

// A warp has one touched row at a time.
extern "C" __global__ void apply(
    float* model, int width, const int* __restrict__ touched, const int* __restrict__ used, int* visits, float rate,
    float reach, int first_column, int columns, u64* sums) {
    const int lane = threadIdx.x % WARP;
    for (i64 place = global_thread() / WARP; place < *used; place += gridDim.x * (blockDim.x / WARP)) {
        const i64 row = touched[place];
        for (int column = lane; column < columns; column += WARP) {
            const float gradient = from_fixed(sums[place * columns + column]);
            model[row * width + first_column + column] += rate * fminf(fmaxf(gradient, -reach), reach);
            sums[place * columns + column] = 0;
        }
        if (lane == 0) visits[row] = 0;
    }
}
