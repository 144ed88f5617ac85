// The small-M kernel's reader of FP8 weights for Hopper's FP8 tensor cores. Its arithmetic is that of `fp8_loop.cuh`.
#pragma once
#include "gemm/cuda/small_m/floats.cuh"
#include "gemm/cuda/small_m/fp8_rows.cuh"

// A slice must have the same inputs as in a tile. So lanes two apart swap halves of their pieces of weights, which
// leaves the lanes of a quad with the eight inputs from 0, 16, 8 and 24 on.
struct SwappedOrder {
    static EW_DEVICE constexpr u32 input(u32 byte) {
        return byte / 4 % 2 * 16 + byte / 8 % 2 * 8 + byte / 16 * 4 + byte % 4;
    }
};

template <class Cfg>
struct Fp8WgmmaReader : Fp8Reader<Cfg>, Fp8Rows<typename Cfg::Element, SwappedOrder> {
    using Lines = Fp8Reader<Cfg>;
    using Cast = Fp8Rows<typename Cfg::Element, SwappedOrder>;
    using Rows = typename Cast::Rows;
    using Cast::load_rows;

    EW_DEVICE Fp8WgmmaReader(const GemmParams& p, const SmallTile& tile) : Lines(p, tile), Cast(p.k) {}

    template <class Arrived, class UsedRows, class InTurn>
    EW_DEVICE void multiply_in_turn(SmallSums& sums, const typename Lines::Weights& weights, const Rows& rows,
                                    const Arrived& arrived, const UsedRows& used_rows, const InTurn& in_turn) {
        // A scale for a whole output is applied last.
        const float scale = this->p.channel_scales ? 1.0f : weights.scale;
        float outputs[kSmallStrips];
#pragma unroll
        for (u32 strip = 0; strip < kSmallStrips; ++strip) outputs[strip] = __shfl_sync(kAllLanes, scale, strip, 4);
        arrived();
        Cast::cast(rows);
        const bool is_late = lane_index() % 4 >= 2;
        SmallSums own;
#pragma unroll
        for (u32 block = 0; block < 2; ++block) {
            Fp8Operands operands;
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                const u32 strip = i / 4, half = i / 2 % 2, word = i % 2, place = strip + 2 * word;
                const u32* piece = &weights.words[2 * block + strip][4 * half];
                const u32 other = __shfl_xor_sync(kAllLanes, is_late ? piece[word] : piece[2 + word], 2);
                operands[2 * half][place] = is_late ? other : piece[word];
                operands[2 * half + 1][place] = is_late ? piece[2 + word] : other;
            }
            this->template multiply_slices<E4M3>(own[block], operands);
            if (block == 0) used_rows();
        }
        in_turn([&] {
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                float& sum = sums[i / 4][i % 4];
                sum = fmaf(this->row_scales[i % 2] * outputs[i / 2], own[i / 4][i % 4], sum);
            }
        });
    }
};
