// A tensor with any strides.
#pragma once
#include "base/array.cuh"

// Three dimensions of any type. `data` is null for an operand that was left out.
struct EW_REPR_C Strided {
    void* data;
    u64 strides[3];
    u32 shape[3];
    DType dtype;

    EW_DEVICE bool holds(i64 i, i64 j, i64 k) const {
        return i >= 0 && j >= 0 && k >= 0 && i < shape[0] && j < shape[1] && k < shape[2];
    }
    EW_DEVICE u64 index(u32 i, u32 j, u32 k) const { return i * strides[0] + j * strides[1] + k * strides[2]; }
    EW_DEVICE Array array() const { return {data, 1, dtype}; }

    // Zero outside the shape.
    EW_DEVICE float real(i64 i, i64 j, i64 k) const { return holds(i, j, k) ? array().real(index(i, j, k), 0) : 0.0f; }
    EW_DEVICE i64 integer(u32 i, u32 j, u32 k) const { return array().integer(index(i, j, k)); }

    // Returns the value as it was stored.
    EW_DEVICE float set_real(u32 i, u32 j, u32 k, float value) const {
        if (dtype == DType::kF32) return static_cast<float*>(data)[index(i, j, k)] = value;
        const u32 pair = dtype == DType::kBF16 ? BF16::pack(value, 0.0f) : F16::pack(value, 0.0f);
        static_cast<u16*>(data)[index(i, j, k)] = pair;
        return dtype == DType::kBF16 ? BF16::low(pair) : F16::low(pair);
    }
};
