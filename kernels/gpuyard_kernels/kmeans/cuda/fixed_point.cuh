// Sums that do not depend on the order of their terms, so that atomics give the same bits every time.
//
// A sum is an integer in units of 2^base, held in signed 64-bit limbs that each take LIMB_BITS of a term and keep the
// rest for carries. It may have up to 2^33 terms.
#pragma once
#include "basics.cuh"

constexpr int LIMB_BITS = 30;
// With this base, WIDE_LIMBS hold any finite float64.
constexpr int WIDE_BASE = -1074, WIDE_LIMBS = 70;

__device__ inline void add_value(u64* sum, i64 limb_stride, double value, int base) {
    const u64 bits = __double_as_longlong(value);
    const int exponent = bits >> 52 & 0x7ff;
    if (exponent == 0x7ff) return;  // Data that gives such a term is refused by name later.
    u64 mantissa = (bits & ((1ULL << 52) - 1)) | (exponent ? 1ULL << 52 : 0);
    int shift = (exponent ? exponent : 1) - 1075 - base;
    if (shift < 0) {
        mantissa = shift > -53 ? mantissa >> -shift : 0;
        shift = 0;
    }
    for (int limb = shift / LIMB_BITS, offset = shift % LIMB_BITS; mantissa; ++limb, offset = 0) {
        const u64 piece = mantissa << offset & ((1ULL << LIMB_BITS) - 1);
        if (piece) atomicAdd(sum + limb * limb_stride, bits >> 63 ? 0 - piece : piece);
        mantissa >>= LIMB_BITS - offset;
    }
}

// A number to about 100 bits, as the sum of two.
struct Precise {
    double high, low;

    __device__ void add(double term) {
        const double sum = high + term, part = sum - high;
        low += (high - (sum - part)) + (term - part);
        high = sum;
    }

    // Close enough to exact that the mean of equal values is that value.
    __device__ double over(Precise divisor) const {
        const double whole = divisor.high + divisor.low, guess = (high + low) / whole;
        return guess + (fma(-guess, divisor.high, high) + (low - guess * divisor.low)) / whole;
    }
};

// A sum, in units of 2^(base + limbs * LIMB_BITS).
__device__ inline Precise read_sum(const u64* sum, i64 limb_stride, int limbs) {
    Precise total{0, 0};
    double unit = 1;
    for (int limb = limbs - 1; limb >= 0; --limb) {
        const i64 word = sum[limb * limb_stride], rest = word % (1LL << LIMB_BITS);
        unit /= 1 << LIMB_BITS;
        if (word) total.add((word - rest) * unit), total.add(rest * unit);
    }
    return total;
}
