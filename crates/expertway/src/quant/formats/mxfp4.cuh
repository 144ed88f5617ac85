// The MXFP4 decoder. It works in BF16, which has the range of E8M0, and then converts to the activations' type `T`.
#pragma once
#include "quant/packed/decoder.cuh"

template <class T>
struct Mxfp4Decoder : DecoderBase {
    static constexpr u32 kBits = 4, kStagedScaleBytes = 8, kGroupWords = 1;
    static constexpr Scaling kScaling = Scaling::kMx;
    u32 scales[4];  // only the first two are used: each block's. The first strip's are the low halves.

    static EW_DEVICE u32 from_bf16(u32 pair) { return T::kIsBF16 ? pair : T::pack(BF16::low(pair), BF16::high(pair)); }

    EW_DEVICE void load_scales(const PackedParams&, u32 address) { load_matrices<true>(scales, address); }

    // A scale of up to 1 shares a multiplication with the code's own factor. Larger ones are taken as 1 here.
    EW_DEVICE void decode_slice(u32 (&pairs)[2], const PackedParams&, const u32 (&words)[4], u32 block, u32 strip,
                                u32 k, u32, u32) const {
        const Minifloat<BF16> small(4, 2);
        const u32 word = words[k / 2], one = power_pair<BF16>(0);
        const u32 factors = __vminu2(exponent_pair(scales[block], k / 2), one) + (small.factor - one);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            pairs[i] = multiply_pairs<BF16>(small.fields(i ? word : word << 4, k % 2), repeat_half(factors, strip));
        }
    }

    // Applies the scales above 1, which real weights seldom have, and converts to `T`.
    template <u32 kSlices>
    EW_DEVICE void finish(u32 (&weights)[kSlices][2][4], u32 first) const {
        if (__any_sync(kAllLanes, (scales[0] | scales[1]) & 0x80808080)) {
#pragma unroll
            for (u32 i = 0; i < 8 * kSlices; ++i) {
                const u32 k = i / 8, block = i / 4 % 2;
                const u32 large = e8m0_pair(__vmaxu4(scales[block], 0x7f7f7f7f), (first + k) / 2);
                u32& pair = weights[k][block][i % 4];
                pair = multiply_pairs<BF16>(pair, repeat_half(large, i % 2));
            }
        }
#pragma unroll
        for (u32 i = 0; i < 8 * kSlices; ++i) {
            u32& pair = weights[i / 8][i / 4 % 2][i % 4];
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
