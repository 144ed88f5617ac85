// The small-M kernel's readers of 16-bit and FP8 weights.
//
// A lane loads whole pieces of 16 bytes, and gives a matrix instruction whichever inputs those hold. That order is not
// the instruction's own, but it is the same for both operands.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"

// 128 bytes of each output's weights. A lane has the piece `lane % 4` of each half.
template <u32 kBytes>
struct LineReader {
    static constexpr u32 kInputs = kLineBytes / kBytes;
    // Those of a row that go with one piece of weights.
    static constexpr u32 kRowPieces = 2 / kBytes;
    using Words = u32[kSmallStrips][8];
    using Rows = uint4[2 * kRowPieces];
    const GemmParams& p;
    const u8* lines[kSmallStrips];
    u64 policy;

    EW_DEVICE LineReader(const GemmParams& params, const SmallTile& tile)
        : p(params), policy(weight_policy(p, tile.sole_reader, false)) {
#pragma unroll
        for (u32 i = 0; i < kSmallStrips; ++i) lines[i] = tile.weights(p) + tile.output(p, i) * p.weights.stride;
    }

    EW_DEVICE u32 first_input(u32 chunk, u32 half) const {
        return chunk * kInputs + (half * 4 + lane_index() % 4) * (16 / kBytes);
    }

    EW_DEVICE void load_lines(Words& words, u32 chunk) const {
#pragma unroll
        for (u32 i = 0; i < 2 * kSmallStrips; ++i) {
            u32* piece = &words[i / 2][i % 2 * 4];
            const u32 input = first_input(chunk, i % 2);
            piece[0] = piece[1] = piece[2] = piece[3] = 0;
            if (input < p.k) load_once<4>(piece, lines[i / 2] + input * kBytes, policy);
        }
    }

    EW_DEVICE void load_rows(Rows& pieces, const u8* row, u32 chunk) const {
#pragma unroll
        for (u32 i = 0; i < 2 * kRowPieces; ++i) {
            const u32 input = first_input(chunk, i / kRowPieces);
            pieces[i] = input < p.k ? reinterpret_cast<const uint4*>(row + input * 2)[i % kRowPieces] : uint4{};
        }
    }
};

template <class Cfg>
struct HalfReader : LineReader<2> {
    using LineReader::LineReader;
    using Weights = Words;

    EW_DEVICE void load_weights(Weights& weights, u32 chunk) const { load_lines(weights, chunk); }

    template <class Arrived>
    EW_DEVICE void multiply(SmallSums& sums, const Weights& weights, const Rows& rows, const Arrived& arrived) const {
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

// Where the other kernels multiply FP8 rows (`kCastsRows`), this one casts its rows by the same rule. A chunk is one
// block of scales. FP16 holds every code exactly.
template <class Cfg>
struct Fp8Reader : LineReader<1> {
    using T = typename Cfg::Element;
    struct Weights {
        Words words;
        float scale;  // of its output in strip `lane % 4`
    };
    const float* weight_scales;

    EW_DEVICE Fp8Reader(const GemmParams& params, const SmallTile& tile) : LineReader(params, tile) {
        weight_scales = p.weights.scales.of_output(tile.group, tile.output(p, lane_index() % 4));
    }

    EW_DEVICE void load_weights(Weights& weights, u32 chunk) const {
        load_lines(weights.words, chunk);
        weights.scale = __ldcg(weight_scales + chunk * p.weights.scales.k_block_stride);
    }

    // Replaces this lane's inputs by their codes, as FP16, and returns their scale.
    static EW_DEVICE float cast(u32 (&pairs)[16]) {
        float scale;
        const float multiplier = scaling(deep_ep_rule(false), greatest_in_quad<T, 16>(pairs), scale);
#pragma unroll
        for (u32& pair : pairs)
            pair = widen_e4m3<F16>(pack_e4m3(T::low(pair) * multiplier, T::high(pair) * multiplier));
        return scale;
    }

    template <class U>
    static EW_DEVICE void multiply_codes(SmallSums& sums, const Words& words, const u32 (&pairs)[16]) {
#pragma unroll
        for (u32 i = 0; i < 16; ++i) {
            const u32 block = i % 2, k = i / 2, top = words[2 * block][k], bottom = words[2 * block + 1][k];
            mma<U>(sums[block],
                   {widen_e4m3<U>(top), widen_e4m3<U>(bottom), widen_e4m3<U>(top >> 16), widen_e4m3<U>(bottom >> 16)},
                   pairs[2 * k], pairs[2 * k + 1]);
        }
    }

    template <class Arrived>
    EW_DEVICE void multiply(SmallSums& sums, const Weights& weights, const Rows& rows, const Arrived& arrived) const {
        const float first_scale = __shfl_sync(kAllLanes, weights.scale, 0, 4);
        arrived();
        SmallSums own = {};
        u32 pairs[16];
#pragma unroll
        for (u32 i = 0; i < 16; ++i) pairs[i] = word_of(rows, i);
        float factors[2] = {1.0f, 1.0f};
        if constexpr (Cfg::kCastsRows) {
            const float scale = cast(pairs);
            multiply_codes<F16>(own, weights.words, pairs);
#pragma unroll
            for (u32 i = 0; i < 2; ++i) factors[i] = __shfl_sync(kAllLanes, scale, (lane_index() % 4 * 2 + i) * 4);
        } else {
            multiply_codes<T>(own, weights.words, pairs);
        }
#pragma unroll
        for (u32 strip = 0; strip < kSmallStrips; ++strip) {
            const float scale = strip ? __shfl_sync(kAllLanes, weights.scale, strip, 4) : first_scale;
#pragma unroll
            for (u32 i = 0; i < 2; ++i) {
                float& sum = sums[strip / 2][strip % 2 * 2 + i];
                sum = fmaf(factors[i] * scale, own[strip / 2][strip % 2 * 2 + i], sum);
            }
        }
    }
};
