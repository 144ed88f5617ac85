// Arithmetic on two 16-bit floats at once, and the bit moves that make them.
#pragma once
#include "ptx/number.cuh"

// `a * b + c` in each half, rounded once.
template <class T>
EW_DEVICE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 result;
    if constexpr (!T::kIsBF16) {
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    } else {
#if EW_ARCH >= 80
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
#else
        result = T::pack(fmaf(T::low(a), T::low(b), T::low(c)), fmaf(T::high(a), T::high(b), T::high(c)));
#endif
    }
    return result;
}

template <class T>
EW_DEVICE u32 multiply_pairs(u32 a, u32 b) {
    return fma_pairs<T>(a, b, 0x80008000);
}

// One half of `pair` in both. Spelt this way, it costs the arithmetic that follows nothing.
EW_DEVICE u32 repeat_half(u32 pair, bool high) {
    u16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
    return pair;
}

// `bits & mask | others`, which the compiler would make two instructions if both are constants.
EW_DEVICE u32 mask_and_set(u32 bits, u32 mask, u32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
    return bits;
}

// The bits of `chosen` where `mask` is set, and elsewhere those of `others`. It stays one instruction.
EW_DEVICE u32 select_bits(u32 mask, u32 chosen, u32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(chosen) : "r"(mask), "r"(others));
    return chosen;
}

// Each of the four low nibbles of `selector` picks a byte of `low` and `high`. With its top bit, it picks that byte's
// sign, eight times over.
EW_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
    return low;
}

// Bytes 0 and 2 of `word`, or the `odd` ones, each widened to 16 bits with its sign.
EW_DEVICE u32 widen_signed_bytes(u32 word, bool odd) { return permute_bytes(word, 0, odd ? 0xb391 : 0xa280); }

// The greatest magnitude in the `kCount` pairs of all four lanes of a quad, NaN aside (sm_86 and later).
template <class T, u32 kCount>
EW_DEVICE float greatest_in_quad(const u32* pairs) {
    u32 greatest = 0;
    const auto take = [&](u32 pair) {
        if constexpr (T::kIsBF16) {
            asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(greatest) : "r"(pair));
        } else {
            asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(greatest) : "r"(pair));
        }
    };
#pragma unroll
    for (u32 i = 0; i < kCount; ++i) take(pairs[i]);
    take(__shfl_xor_sync(kAllLanes, greatest, 1));
    take(__shfl_xor_sync(kAllLanes, greatest, 2));
    return fmaxf(fabsf(T::low(greatest)), fabsf(T::high(greatest)));
}
