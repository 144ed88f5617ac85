// The NVFP4 decoders. The epilogue applies the global scales.
#pragma once
#include "numeric/small.cuh"
#include "quant/formats/e2m1.cuh"
#include "quant/packed/fp8_decoder.cuh"

// A code times its scale is exact in `T`. The scale also takes as much of the code's own factor as `T` can hold.
template <class T>
struct Nvfp4Decoder : DecoderBase {
    static constexpr u32 kBits = 4, kStagedScaleBytes = 8, kGroupWords = 1;
    static constexpr Scaling kScaling = Scaling::kNv;
    static constexpr float kGain = T::kIsBF16 ? 256.0f : 128.0f;
    static constexpr bool kHasShortcut = T::kIsBF16;
    u32 scales[4];  // by block and strip
    u32 checked;    // each lane of a quad has another of those

    // For the two scales in the low half of `bytes`.
    static EW_DEVICE u32 factors(u32 bytes) {
        const u32 pair = widen_e4m3<F16>(bytes);
        if constexpr (T::kIsBF16) return T::pack(F16::low(pair) * 0x1p118f, F16::high(pair) * 0x1p118f);
        return multiply_pairs<F16>(pair, power_pair<F16>(7));
    }

    static EW_DEVICE u32 lane_offset(const PackedParams&, u32 lane, u32) { return lane / 4 * 4; }

    EW_DEVICE void load_scales(const PackedParams&, u32 address, u32) {
        const auto load = [&](u32 i) { return load_shared_word(address + (i / 2 * 8 + i % 2) * kStripOutputs * 4); };
#pragma unroll
        for (u32 i = 0; i < 4; ++i) scales[i] = load(i);
        checked = load(lane_index() % 4);
    }

    EW_DEVICE void decode_slice(u32 (&pairs)[2], const PackedParams& packed, const u32 (&words)[4], u32 block,
                                u32 strip, u32 k, u32, u32) const {
        const Group own = group(packed, scales + 2 * block + strip, nullptr, k / 2);
        if constexpr (T::kIsBF16) {
            decode_e2m1(pairs, words[k / 2], k % 2, repeat_half(own.scale, k % 2));
        } else {
#pragma unroll
            for (u32 i = 0; i < 2; ++i) pairs[i] = decode_pair(packed, words, 2 * k + i, own);
        }
    }

    // Whether those scales are normal, positive and not NaN.
    EW_DEVICE bool fits_shortcut() const { return !((checked - 8 * kEachByte | checked + kEachByte) & kSigns); }

    // Such a scale's bits only need moving, and a greater exponent.
    EW_DEVICE void decode_slice_by_shortcut(u32 (&pairs)[2], const u32 (&words)[4], u32 block, u32 strip, u32 k) const {
        const u32 bytes = permute_bytes(scales[2 * block + strip], 0, k / 2 ? 0x4342 : 0x4140);
        decode_e2m1(pairs, words[k / 2], k % 2, repeat_half(bytes * 16 + power_pair<BF16>(118 - 7), k % 2));
    }

    static EW_DEVICE Group group(const PackedParams&, const u32* scales, const u32*, u32 index) {
        return {factors(scales[index / 2] >> index % 2 * 16)};
    }

    static EW_DEVICE u32 decode_pair(const PackedParams&, const u32* words, u32 eighth, const Group& group) {
        const u32 word = words[eighth / 4], late = eighth / 2 % 2;
        return multiply_pairs<T>(Minifloat<T>(4, 2).fields(eighth % 2 ? word : word << 4, late),
                                 repeat_half(group.scale, late));
    }
};

// A code times its scale has up to six significant bits, and is rounded to E4M3's four. An eighth of it is a normal
// number for the scales from 0.25 on.
template <class T>
struct Nvfp4Fp8Decoder : Fp8DecoderBase {
    static constexpr u32 kStagedScaleBytes = 8, kGroupSlices = 2, kLeastScale = 0x28, kGreatestScale = 0x7e;
    static constexpr Scaling kScaling = Scaling::kNv;
    static constexpr float kGain = 8.0f;

    static EW_DEVICE u32 load_group(const PackedParams&, u32 address, u32 half_bytes, u32 slice) {
        return load_shared_word(address + slice / 2 * half_bytes);
    }

    static EW_DEVICE void decode_word(u32 (&codes)[2], u32 word, u32 scales, u32 slice) {
        // One and a half times a number is four codes above it, or five if its mantissa is from 1 to 5.
        const u32 mantissas = scales & 7 * kEachByte;
        const u32 fifth = (mantissas + 7 * kEachByte & ~(mantissas + 2 * kEachByte) & 8 * kEachByte) >> 3;
        const u32 ones = scales - 24 * kEachByte, half_again = ones + 4 * kEachByte + fifth;
        u32 magnitudes[2];
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            // The magnitudes are 0, 0.5, 1 and 1.5, and then 2, 3, 4 and 6. Each power of two adds 8 to a code.
            const u32 byte = (slice % 2 * 2 + i) * 0x1111;
            const u32 low = permute_bytes(ones, half_again, 0x4008 + byte) - 0x00000800;
            const u32 high = permute_bytes(ones, half_again, 0x4040 + byte) + 0x10100808;
            // The first group of a slice has the even bytes of the word.
            magnitudes[i] = permute_bytes(low, high, permute_bytes(word & 0x77777777, 0, i ? 0x31 : 0x20));
        }
        codes[0] = mask_and_set(word << 4, kSigns, permute_bytes(magnitudes[0], magnitudes[1], 0x6240));
        codes[1] = mask_and_set(word, kSigns, permute_bytes(magnitudes[0], magnitudes[1], 0x7351));
    }

    // The codes take the scale's mantissa, so that they are rounded as they always are.
    static EW_DEVICE float decode_alone(u32 (&codes)[2], u32 word, u32 scale, u32 group) {
        constexpr u32 kEight = 0x50;
        const u32 bits = __float_as_uint(SmallFloat::e4m3_value(scale));
        decode_word(codes, word & 0x00ff00ff << 8 * group, (kEight | bits >> 20 & 7) * kEachByte, 0);
        return __uint_as_float(bits & 0xff800000) / kGain;
    }
};
