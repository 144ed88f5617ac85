// How the greatest magnitude in a block becomes its scale, bit for bit as `scale.rs` has it.
#pragma once
#include "ptx/base.cuh"

constexpr u32 kInfinityBits = 0x7f800000;

// TransformerEngine's formula, or DeepEP's.
struct EW_REPR_C ScaleRule {
    float largest;          // the greatest value of the type that is cast to
    float least_magnitude;  // a block's magnitude is taken to be at least this
    float overflow;         // the multiplier in place of one that overflows
    // The scale of a block that holds an infinity. DeepEP's formula makes that infinite by itself.
    float infinite_scale;
    u32 power_of_two;
    u32 deep_ep;
};

EW_DEVICE ScaleRule deep_ep_rule(bool power_of_two) { return {448.0f, 1e-4f, 0.0f, 0.0f, power_of_two, 1}; }

// Returns what a block's values are multiplied by before they are rounded. `scale` becomes what restores them.
EW_DEVICE float scaling(const ScaleRule& rule, float magnitude, float& scale) {
    constexpr u32 kExponentBits = kInfinityBits;
    magnitude = fmaxf(magnitude, rule.least_magnitude);
    if (rule.deep_ep) {
        scale = magnitude * (1.0f / 448.0f);
        if (rule.power_of_two) scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & kExponentBits);
        return (rule.power_of_two ? 1.0f : 448.0f) / (rule.power_of_two ? scale : magnitude);
    }
    // The division is slow for 0, so it is given a magnitude that makes 1.
    const bool is_infinite = __float_as_uint(magnitude) == kInfinityBits, is_void = magnitude == 0.0f || is_infinite;
    float multiplier = rule.largest / (is_void ? rule.largest : magnitude);
    if (__float_as_uint(multiplier) == kInfinityBits) multiplier = rule.overflow;
    if (rule.power_of_two) multiplier = __uint_as_float(__float_as_uint(multiplier) & kExponentBits);
    scale = 1.0f / multiplier;
    if (is_infinite) scale = rule.infinite_scale;
    return multiplier;
}

// MXFP8's scale for a block: the byte `b` that stands for 2^(b - 127).
EW_DEVICE u32 mx_exponent(float magnitude, float inverse_of_largest) {
    const u32 bits = __float_as_uint(__fmul_rn(magnitude, inverse_of_largest));
    return bits <= 0x400000 ? 0 : min((bits + 0x7fffff) >> 23, 0xfeu);
}

// 2^(byte - 127), or NaN for 0xff.
EW_DEVICE float mx_value(u32 byte) { return __uint_as_float(byte << 23 | (byte == 0 || byte == 0xff ? 0x400000 : 0)); }
