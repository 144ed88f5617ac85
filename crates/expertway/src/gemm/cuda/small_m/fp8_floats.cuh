// The small-M kernel's reader of FP8 weights for Hopper's FP8 tensor cores. Its arithmetic is that of `fp8_loop.cuh`.
#pragma once
#include "gemm/cuda/small_m/floats.cuh"
#include "gemm/cuda/small_m/fp8_rows.cuh"

template <class Cfg>
struct Fp8WgmmaReader : Fp8Reader<Cfg>, Fp8Rows<typename Cfg::Element, false> {
    using Lines = Fp8Reader<Cfg>;
    using Cast = Fp8Rows<typename Cfg::Element, false>;
    using Rows = typename Cast::Rows;
    using Cast::load_rows;

    EW_DEVICE Fp8WgmmaReader(const GemmParams& p, const SmallTile& tile) : Lines(p, tile), Cast(p.k) {}

    template <class Touch>
    EW_DEVICE void prefetch(u32 chunk, const Touch& touch) const {
        touch(of_own_strip(this->lines) + chunk * kLineBytes);
        touch(this->weight_scales + chunk * this->p.weights.scales.k_block_stride);
    }

    template <class Arrived>
    EW_DEVICE void multiply(SmallSums& sums, const typename Lines::Weights& weights, const Rows& next_rows,
                            const Arrived& arrived) {
        // A slice must have the same inputs as in a tile. So lanes two apart swap halves of their pieces, which leaves
        // the lanes of a quad with the inputs from 0, 16, 8 and 24 on.
        const bool is_late = lane_index() % 4 >= 2;
        u32 operands[kChunkSlices][2][4];
#pragma unroll
        for (u32 i = 0; i < 4 * kSmallStrips; ++i) {
            const u32 strip = i / 4, half = i / 2 % 2, word = i % 2, place = strip % 2 + 2 * word;
            const u32 first = weights.words[strip][4 * half + word], last = weights.words[strip][4 * half + 2 + word];
            const u32 other = __shfl_xor_sync(kAllLanes, is_late ? first : last, 2);
            operands[2 * half][strip / 2][place] = is_late ? other : first;
            operands[2 * half + 1][strip / 2][place] = is_late ? last : other;
            if (i == 0) arrived();
        }
        __syncthreads();
        SmallSums own = {};
        this->template start_sums<E4M3>(own, operands);
        float rows[2], outputs[kSmallStrips];
        this->load_scales(rows);
        this->cast_next(next_rows);
        // A scale for a whole output is applied last.
        const float scale = this->p.channel_scales ? 1.0f : weights.scale;
#pragma unroll
        for (u32 strip = 0; strip < kSmallStrips; ++strip) outputs[strip] = __shfl_sync(kAllLanes, scale, strip, 4);
        this->await_sums(own);
#pragma unroll
        for (u32 i = 0; i < 8; ++i)
            sums[i / 4][i % 4] = fmaf(rows[i % 2] * outputs[i / 2], own[i / 4][i % 4], sums[i / 4][i % 4]);
    }
};
