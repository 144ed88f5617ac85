// The int4 decoders. A code is put in the low bits of a float, which makes it a number with no conversion.
#pragma once
#include "quant/packed/fp8_decoder.cuh"

// The last place of this number is worth 1, so a small integer can be put in its low bits.
template <class T>
constexpr u32 kCarrier = power_pair<T>(kMantissaBits<T>);

// For scales of the activations' type `T`.
template <class T>
struct Int4Decoder : DecoderBase {
    static constexpr u32 kBits = 4, kStagedScaleBytes = 8, kGroupWords = 3;
    static constexpr Scaling kScaling = Scaling::kPerGroup;
    u32 groups[4];  // the scales of each block, then the zeros. The first strip's are the low halves.
    u32 offsets[2];

    // Returns what `unscaled` adds for a pair of stored `zeros`. Integer ones become part of that, and float ones stay.
    static EW_DEVICE u32 take_integer_zeros(const PackedParams& packed, u32& zeros) {
        const u32 integer = packed.zeros == Zeros::kInteger ? ~0u : 0, taken = zeros & integer;
        zeros &= ~integer;
        return fma_pairs<T>(taken | power_pair<T>(3) & ~integer, power_pair<T>(0) | 0x80008000,
                            kCarrier<T> | 0x80008000);
    }

    // Nibbles `index` and `index + 4` of `word`, less their zero.
    static EW_DEVICE u32 unscaled(u32 word, u32 index, u32 offset) {
        return fma_pairs<T>(mask_and_set(word >> 4 * index, 15 * kBothHalves, kCarrier<T>), power_pair<T>(0), offset);
    }

    static EW_DEVICE u32 lane_offset(const PackedParams& packed, u32 lane, u32 half_bytes) {
        return lane / 16 * 2 * half_bytes + DecoderBase::lane_offset(packed, lane, half_bytes);
    }

    EW_DEVICE void load_scales(const PackedParams& packed, u32 address, u32) {
        load_matrices<true>(groups, address);
#pragma unroll
        for (u32 block = 0; block < 2; ++block) offsets[block] = take_integer_zeros(packed, groups[2 + block]);
    }

    EW_DEVICE void decode_slice(u32 (&pairs)[2], const PackedParams&, const u32 (&words)[4], u32 block, u32 strip,
                                u32 k, u32, u32) const {
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 whole = unscaled(words[k / 2], k % 2 * 2 + i, repeat_half(offsets[block], strip));
            pairs[i] = fma_pairs<T>(whole, repeat_half(groups[block], strip), repeat_half(groups[2 + block], strip));
        }
    }

    static EW_DEVICE Group group(const PackedParams& packed, const u32* scales, const u32* zeros, u32 index) {
        Group group = {scales[index] * kBothHalves, zeros[index] * kBothHalves};
        group.offset = take_integer_zeros(packed, group.zero);
        return group;
    }

    static EW_DEVICE u32 decode_pair(const PackedParams&, const u32* words, u32 eighth, const Group& group) {
        return fma_pairs<T>(unscaled(words[eighth / 4], eighth % 4, group.offset), group.scale, group.zero);
    }
};

// For BF16 scales and no zeros. A code that is masked in place is a subnormal number, or nearly one. A multiple of the
// scale then makes it a weight in one FMA, with the same rounding. That multiple is finite only for small scales.
struct Int4SymmetricDecoder : Int4Decoder<BF16> {
    static constexpr bool kHasShortcut = true;
    static constexpr u32 kPairSigns = 0x8000 * kBothHalves;

    static EW_DEVICE u32 lane_offset(const PackedParams& packed, u32 lane, u32 half_bytes) {
        return DecoderBase::lane_offset(packed, lane, half_bytes);
    }

    EW_DEVICE void load_scales(const PackedParams&, u32 address, u32) {
        load_matrices<true>(groups, address);
        groups[2] = groups[3] = 0;
        offsets[0] = offsets[1] = (0x8000 | 8) * kBothHalves | kCarrier<BF16>;
    }

    // Whether the magnitudes of this lane's scales are below 2^-5.
    EW_DEVICE bool fits_shortcut() const {
        constexpr u32 kCarriesOut = kPairSigns - power_pair<BF16>(-5u);
        return !(((groups[0] & ~kPairSigns) + kCarriesOut | (groups[1] & ~kPairSigns) + kCarriesOut) & kPairSigns);
    }

    EW_DEVICE void decode_slice_by_shortcut(u32 (&pairs)[2], const u32 (&words)[4], u32 block, u32 strip, u32 k) const {
        const u32 high =
            multiply_pairs<BF16>(multiply_pairs<BF16>(groups[block], power_pair<BF16>(127)), power_pair<BF16>(2));
        const u32 factors[2] = {multiply_pairs<BF16>(high, power_pair<BF16>(4)), high};
        const u32 offset = fma_pairs<BF16>(groups[block], power_pair<BF16>(3) | kPairSigns, 0);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            pairs[i] = fma_pairs<BF16>(words[k / 2] >> k % 2 * 8 & (15 * kBothHalves << 4 * i),
                                       repeat_half(factors[i], strip), repeat_half(offset, strip));
        }
    }
};

// For scales of any other float type. Its arithmetic is FP32.
template <class T>
struct Int4MixedDecoder : DecoderBase {
    static constexpr u32 kBits = 4, kStagedScaleBytes = 16, kGroupWords = 2;
    static constexpr Scaling kScaling = Scaling::kPerGroup;

    // The scale or zero in the low bits of `word`.
    static EW_DEVICE float widen(const PackedParams& packed, u32 word) {
        if (packed.scales.dtype == DType::kF32) return __uint_as_float(word);
        return T::kIsBF16 ? F16::low(word) : BF16::low(word);
    }

    // The weights that nibbles `index` and `index + 4` of `word` stand for.
    static EW_DEVICE u32 scaled(const PackedParams& packed, u32 word, u32 index, float scale, float zero) {
        const bool integer = packed.zeros == Zeros::kInteger;
        const float carried_zero = BF16::low(kCarrier<BF16>) + (integer ? zero : 8.0f);
        const u32 carried = mask_and_set(word >> 4 * index, 15 * kBothHalves, kCarrier<BF16>);
        const auto value = [&](float code) { return fmaf(code - carried_zero, scale, integer ? 0.0f : zero); };
        return T::pack(value(BF16::low(carried)), value(BF16::high(carried)));
    }

    static EW_DEVICE u32 lane_offset(const PackedParams& packed, u32 lane, u32) {
        return lane / 4 * packed.scale_bytes();
    }

    EW_DEVICE void decode_slice(u32 (&pairs)[2], const PackedParams& packed, const u32 (&words)[4], u32, u32, u32 k,
                                u32 scale_address, u32 zero_offset) const {
        const auto load = [&](u32 address) { return widen(packed, load_staged(address)); };
        const float scale = load(scale_address), zero = load(scale_address + zero_offset);
#pragma unroll
        for (u32 i = 0; i < 2; ++i) pairs[i] = scaled(packed, words[k / 2], k % 2 * 2 + i, scale, zero);
    }

    static EW_DEVICE Group group(const PackedParams& packed, const u32* scales, const u32* zeros, u32 index) {
        return {__float_as_uint(widen(packed, scales[index])), __float_as_uint(widen(packed, zeros[index]))};
    }

    static EW_DEVICE u32 decode_pair(const PackedParams& packed, const u32* words, u32 eighth, const Group& group) {
        return scaled(packed, words[eighth / 4], eighth % 4, __uint_as_float(group.scale), __uint_as_float(group.zero));
    }
};

// The E4M3 codes from 0 to 16 are the multiples of 2^-9, so a code less its zero only needs a sign and a magnitude.
template <class T>
struct Int4Fp8Decoder : Fp8DecoderBase {
    static constexpr u32 kStagedScaleBytes = 16, kGroupSlices = 4;
    static constexpr Scaling kScaling = Scaling::kPerGroup;
    static constexpr float kGain = 512.0f;

    static EW_DEVICE float scale(const PackedParams& packed, u32 address) { return packed.widen(load_staged(address)); }

    static EW_DEVICE u32 group_of_zero(const PackedParams& packed, u32 zero) {
        return (packed.zeros == Zeros::kInteger ? __float_as_uint(packed.widen(zero) + 0x1p23f) & 0xff : 8) * kEachByte;
    }

    static EW_DEVICE u32 load_group(const PackedParams& packed, u32 address, u32 half_bytes, u32) {
        if (packed.zeros != Zeros::kInteger) return 8 * kEachByte;
        return group_of_zero(packed, load_staged(address + 2 * half_bytes));
    }

    static EW_DEVICE void decode_word(u32 (&codes)[2], u32 word, u32 zeros, u32) {
#pragma unroll
        for (u32 i = 0; i < 2; ++i) {
            const u32 nibbles = word >> 4 * i & 15 * kEachByte;
            codes[i] = mask_and_set(zeros + 0x7f * kEachByte - nibbles, kSigns, __vabsdiffu4(nibbles, zeros));
        }
    }
};
