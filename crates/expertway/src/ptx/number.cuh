// Small floats and their conversions.
#pragma once
#include "ptx/base.cuh"

// `pack` rounds two values to nearest even, the first into the low half; `low` and `high` undo it.
struct BF16 {
    static constexpr bool kIsBF16 = true;
    static EW_DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
    static EW_DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
    static EW_DEVICE u32 pack(float low, float high) {
#if EW_ARCH >= 80
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
#else
        const auto round = [](float value) {
            const u32 bits = __float_as_uint(value);
            return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        };
        return round(low) | round(high) << 16;
#endif
    }
};

struct F16 {
    static constexpr bool kIsBF16 = false;
    static EW_DEVICE float low(u32 pair) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(pair)));
        return value;
    }
    static EW_DEVICE float high(u32 pair) { return low(pair >> 16); }
    static EW_DEVICE u32 pack(float low, float high) {
        u32 pair;
#if EW_ARCH >= 80
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
        asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
            : "=r"(pair)
            : "f"(low), "f"(high));
#endif
        return pair;
    }
};

// Rounds two values to nearest even and saturates them at 448, the first into the low byte.
EW_DEVICE u32 pack_e4m3(float low, float high) {
#if EW_ARCH >= 89
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    const auto round = [](float value) {
        const float magnitude = fminf(fabsf(value), 448.0f);
        const u32 bits = __float_as_uint(magnitude), subnormal = __float_as_uint(magnitude + 16384.0f) & 0xf;
        const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
        return value != value ? 0x7f
                              : (magnitude < 1.0f / 64 ? subnormal : normal) | (__float_as_uint(value) >> 24 & 0x80);
    };
    return round(low) | round(high) << 8;
#endif
}

// Whether one instruction rounds two values to FP8.
constexpr bool kRoundsToFp8 = EW_ARCH >= 89;

// As `pack_e4m3`, saturating at 57344. It exists only where `kRoundsToFp8`.
EW_DEVICE u32 pack_e5m2(float low, float high) {
    u16 pair = 0;
#if EW_ARCH >= 89
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#endif
    return pair;
}

// Eight values in 16 bytes, and back.
template <class T>
EW_DEVICE void unpack_piece(uint4 piece, float (&values)[8]) {
    const u32 pairs[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (u32 i = 0; i < 8; ++i) values[i] = i % 2 ? T::high(pairs[i / 2]) : T::low(pairs[i / 2]);
}

template <class T>
EW_DEVICE uint4 pack_piece(const float (&v)[8]) {
    return make_uint4(T::pack(v[0], v[1]), T::pack(v[2], v[3]), T::pack(v[4], v[5]), T::pack(v[6], v[7]));
}

// `sums += weight * piece`, by fused multiply-adds.
template <class T>
EW_DEVICE void add_piece(float (&sums)[8], float weight, uint4 piece) {
    float values[8];
    unpack_piece<T>(piece, values);
#pragma unroll
    for (u32 i = 0; i < 8; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
}

// Unlike fminf and fmaxf, these keep a NaN `value`.
EW_DEVICE float at_most(float value, float limit) {
#if EW_ARCH >= 80
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
#else
    return value > limit ? limit : value;
#endif
}

EW_DEVICE float at_least(float value, float limit) {
#if EW_ARCH >= 80
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
    return value;
#else
    return value < limit ? limit : value;
#endif
}

// 1 / (1 + 2^-z) from the special function unit, good to about 2^-21.
EW_DEVICE float sigmoid_base2(float z) {
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-z));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
    return result;
}
