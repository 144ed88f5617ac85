// The MXFP4 decoders.
#pragma once
#include "numeric/scale.cuh"
#include "quant/formats/e2m1.cuh"
#include "quant/packed/fp8_decoder.cuh"

// It works in BF16, which has the range of E8M0, and then converts to the activations' type `T`.
template <class T>
struct Mxfp4Decoder : DecoderBase {
    static constexpr u32 kBits = 4, kStagedScaleBytes = 8, kGroupWords = 1;
    static constexpr Scaling kScaling = Scaling::kMx;
    static constexpr bool kHasShortcut = true;
    u32 scales[4];  // only the first two are used: each block's. The first strip's are the low halves.

    static EW_DEVICE u32 from_bf16(u32 pair) { return T::kIsBF16 ? pair : T::pack(BF16::low(pair), BF16::high(pair)); }

    EW_DEVICE void load_scales(const PackedParams&, u32 address, u32) { load_matrices<true>(scales, address); }

    // `powers` are the scales of both strips, and at most 1. Those share a multiplication with the code's own factor.
    static EW_DEVICE void decode_scaled(u32 (&pairs)[2], u32 word, u32 powers, u32 strip, u32 k) {
        decode_e2m1(pairs, word, k % 2,
                    repeat_half(powers + (Minifloat<BF16>(4, 2).factor - power_pair<BF16>(0)), strip));
    }

    EW_DEVICE bool fits_shortcut() const { return !((scales[0] | scales[1]) & 0x80808080); }

    EW_DEVICE void decode_slice_by_shortcut(u32 (&pairs)[2], const u32 (&words)[4], u32 block, u32 strip, u32 k) const {
        decode_scaled(pairs, words[k / 2], permute_bytes(scales[block], 0, k / 2 ? 0x4341 : 0x4240) << 7, strip, k);
        pairs[0] = from_bf16(pairs[0]), pairs[1] = from_bf16(pairs[1]);
    }

    // Scales above 1 are taken as 1 here.
    EW_DEVICE void decode_slice(u32 (&pairs)[2], const PackedParams&, const u32 (&words)[4], u32 block, u32 strip,
                                u32 k, u32, u32) const {
        decode_scaled(pairs, words[k / 2], __vminu2(exponent_pair(scales[block], k / 2), power_pair<BF16>(0)), strip,
                      k);
    }

    // Applies the scales above 1, which real weights seldom have, and converts to `T`.
    template <u32 kSlices, u32 kBlocks>
    EW_DEVICE void finish(u32 (&weights)[kSlices][kBlocks][4], u32 first, u32 first_block) const {
        if (!__all_sync(kAllLanes, fits_shortcut())) {
#pragma unroll
            for (u32 i = 0; i < 4 * kBlocks * kSlices; ++i) {
                const u32 k = i / 4 / kBlocks, block = i / 4 % kBlocks;
                const u32 large = e8m0_pair(__vmaxu4(scales[first_block + block], 0x7f7f7f7f), (first + k) / 2);
                u32& pair = weights[k][block][i % 4];
                pair = multiply_pairs<BF16>(pair, repeat_half(large, i % 2));
            }
        }
#pragma unroll
        for (u32 i = 0; i < 4 * kBlocks * kSlices; ++i) {
            u32& pair = weights[i / 4 / kBlocks][i / 4 % kBlocks][i % 4];
            pair = from_bf16(pair);
        }
    }

    static EW_DEVICE Group group(const PackedParams&, const u32* scales, const u32*, u32 index) {
        return {e8m0_pair(scales[index / 2] * kBothHalves, index % 2)};
    }

    static EW_DEVICE u32 decode_pair(const PackedParams&, const u32* words, u32 eighth, const Group& group) {
        const u32 word = words[eighth / 4];
        const u32 value = Minifloat<BF16>(4, 2).pair(eighth % 2 ? word : word << 4, eighth / 2 % 2);
        return from_bf16(multiply_pairs<BF16>(value, group.scale));
    }
};

// E5M2 holds every code exactly, and its exponent has room for the scales from 2^-21 to 2^5.
template <class T>
struct Mxfp4Fp8Decoder : Fp8DecoderBase {
    using Weight = E5M2;
    static constexpr u32 kStagedScaleBytes = 8, kGroupSlices = 2, kLeastScale = 106, kGreatestScale = 132;
    static constexpr Scaling kScaling = Scaling::kMx;
    static constexpr float kGain = 0x1p-8f;

    static EW_DEVICE u32 load_group(const PackedParams&, u32 address, u32 half_bytes, u32 slice) {
        return load_shared_half(address + slice / 2 * half_bytes);
    }

    static EW_DEVICE void decode_word(u32 (&codes)[2], u32 word, u32 scales, u32 slice) {
        // With the least scale, 0.5 is E5M2's least normal number. Each further exponent adds 4 to a code.
        const u32 scale = permute_bytes(scales, 0, 0x4440 + slice % 2);
        const u32 low = scale * 0x04040400 + (0x0a080400 - kLeastScale * 0x04040400);
        const u32 high = scale * 0x04040404 + (0x12100e0c - kLeastScale * 0x04040404);
        const u32 magnitudes = word & 0x77777777;
        const u32 first = permute_bytes(low, high, magnitudes), second = permute_bytes(low, high, magnitudes >> 16);
        codes[0] = mask_and_set(word << 4, kSigns, permute_bytes(first, second, 0x6420));
        codes[1] = mask_and_set(word, kSigns, permute_bytes(first, second, 0x7531));
    }

    static EW_DEVICE float decode_alone(u32 (&codes)[2], u32 word, u32 scale, u32) {
        decode_word(codes, word, 127, 0);
        return mx_value(scale);
    }
};
