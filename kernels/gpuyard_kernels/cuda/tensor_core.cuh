// One product on tensor cores, for capability 7.0 and newer: a warp multiplies 16 rows by 16 columns over a slab of
// 32 fp16 values, and adds to fp32 sums.
//
// A row and a column are both a line: 32 consecutive values, which are four pieces of 16 bytes. A dot product takes
// its terms in any order, so each lane loads whole pieces, from global or shared memory, and nothing is transposed.
// Unlike with WMMA, a lane knows which sums it holds: those of 2 rows by 4 columns.
//
// The products are exact, but the additions truncate. Each instruction aligns c and 4 to 16 products to the largest
// of them, and keeps at least 24 bits. So after d terms a sum is within 3 d 2^-24 (|c| + the sum of |a b|).
#pragma once
#include "basics.cuh"
#include "ptx.cuh"

constexpr int MMA_LINES = 16, MMA_DEPTH = 32, LINE_PIECES = 4;

// A lane's i-th piece of an operand is piece `piece_of(i)` of line `row_line(i)`, or `column_line(i)`.
// sums[i] is that of row `sum_row(i / 2 % 2)` and column `sum_column(i / 4 * 2 + i % 2)`.
// The lanes that hold the same two rows differ in the bits ROW_MATE_A and ROW_MATE_B.
#if __CUDA_ARCH__ >= 750
constexpr int LANE_PIECES = 2, ROW_MATE_A = 1, ROW_MATE_B = 2;
__device__ __forceinline__ int piece_of(int) { return threadIdx.x % 4; }
__device__ __forceinline__ int row_line(int i) { return threadIdx.x % WARP / 4 + 8 * i; }
__device__ __forceinline__ int column_line(int i) { return row_line(i); }
__device__ __forceinline__ int sum_row(int i) { return row_line(i); }
__device__ __forceinline__ int sum_column(int j) { return threadIdx.x % 4 * 2 + j / 2 * 8 + j % 2; }
#else
// Four sets of eight lanes each multiply 8 x 8. Bit 2 of the lane picks the rows, and bit 3 the columns.
constexpr int LANE_PIECES = 4, ROW_MATE_A = 2, ROW_MATE_B = 8;
__device__ __forceinline__ int piece_of(int i) { return i; }
__device__ __forceinline__ int line_in_set() { return (threadIdx.x & 3) + (threadIdx.x & 16) / 4; }
__device__ __forceinline__ int row_line(int) { return line_in_set() + (threadIdx.x & 4) * 2; }
__device__ __forceinline__ int column_line(int) { return line_in_set() + (threadIdx.x & 8); }
__device__ __forceinline__ int sum_row(int i) { return (row_line(0) & ~2) + 2 * i; }
__device__ __forceinline__ int sum_column(int j) { return (threadIdx.x & 10) + j / 2 * 4 + j % 2; }
#endif

struct Operand {
    uint4 pieces[LANE_PIECES];
};

// From 16 lines that are `pitch` pieces apart. In shared memory, a pitch of LINE_PIECES has no bank conflicts.
__device__ __forceinline__ Operand load_rows(const uint4* lines, int pitch) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < LANE_PIECES; ++i) operand.pieces[i] = lines[row_line(i) * pitch + piece_of(i)];
    return operand;
}

__device__ __forceinline__ Operand load_columns(const uint4* lines, int pitch) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < LANE_PIECES; ++i) operand.pieces[i] = lines[column_line(i) * pitch + piece_of(i)];
    return operand;
}

// The instruction wants two rows' values in alternate registers. Left alone, ptxas keeps them where the load put them,
// and copies four registers before every product. Passing them through an operation that it cannot remove makes it
// arrange them once. Grids have one dimension, so blockIdx.y is 0.
__device__ __forceinline__ uint4 detached(uint4 piece) {
    return {piece.x ^ blockIdx.y, piece.y ^ blockIdx.y, piece.z ^ blockIdx.y, piece.w ^ blockIdx.y};
}

// The whole warp must call it.
__device__ __forceinline__ void multiply(float (&sums)[8], const Operand& rows, const Operand& columns) {
#if __CUDA_ARCH__ >= 750
    const uint4 top = detached(rows.pieces[0]), bottom = detached(rows.pieces[1]);
    const uint4 left = columns.pieces[0], right = columns.pieces[1];
#endif
#if __CUDA_ARCH__ >= 800
    mma_m16n8k16(sums, top.x, bottom.x, top.y, bottom.y, left.x, left.y);
    mma_m16n8k16(sums + 4, top.x, bottom.x, top.y, bottom.y, right.x, right.y);
    mma_m16n8k16(sums, top.z, bottom.z, top.w, bottom.w, left.z, left.w);
    mma_m16n8k16(sums + 4, top.z, bottom.z, top.w, bottom.w, right.z, right.w);
#elif __CUDA_ARCH__ >= 750
    mma_m16n8k8(sums, top.x, bottom.x, left.x), mma_m16n8k8(sums + 4, top.x, bottom.x, right.x);
    mma_m16n8k8(sums, top.y, bottom.y, left.y), mma_m16n8k8(sums + 4, top.y, bottom.y, right.y);
    mma_m16n8k8(sums, top.z, bottom.z, left.z), mma_m16n8k8(sums + 4, top.z, bottom.z, right.z);
    mma_m16n8k8(sums, top.w, bottom.w, left.w), mma_m16n8k8(sums + 4, top.w, bottom.w, right.w);
#else
#pragma unroll
    for (int i = 0; i < LANE_PIECES; ++i) {
        const uint4 a = rows.pieces[i], b = columns.pieces[i];
        mma_m8n8k4(sums, a.x, a.y, b.x, b.y);
        mma_m8n8k4(sums, a.z, a.w, b.z, b.w);
    }
#endif
}
