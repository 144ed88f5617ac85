// The decoder of both FP6 formats. The epilogue applies each output's scale to its sums.
#pragma once
#include "quant/packed/decoder.cuh"

template <class T>
struct Fp6Decoder : DecoderBase {
    static constexpr u32 kBits = 6;
    static constexpr Scaling kScaling = Scaling::kPerRow;

    EW_DEVICE void decode_slice(u32 (&pairs)[2], const PackedParams& packed, const u32 (&words)[4], u32, u32, u32 k,
                                u32, u32) const {
        const Minifloat<T> small(6, packed.exponent_bits);
        pairs[0] = small.pair(words[k], false), pairs[1] = small.pair(words[k], true);
    }

    static EW_DEVICE u32 decode_pair(const PackedParams& packed, const u32* words, u32 eighth, const Group&) {
        const u32 word = eighth < 6 ? words[eighth / 2 % 3] : fourth_word(words[0], words[1], words[2]);
        return Minifloat<T>(6, packed.exponent_bits).pair(word, eighth % 2);
    }
};
