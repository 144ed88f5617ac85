// Floats of 8 and 4 bits whose kind is known only at run time, bit for bit as `small.rs` has them.
#pragma once
#include "ptx/number.cuh"

constexpr u32 kE4M3DroppedBits = 20, kE5M2DroppedBits = 21;

struct EW_REPR_C SmallFloat {
    float largest;
    float least_normal;
    u32 dropped_bits;  // how many of FP32's 23 bits of mantissa it lacks
    u32 bits;

    // Rounds to nearest even, and saturates. NaN becomes the highest positive code.
    EW_DEVICE u32 round(float value) const {
        const u32 sign_bit = 1 << (bits - 1);
        const float magnitude = fminf(fabsf(value), largest);
        const u32 binade = __float_as_uint(fmaxf(magnitude, least_normal)) & 0x7f800000;
        // The last place of `shifter` is the spacing of the codes in this binade, so the sum does the rounding.
        const u32 shifter = binade + (dropped_bits << 23);
        const u32 steps = __float_as_uint(__fadd_rn(magnitude, __uint_as_float(shifter))) - shifter;
        const u32 code = steps + ((binade - __float_as_uint(least_normal)) >> dropped_bits);
        return value != value ? sign_bit - 1 : code | (__float_as_uint(value) >> (32 - bits) & sign_bit);
    }

    // Calls `use` with a function from eight values to their codes, which fill `bits` bytes from the lowest bits up.
    // Choosing it once, outside the caller's loops, keeps the instructions that run close together.
    template <class Use>
    EW_DEVICE void with_rounding(Use use) const {
        using Piece = const float (&)[8];
        const auto in_pairs = [](Piece v, auto pack) {
            return make_uint2(pack(v[0], v[1]) | pack(v[2], v[3]) << 16, pack(v[4], v[5]) | pack(v[6], v[7]) << 16);
        };
        if (kRoundsToFp8 && dropped_bits == kE4M3DroppedBits) {
            use([&](Piece v) { return in_pairs(v, [](float a, float b) { return pack_e4m3(a, b); }); });
        } else if (kRoundsToFp8 && dropped_bits == kE5M2DroppedBits) {
            use([&](Piece v) { return in_pairs(v, [](float a, float b) { return pack_e5m2(a, b); }); });
        } else {
            use([&](Piece v) {
                u32 halves[2] = {};
#pragma unroll
                for (u32 i = 0; i < 8; ++i) halves[i / 4] |= round(v[i]) << i % 4 * bits;
                return make_uint2(bits == 8 ? halves[0] : halves[0] | halves[1] << 16, halves[1]);
            });
        }
    }

    // The exact values of codes. Each is an F16 with fewer bits, and so another bias.
    static EW_DEVICE float e4m3_value(u32 code) {
        return (code & 0x7f) == 0x7f ? F16::low(0x7fff) : F16::low((code & 0x7f) << 7 | (code & 0x80) << 8) * 256.0f;
    }

    EW_DEVICE float value(u32 code) const {
        if (dropped_bits == kE4M3DroppedBits) return e4m3_value(code);
        if (dropped_bits == kE5M2DroppedBits) return F16::low(code << 8);
        return F16::low((code & 7) << 9 | (code & 8) << 12) * 16384.0f;
    }
};
