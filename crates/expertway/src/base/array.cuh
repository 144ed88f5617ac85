// Small operands whose element type is an argument, so that it does not multiply the kernels.
#pragma once
#include "ptx/number.cuh"

enum class DType : u32 { kBF16, kF16, kF32, kI32, kI64, kU8, kF8E4M3, kF8E5M2 };

// The float of `dtype` in the low bits of `word`.
EW_DEVICE float widen_float(u32 word, DType dtype) {
    const float half = F16::low(word), other = __uint_as_float(word << (dtype == DType::kBF16 ? 16 : 0));
    return dtype == DType::kF16 ? half : other;
}

// The bits of the nearest float of `dtype`.
EW_DEVICE u32 narrow_float(float value, DType dtype) {
    if (dtype == DType::kF32) return __float_as_uint(value);
    return dtype == DType::kBF16 ? BF16::pack(value, 0.0f) : F16::pack(value, 0.0f);
}

// An element of 1, 2 or 4 bytes.
EW_DEVICE u32 load_bits(const u8* source, u32 bytes) {
    return bytes == 1   ? *source
           : bytes == 2 ? *reinterpret_cast<const u16*>(source)
                        : *reinterpret_cast<const u32*>(source);
}

EW_DEVICE void store_bits(u8* target, u32 bytes, u32 bits) {
    if (bytes == 1) *target = bits;
    if (bytes == 2) *reinterpret_cast<u16*>(target) = bits;
    if (bytes == 4) *reinterpret_cast<u32*>(target) = bits;
}

// A matrix whose element type the kernel learns at run time. `data` is null for an operand that was left out.
struct EW_REPR_C Array {
    void* data;
    u64 row_stride;
    DType dtype;

    template <class T>
    EW_DEVICE T* row(u64 index) const {
        return static_cast<T*>(data) + index * row_stride;
    }

    // `kEarly` is for a kernel that has not yet waited for the one before it. It reads from L2, and so cannot find what
    // an earlier call left in L1.
    template <bool kEarly, class T>
    EW_DEVICE T element(u64 index) const {
        const T* source = static_cast<const T*>(data) + index;
        return kEarly ? __ldcg(source) : *source;
    }

    template <bool kEarly = false>
    EW_DEVICE float real(u64 row, u32 column) const {
        const u64 index = row * row_stride + column;
        if (dtype == DType::kF32) return element<kEarly, float>(index);
        const u32 bits = element<kEarly, u16>(index);
        return dtype == DType::kBF16 ? BF16::low(bits) : F16::low(bits);
    }

    EW_DEVICE void set_real(u64 index, u32 column, float value) const {
        if (dtype == DType::kF32) {
            row<float>(index)[column] = value;
        } else {
            row<u16>(index)[column] = narrow_float(value, dtype);
        }
    }

    // Integer operands are dense, so one index reaches every element.
    template <bool kEarly = false>
    EW_DEVICE i64 integer(u64 index) const {
        return dtype == DType::kI64 ? element<kEarly, i64>(index) : element<kEarly, int>(index);
    }

    EW_DEVICE void set_integer(u64 index, int value) const {
        if (dtype == DType::kI64) {
            static_cast<i64*>(data)[index] = value;
        } else {
            static_cast<int*>(data)[index] = value;
        }
    }
};
