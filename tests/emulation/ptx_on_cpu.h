// Takes the place of cuda/ptx.cuh. The fragments are laid out as the PTX manual says for each shape.
//
// The arithmetic is the roughest that a card is known to have: four products at a time are aligned with the running
// sum to the largest of them, and cut to 24 bits. A copy to shared memory leaves garbage until it is awaited.
#define GPUYARD_PTX
#include <vector>

typedef unsigned short half_bits;

static inline half_bits to_half(float value) { return emulation::bits_as<half_bits>(static_cast<_Float16>(value)); }
static inline float from_half(half_bits bits) { return emulation::bits_as<_Float16>(bits); }

namespace emulation {

static std::vector<std::pair<uint4*, const uint4*>> copies[MAX_THREADS];
static float matrix_a[4][16][16], matrix_b[4][16][8], matrix_c[4][16][8];

static inline void put(unsigned pair, float& low, float& high) { low = from_half(pair), high = from_half(pair >> 16); }

typedef float Floats __attribute__((vector_size(32)));
typedef int Ints __attribute__((vector_size(32)));

static void multiply_and_truncate(int which, int rows, int depth) {
    for (int row = 0; row < rows; ++row) {
        Floats sum;
        std::memcpy(&sum, matrix_c[which][row], sizeof sum);
        for (int first = 0; first < depth; first += 4) {
            Floats terms[5] = {sum};
            for (int k = 0; k < 4; ++k) {
                std::memcpy(&terms[k + 1], matrix_b[which][first + k], sizeof sum);
                terms[k + 1] *= matrix_a[which][row][first + k];
            }
            Ints top = Ints{} + (24 << 23), units{};
            for (const Floats& term : terms) {
                const Ints exponent = (Ints)term & 0x7f800000;
                top = exponent > top ? exponent : top;
            }
            const Floats unit = (Floats)(top - (23 << 23));
            for (const Floats& term : terms) units += __builtin_convertvector(term / unit, Ints);
            const Ints size = units < 0 ? -units : units;
            const Ints lost = (size >= 1 << 24 & 1) | (size >= 1 << 25 & 2) | (size >= 1 << 26 & 4);
            const Floats cut = __builtin_convertvector(units < 0 ? -(size & ~lost) : size & ~lost, Floats) * unit;
            const Floats plain = terms[0] + terms[1] + terms[2] + terms[3] + terms[4];
            sum = top == 0x7f800000 ? plain : cut;
        }
        std::memcpy(matrix_c[which][row], &sum, sizeof sum);
    }
}

// Lanes run one after another, so some put their next operands before others have taken their sums.
static float results[4][16][8];

static void run_product(int count, int rows, int depth, int line) {
    static int arrived;
    if (fresh_launch) arrived = 0, fresh_launch = false;
    if (++arrived == WARP_SIZE) {
        arrived = 0;
        for (int which = 0; which < count; ++which) multiply_and_truncate(which, rows, depth);
        on_release = [] { std::memcpy(results, matrix_c, sizeof results); };
    }
    yield(AT_WARP_OPERATION, line);
}

static inline void product_16x8(float* c, int depth, const unsigned* a, const unsigned* b, int line) {
    const int group = threadIdx.x % WARP_SIZE / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < depth / 4; ++i) {
        float* place = &matrix_a[0][group + i % 2 * 8][pair + i / 2 * 8];
        put(a[i], place[0], place[1]);
    }
    for (int i = 0; i < depth / 8; ++i)
        put(b[i], matrix_b[0][pair + 8 * i][group], matrix_b[0][pair + 8 * i + 1][group]);
    for (int i = 0; i < 4; ++i) matrix_c[0][group + i / 2 * 8][pair + i % 2] = c[i];
    run_product(1, 16, depth, line);
    for (int i = 0; i < 4; ++i) c[i] = results[0][group + i / 2 * 8][pair + i % 2];
}

}  // namespace emulation

#define OUT_OF_LINE __attribute__((noinline, unused)) static

OUT_OF_LINE void start_copy(uint4* shared, const uint4* global) {
    *shared = uint4{~0u, ~0u, ~0u, ~0u};
    emulation::copies[threadIdx.x].emplace_back(shared, global);
}

OUT_OF_LINE void await_copies() {
    for (auto [shared, global] : emulation::copies[threadIdx.x]) *shared = *global;
    emulation::copies[threadIdx.x].clear();
}

#if __CUDA_ARCH__ >= 800
OUT_OF_LINE void mma_m16n8k16(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1,
                              int line = __builtin_LINE()) {
    const unsigned a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
    emulation::product_16x8(c, 16, a, b, line);
}
#elif __CUDA_ARCH__ >= 750
OUT_OF_LINE void mma_m16n8k8(float* c, unsigned a0, unsigned a1, unsigned b0, int line = __builtin_LINE()) {
    const unsigned a[] = {a0, a1};
    emulation::product_16x8(c, 8, a, &b0, line);
}
#elif __CUDA_ARCH__ >= 700
OUT_OF_LINE void mma_m8n8k4(float* c, unsigned a0, unsigned a1, unsigned b0, unsigned b1, int line = __builtin_LINE()) {
    using namespace emulation;
    const int lane = threadIdx.x % WARP_SIZE, which = lane / 4 % 4, high = lane < 16 ? 0 : 4, own = lane % 4 + high;
    float* a = matrix_a[which][own];
    auto& b = matrix_b[which];
    put(a0, a[0], a[1]), put(a1, a[2], a[3]), put(b0, b[0][own], b[1][own]), put(b1, b[2][own], b[3][own]);
    auto sum = [&](auto& matrices, int i) -> float& {
        return matrices[which][(lane & 1) + (i & 2) + high][(i & 4) + (lane & 2) + (i & 1)];
    };
    for (int i = 0; i < 8; ++i) sum(matrix_c, i) = c[i];
    run_product(4, 8, 4, line);
    for (int i = 0; i < 8; ++i) c[i] = sum(results, i);
}
#endif
