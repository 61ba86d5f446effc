// An array of any real type as it lies in memory, with strides in bytes. launcher.py gives the arguments.
#pragma once
#include "basics.cuh"
#include "ptx.cuh"

enum Type { F4, F8, F2, I1, I2, I4, I8, U1, U2, U4, U8 };

template <typename T>
__device__ __forceinline__ T value_at(const char* place) {
    return *reinterpret_cast<const T*>(place);
}

struct Table {
    const char* data;
    i64 row_stride, column_stride;
    int type, columns;

    __device__ __forceinline__ double raw(i64 row, int column) const {
        const char* place = data + row * row_stride + column * column_stride;
        if (type == F4) return value_at<float>(place);
        switch (type) {
            case F8: return value_at<double>(place);
            case F2: return from_half(value_at<half_bits>(place));
            case I1: return value_at<signed char>(place);
            case I2: return value_at<short>(place);
            case I4: return value_at<int>(place);
            case I8: return value_at<i64>(place);
            case U1: return value_at<unsigned char>(place);
            case U2: return value_at<unsigned short>(place);
            case U4: return value_at<unsigned>(place);
            default: return value_at<u64>(place);
        }
    }
};
#define TABLE_PARAMETERS const void *data, i64 row_stride, i64 column_stride, int type, int columns
#define TABLE Table{static_cast<const char*>(data), row_stride, column_stride, type, columns}
