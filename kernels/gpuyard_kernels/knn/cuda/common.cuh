// What the kNN kernels share.
//
// A packed row is a line of `depth` fp16 values: its gaps to the origin, over a power of two of its own, so that no
// size of value overflows. Times the row's scale, the line is its place in the fast space. A chunk's lines are
// padded to whole tiles, and line p holds row p * step mod rows, so any run of lines is an even sample of the chunk.
#pragma once
#include "basics.cuh"
#include "ptx.cuh"

constexpr int TILE = 128, PIECE = 8;  // the lines of a tile, and the values of a uint4
constexpr int ROW_LANES = 8;          // the lanes that share a row, which are the CPU's partial sums
constexpr double HIGHEST_CUTOFF = 1e37;  // above the score of any row that is not left out

// A pair's score is bias - 2 * both scales * the product of their lines. A row that is left out has an infinite bias.
struct alignas(8) Terms {
    float bias, scale;
};

// The value that a true distance takes for a column.
struct alignas(16) Reading {
    double peak, factor;

    // Nothing may be fused, or the bits would differ from the CPU's.
    __device__ __forceinline__ double of(double raw, bool cosine) const {
        return cosine ? __dmul_rn(raw / peak, factor) : raw;
    }
};

// One filter block's tile. Runs of blocks share their queries and take 8 tiles of rows, so both stay in cache.
constexpr int TILE_RUN = 8;
struct Tile {
    i64 first_query, first_line;

    __device__ explicit Tile(int queries) {
        const unsigned run = blockIdx.x / TILE_RUN, query_tiles = (queries + TILE - 1) / TILE;
        first_query = run % query_tiles * TILE;
        first_line = (static_cast<i64>(run / query_tiles) * TILE_RUN + blockIdx.x % TILE_RUN) * TILE;
    }
};

// Sets bit p of a query's `span` bits in `hits` if line p scores at or under the query's cutoff.
#define FILTER_PARAMETERS                                                                                          \
    const half_bits *query_lines, const void *query_terms, const float *cutoffs, int queries, const half_bits *lines, \
        const void *terms, int span, int depth, void *hits

__device__ __forceinline__ bool passes(float product, Terms row, float query_scale, float cutoff) {
    return fmaf(product, -2 * query_scale * row.scale, row.bias) <= cutoff;
}
