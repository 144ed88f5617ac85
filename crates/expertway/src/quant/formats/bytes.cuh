// The decoders of 8-bit codes. Their arithmetic is FP32, whose result is rounded once to the activations' type `T`.
#pragma once
#include "numeric/scale.cuh"
#include "ptx/e4m3.cuh"
#include "quant/packed/decoder.cuh"

// `Own` gives `group`, and `decode_pair`.
template <class Own, Scaling kOwnScaling>
struct ByteDecoder : DecoderBase {
    static constexpr u32 kBits = 8, kStagedScaleBytes = kOwnScaling == Scaling::kMx ? 8 : 16, kGroupWords = 1;
    static constexpr Scaling kScaling = kOwnScaling;

    Group groups[4];  // by block and strip. E8M0 scales stay as the bytes of both halves.

    static EW_DEVICE u32 lane_offset(const PackedParams& packed, u32 lane, u32) {
        return lane / 4 * (kScaling == Scaling::kMx ? 2 : packed.scale_bytes());
    }

    EW_DEVICE void load_scales(const PackedParams& packed, u32 address, u32 zero_offset) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u32 strip = i / 2 * 8 + i % 2;
            if constexpr (kScaling == Scaling::kMx) {
                groups[i].scale = load_shared_half(address + strip * 16);
            } else {
                const u32 scale = load_staged(address + strip * 32);
                const u32 zero = Own::kGroupWords > 1 ? load_staged(address + strip * 32 + zero_offset) : 0;
                groups[i] = Own::group(packed, &scale, &zero, 0);
            }
        }
    }

    EW_DEVICE void decode_slice(u32 (&pairs)[2], const PackedParams& packed, const u32 (&words)[4], u32 block,
                                u32 strip, u32 k, u32, u32) const {
        const Group& held = groups[2 * block + strip];
        const Group group = kScaling == Scaling::kMx ? Own::group(packed, &held.scale, &held.scale, k / 2) : held;
#pragma unroll
        for (u32 i = 0; i < 2; ++i) pairs[i] = Own::decode_pair(packed, words, 2 * k + i, group);
    }
};

template <class T>
EW_DEVICE u32 scaled_e4m3(const u32* words, u32 eighth, u32 scale_bits) {
    const u32 pair = widen_e4m3<F16>(words[eighth / 2] >> eighth % 2 * 16);
    return T::pack(F16::low(pair) * __uint_as_float(scale_bits), F16::high(pair) * __uint_as_float(scale_bits));
}

template <class T>
struct Mxfp8Decoder : ByteDecoder<Mxfp8Decoder<T>, Scaling::kMx> {
    using Group = DecoderBase::Group;

    static EW_DEVICE Group group(const PackedParams&, const u32* scales, const u32*, u32 index) {
        return {__float_as_uint(mx_value(scales[index / 2] >> index % 2 * 8 & 0xff))};
    }

    static EW_DEVICE u32 decode_pair(const PackedParams&, const u32* words, u32 eighth, const Group& group) {
        return scaled_e4m3<T>(words, eighth, group.scale);
    }
};

template <class T>
struct Fp8GroupsDecoder : ByteDecoder<Fp8GroupsDecoder<T>, Scaling::kPerGroup> {
    using Group = DecoderBase::Group;

    static EW_DEVICE Group group(const PackedParams& packed, const u32* scales, const u32*, u32 index) {
        return {__float_as_uint(packed.widen(scales[index]))};
    }

    static EW_DEVICE u32 decode_pair(const PackedParams&, const u32* words, u32 eighth, const Group& group) {
        return scaled_e4m3<T>(words, eighth, group.scale);
    }
};

// A code is put in the low bits of 2^23, whose last place is worth 1.
template <class T>
struct Int8Decoder : ByteDecoder<Int8Decoder<T>, Scaling::kPerGroup> {
    using Group = DecoderBase::Group;
    static constexpr u32 kGroupWords = 2;
    static constexpr float kCarrier = 0x1p23f;

    static EW_DEVICE Group group(const PackedParams& packed, const u32* scales, const u32* zeros, u32 index) {
        // Absent zeros read as 0.
        const float zero =
            packed.widen(zeros[index]) + (packed.zeros == Zeros::kInteger ? kCarrier : kCarrier + 128.0f);
        return {__float_as_uint(packed.widen(scales[index])), __float_as_uint(zero)};
    }

    static EW_DEVICE u32 decode_pair(const PackedParams&, const u32* words, u32 eighth, const Group& group) {
        const auto value = [&](u32 odd) {
            const u32 carried =
                permute_bytes(words[eighth / 2], __float_as_uint(kCarrier), 0x7650 + eighth % 2 * 2 + odd);
            return (__uint_as_float(carried) - __uint_as_float(group.zero)) * __uint_as_float(group.scale);
        };
        return T::pack(value(0), value(1));
    }
};
