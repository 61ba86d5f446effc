// Enough of CUDA for g++ to run a .cu file. Test equipment, never a product path.
//
// Blocks run one after another, and each thread of a block is a fibre that yields at barriers and warp operations.
// A warp runs all the way to its next barrier before another warp starts, the worst skew that a card allows, and
// every other block runs its threads in reverse. Shared memory starts as garbage. So a missing barrier gives a
// wrong answer, and a barrier or a shuffle that some threads skip is an error.
#include <math.h>
#include <ucontext.h>

#include <cstring>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
extern "C" char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern "C" char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

struct alignas(8) float2 { float x, y; };
struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) double2 { double x, y; };
static struct { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

constexpr int WARP_SIZE = 32, MAX_THREADS = 1024, STACK_BYTES = 64 * 1024 + 320;  // No two share a cache set.
enum State { READY, AT_WARP_OPERATION, AT_BARRIER, DONE };

struct Fibre {
    void* place[5];
    bool started;
    State state;
    int line;  // of the barrier or warp operation at which it waits
    unsigned long long offered, shown;
};

static Fibre fibres[MAX_THREADS];
alignas(64) static char stacks[MAX_THREADS][STACK_BYTES];
static void* scheduler[5];
static unsigned last_lane;
static int direction;
static std::function<void()> body;
static const char* fault;
static bool fresh_launch;
// Called once, when the lanes that wait at a warp operation go on.
static void (*on_release)();

static void run_fibre();

// ucontext only gives a fibre its stack. Switching is by the compiler's own longjmp, which saves the least.
__attribute__((noinline)) static void enter(unsigned thread) {
    threadIdx.x = thread;
    Fibre& fibre = fibres[thread];
    if (fibre.started) __builtin_longjmp(fibre.place, 1);
    fibre.started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_link = nullptr;
    makecontext(&context, run_fibre, 0);
    setcontext(&context);
}

__attribute__((noinline)) static void leave() { __builtin_longjmp(scheduler, 1); }

// Hands over to the next lane, or to the scheduler after the last.
__attribute__((noinline)) static void yield(State state, int line) {
    Fibre& self = fibres[threadIdx.x];
    self.state = state;
    self.line = line;
    if (__builtin_setjmp(self.place)) return;
    if (threadIdx.x == last_lane) leave();
    enter(threadIdx.x + direction);
}

static void run_fibre() {
    for (;;) {
        body();
        yield(DONE, 0);
    }
}

__attribute__((noinline)) static void run_lanes(unsigned first, bool reversed) {
    direction = reversed ? -1 : 1;
    last_lane = reversed ? first : first + WARP_SIZE - 1;
    if (!__builtin_setjmp(scheduler)) enter(last_lane - direction * (WARP_SIZE - 1));
}

static bool in_step(unsigned first, unsigned count) {
    for (unsigned thread = first; thread < first + count; ++thread)
        if (fibres[thread].state != fibres[first].state || fibres[thread].line != fibres[first].line) return false;
    return true;
}

static void run_warp(unsigned first, bool reversed) {
    do {
        run_lanes(first, reversed);
        if (on_release) std::exchange(on_release, nullptr)();
        bool exchanging = false;
        for (unsigned thread = first; thread < first + WARP_SIZE; ++thread) {
            fibres[thread].shown = fibres[thread].offered;
            exchanging |= fibres[thread].state == AT_WARP_OPERATION;
        }
        if (exchanging && !in_step(first, WARP_SIZE)) fault = "only part of a warp reached a warp operation";
    } while (!fault && fibres[first].state == AT_WARP_OPERATION);
}

static void run_block(bool reversed) {
    if (__start_shared_memory) std::memset(__start_shared_memory, 0xCD, __stop_shared_memory - __start_shared_memory);
    do {
        for (unsigned first = 0; first < blockDim.x && !fault; first += WARP_SIZE)
            run_warp(reversed ? blockDim.x - WARP_SIZE - first : first, reversed);
        if (!fault && !in_step(0, blockDim.x)) fault = "only part of a block reached a barrier";
    } while (!fault && fibres[0].state == AT_BARRIER);
}

template <typename To, typename From>
To bits_as(From value) {
    To result{};
    std::memcpy(&result, &value, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
    return result;
}

// Offers a value to the warp, and returns the warp's first fibre once every lane has done so.
template <typename T>
const Fibre* exchange(unsigned mask, T value, int line) {
    if (mask != 0xffffffffu) fault = "only full warp masks are emulated";
    fibres[threadIdx.x].offered = bits_as<unsigned long long>(value);
    yield(AT_WARP_OPERATION, line);
    return fibres + threadIdx.x / WARP_SIZE * WARP_SIZE;
}

// A parameter's type as NumPy spells it, such as "f4", after "*" for a pointer. "*" alone takes any array.
template <typename T>
std::string spell() {
    if constexpr (std::is_pointer_v<T>) return "*" + spell<std::remove_cv_t<std::remove_pointer_t<T>>>();
    else if constexpr (std::is_void_v<T> || std::is_class_v<T>) return "";
    else return (std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "i" : "u") + std::to_string(sizeof(T));
}

template <typename... Parameters>
std::string signature(void (*)(Parameters...)) {
    return ((spell<Parameters>() + " ") + ...);
}

template <typename... Parameters, size_t... At>
void call(void (*kernel)(Parameters...), const unsigned long long* arguments, std::index_sequence<At...>) {
    kernel(bits_as<Parameters>(arguments[At])...);
}

template <typename... Parameters>
const char* launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, const unsigned long long* values) {
    body = [=] { call(kernel, values, std::index_sequence_for<Parameters...>{}); };
    gridDim.x = blocks;
    blockDim.x = threads;
    fault = nullptr;
    fresh_launch = true;
    for (blockIdx.x = 0; blockIdx.x < blocks && !fault; ++blockIdx.x) run_block(blockIdx.x % 2);
    for (unsigned thread = 0; fault && thread < threads; ++thread) fibres[thread].started = false;
    return fault;
}

}  // namespace emulation

static inline void __syncthreads(int line = __builtin_LINE()) { emulation::yield(emulation::AT_BARRIER, line); }

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
    return emulation::bits_as<T>(emulation::exchange(mask, value, line)[lane % emulation::WARP_SIZE].shown);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int step, int line = __builtin_LINE()) {
    return __shfl_sync(mask, value, threadIdx.x ^ step, line);
}

static inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    const emulation::Fibre* warp = emulation::exchange(mask, vote, line);
    unsigned votes = 0;
    for (int lane = 0; lane < emulation::WARP_SIZE; ++lane) votes |= unsigned(warp[lane].shown) << lane;
    return votes;
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned step, int line = __builtin_LINE()) {
    return __shfl_sync(mask, value, threadIdx.x % 32 < step ? threadIdx.x : threadIdx.x - step, line);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned step, int line = __builtin_LINE()) {
    return __shfl_sync(mask, value, threadIdx.x % 32 + step >= 32 ? threadIdx.x : threadIdx.x + step, line);
}

static inline int __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
    return __ballot_sync(mask, vote, line) != 0;
}

static inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) { emulation::exchange(mask, 0, line); }

// There are no atomics for floats: their sums are not repeatable, and a kernel that used one would not compile.
#define INTEGER_FUNCTIONS(T)                                                                           \
    static inline T min(T a, T b) { return a < b ? a : b; }                                            \
    static inline T max(T a, T b) { return a < b ? b : a; }                                            \
    static inline T atomicAdd(T* place, T value) { return std::exchange(*place, *place + value); }     \
    static inline T atomicOr(T* place, T value) { return std::exchange(*place, *place | value); }      \
    static inline T atomicMin(T* place, T value) { return std::exchange(*place, min(*place, value)); } \
    static inline T atomicMax(T* place, T value) { return std::exchange(*place, max(*place, value)); }
INTEGER_FUNCTIONS(int)
INTEGER_FUNCTIONS(unsigned)
INTEGER_FUNCTIONS(unsigned long long)
static inline long long min(long long a, long long b) { return a < b ? a : b; }
static inline long long max(long long a, long long b) { return a < b ? b : a; }

static inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
static inline int __float_as_int(float value) { return emulation::bits_as<int>(value); }
static inline unsigned __float_as_uint(float value) { return emulation::bits_as<unsigned>(value); }
static inline float __uint_as_float(unsigned bits) { return emulation::bits_as<float>(bits); }
// These are never fused with a neighbour.
static inline double __dmul_rn(double a, double b) { volatile double product = a * b; return product; }
static inline double __dadd_rn(double a, double b) { volatile double sum = a + b; return sum; }
static inline float __double2float_ru(double value) {
    const float near = value;
    return near < value ? nextafterf(near, INFINITY) : near;
}
static inline float __double2float_rd(double value) { return -__double2float_ru(-value); }
static inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
static inline int __ffs(int bits) { return __builtin_ffs(bits); }
static inline float __int_as_float(int bits) { return emulation::bits_as<float>(bits); }
static inline double __longlong_as_double(long long bits) { return emulation::bits_as<double>(bits); }
static inline long long __double_as_longlong(double value) { return emulation::bits_as<long long>(value); }

#define EXPORT_KERNEL(name)                                                                                     \
    extern "C" const char* signature_of_##name() {                                                              \
        static const std::string text = emulation::signature(name);                                             \
        return text.c_str();                                                                                    \
    }                                                                                                           \
    extern "C" const char* launch_##name(unsigned blocks, unsigned threads, const unsigned long long* values) { \
        return emulation::launch(name, blocks, threads, values);                                                \
    }
