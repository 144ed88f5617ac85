// FP8 as the operand of an MMA.
#pragma once
#include "ptx/number.cuh"

struct E4M3;
struct E5M2;

template <class T>
constexpr u32 kElementBytes = 2;
template <>
constexpr u32 kElementBytes<E4M3> = 1;
template <>
constexpr u32 kElementBytes<E5M2> = 1;

template <class T>
constexpr bool kIsE5M2 = false;
template <>
constexpr bool kIsE5M2<E5M2> = true;

// The two E4M3 values in the low half of `codes`, exactly, as a pair of `T`.
template <class T>
EW_DEVICE u32 widen_e4m3(u32 codes) {
    u32 pair;
#if EW_ARCH >= 89
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<u16>(codes)));
#else
    // Moved into an FP16's fields, a code is 2^-8 of its value, subnormals included. Only NaN needs another exponent.
    const u32 spread = __byte_perm(codes, 0, 0x1404), magnitudes = spread >> 1 & 0x3f803f80;
    const u32 small = spread & 0x80008000 | magnitudes | (magnitudes + 0x00800080) & 0x40004000;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5c005c00));
#endif
    return T::kIsBF16 ? T::pack(F16::low(pair), F16::high(pair)) : pair;
}
