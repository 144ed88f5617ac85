// The thin kernel's readers of 16-bit and FP8 weights.
//
// A lane loads whole pieces of 16 bytes, and gives a matrix instruction whichever inputs those hold. That order is not
// the instruction's own, but it is the same for both operands.
#pragma once
#include "gemm/cuda/thin_tile.cuh"

// 128 bytes of each output's weights. A lane has the piece `lane % 4` of each half.
template <u32 kBytes>
struct ThinLines {
    static constexpr u32 kInputs = kLineBytes / kBytes;
    using Words = u32[kThinStrips][8];
    const GemmParams& p;
    const u8* lines[kThinStrips];
    u64 policy;

    EW_DEVICE ThinLines(const GemmParams& params, const ThinTile& tile) : p(params), policy(tile.policy()) {
#pragma unroll
        for (u32 i = 0; i < kThinStrips; ++i) lines[i] = tile.weights(p) + tile.output(p, i) * p.weight_stride;
    }

    EW_DEVICE u32 first_input(u32 chunk, u32 half) const {
        return chunk * kInputs + (half * 4 + lane_index() % 4) * (16 / kBytes);
    }

    EW_DEVICE void load_lines(Words& words, u32 chunk) const {
#pragma unroll
        for (u32 i = 0; i < 2 * kThinStrips; ++i) {
            u32* piece = &words[i / 2][i % 2 * 4];
            const u32 input = first_input(chunk, i % 2);
            piece[0] = piece[1] = piece[2] = piece[3] = 0;
            if (input < p.inputs) load_once<4>(piece, lines[i / 2] + input * kBytes, policy);
        }
    }

    // The same inputs of a row whose values have `kRowBytes`.
    template <u32 kRowBytes>
    EW_DEVICE void load_row(uint4* pieces, const u8* row, u32 chunk) const {
        constexpr u32 kPieces = kRowBytes / kBytes;
#pragma unroll
        for (u32 i = 0; i < 2 * kPieces; ++i) {
            const u32 input = first_input(chunk, i / kPieces);
            pieces[i] =
                input < p.inputs ? reinterpret_cast<const uint4*>(row + input * kRowBytes)[i % kPieces] : uint4{};
        }
    }
};

EW_DEVICE u32 word_of(const uint4* pieces, u32 index) {
    const uint4& piece = pieces[index / 4];
    return index % 4 == 0 ? piece.x : index % 4 == 1 ? piece.y : index % 4 == 2 ? piece.z : piece.w;
}

template <class Cfg>
struct ThinHalves : ThinLines<2> {
    using ThinLines::ThinLines;
    using Weights = Words;
    using Rows = uint4[2];

    EW_DEVICE void load(Weights& weights, u32 chunk) const { load_lines(weights, chunk); }
    EW_DEVICE void load(Rows& rows, const u8* row, u32 chunk) const { load_row<2>(rows, row, chunk); }

    template <class Arrived>
    EW_DEVICE void multiply(ThinSums& sums, const Weights& weights, const Rows& rows, const Arrived& arrived) const {
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u32 block = i % 2, k = i / 2 * 2;
            const u32(*strips)[8] = weights + 2 * block;
            mma<typename Cfg::Element>(sums[block], {strips[0][k], strips[1][k], strips[0][k + 1], strips[1][k + 1]},
                                       word_of(rows, k), word_of(rows, k + 1));
            if (i == 0) arrived();
        }
    }
};

// Where the other kernels multiply FP8 rows (`kCastsRows`), this one casts its rows by the same rule, unless a dispatch
// has done that (`kIsCast`). A chunk is one block of scales. FP16 holds every code exactly.
template <class Cfg, bool kIsCast>
struct ThinFp8 : ThinLines<1> {
    using T = typename Cfg::Element;
    struct Weights {
        Words words;
        float scale;  // of the block `lane % 2`
    };
    struct Rows {
        uint4 pieces[4];
        float scale;
    };
    const float* weight_scales;
    const float* row_scales;

    EW_DEVICE ThinFp8(const GemmParams& params, const ThinTile& tile) : ThinLines(params, tile) {
        weight_scales = p.weight_scales.of_output(tile.group, tile.output(p, lane_index() % 2 * 2));
        if constexpr (kIsCast) row_scales = p.row_scales.of_row(tile.source_row(p));
    }

    EW_DEVICE void load(Weights& weights, u32 chunk) const {
        load_lines(weights.words, chunk);
        weights.scale = weight_scales[chunk * p.weight_scales.step_stride];
    }

    EW_DEVICE void load(Rows& rows, const u8* row, u32 chunk) const {
        load_row<kIsCast ? 1 : 2>(rows.pieces, row, chunk);
        if constexpr (kIsCast) rows.scale = row_scales[chunk * p.row_scales.step_stride];
    }

    // Gives the codes of this lane's inputs as FP16, and returns their scale.
    EW_DEVICE float cast(const Rows& rows, u32 (&pairs)[16]) const {
#pragma unroll
        for (u32 i = 0; i < 16; ++i)
            pairs[i] = kIsCast ? word_of(rows.pieces, i / 2) >> i % 2 * 16 : word_of(rows.pieces, i);
        float scale;
        if constexpr (kIsCast) {
            scale = rows.scale;
        } else {
            const float multiplier = scaling(deep_ep_rule(false), greatest_in_quad<T, 16>(pairs), scale);
#pragma unroll
            for (u32& pair : pairs) pair = pack_e4m3(T::low(pair) * multiplier, T::high(pair) * multiplier);
        }
#pragma unroll
        for (u32& pair : pairs) pair = widen_e4m3<F16>(pair);
        return scale;
    }

    template <class U>
    static EW_DEVICE void multiply_codes(ThinSums& sums, const Words& words, const u32 (&pairs)[16]) {
#pragma unroll
        for (u32 i = 0; i < 16; ++i) {
            const u32 block = i % 2, k = i / 2, top = words[2 * block][k], bottom = words[2 * block + 1][k];
            mma<U>(sums[block],
                   {widen_e4m3<U>(top), widen_e4m3<U>(bottom), widen_e4m3<U>(top >> 16), widen_e4m3<U>(bottom >> 16)},
                   pairs[2 * k], pairs[2 * k + 1]);
        }
    }

    template <class Arrived>
    EW_DEVICE void multiply(ThinSums& sums, const Weights& weights, const Rows& rows, const Arrived& arrived) const {
        const float scales[2] = {__shfl_sync(kAllLanes, weights.scale, 0), __shfl_sync(kAllLanes, weights.scale, 1)};
        arrived();
        ThinSums own = {};
        u32 pairs[16];
        float factors[2] = {1.0f, 1.0f};
        if constexpr (Cfg::kCastsRows) {
            const float scale = cast(rows, pairs);
            multiply_codes<F16>(own, weights.words, pairs);
#pragma unroll
            for (u32 i = 0; i < 2; ++i) factors[i] = __shfl_sync(kAllLanes, scale, (lane_index() % 4 * 2 + i) * 4);
        } else {
#pragma unroll
            for (u32 i = 0; i < 16; ++i) pairs[i] = word_of(rows.pieces, i);
            multiply_codes<T>(own, weights.words, pairs);
        }
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            float& sum = sums[i / 4][i % 4];
            sum = fmaf(factors[i % 2] * scales[i / 4], own[i / 4][i % 4], sum);
        }
    }
};
