// How the scales of a k-block's weights get into its stage. Each of the copying threads serves one strip of the tile,
// in one half of the k-block.
#pragma once
#include "gemm/cuda/common/codes.cuh"
#include "gemm/cuda/few_rows/pipeline.cuh"
#include "ptx/copy_once.cuh"

// The shared memory of one part of the scales, as `codes.cuh` has them. With 16-bit rows a decoder's two blocks are the
// halves of the k-block, so a warpgroup has sixteen strips.
template <class Cfg>
constexpr u32 kPartBytes = kRowLines<Cfg> * kHalfScaleBytes<Cfg>;

// Whether the halves of a packed k-block may lie in different groups.
template <class Cfg>
constexpr bool kSplitsKBlocks = Cfg::Decoder::kScaling == Scaling::kPerGroup && !kIsFp8<Cfg> && !Cfg::kLongGroups;

// Where the scales of a warp's strip lie in a part. They come in the order of the weights if the rows are FP8.
template <class Cfg>
EW_DEVICE u32 staged_strip(u32 warp, u32 strip) {
    if (kIsFp8<Cfg>) return (warp / kBlockStrips * 2 + strip) * kBlockStrips + warp % kBlockStrips;
    return warp / 4 * 16 + warp % 4 * 2 + strip;
}

template <class Cfg>
struct WeightScaleCopier {
    static constexpr u32 kBytes = kByteScales<typename Cfg::Decoder>;
    const GemmParams& p;
    const u32 half;
    const u8* source;
    u32 offset;

    EW_DEVICE WeightScaleCopier(const GemmParams& params, const FewRowsTask& task, u32 thread)
        : p(params), half(thread / kWarpLanes) {
        const u32 warp = thread % kWarpLanes / 2, strip = thread % 2, place = staged_strip<Cfg>(warp, strip);
        const u32 output = strip_output(p, task.n_tile(), warp, strip);
        if constexpr (kIsPacked<Cfg>) {
            source = p.packed.scales_of(task.group()) +
                     min(output, p.packed.padded_outputs - kStripOutputs) * (kBytes ? kBytes : p.packed.scale_bytes());
            offset = place * kStripScaleBytes<Cfg> + half * (kIsFp8<Cfg> ? kPartBytes<Cfg> : 8 * kStripScaleBytes<Cfg>);
        } else if constexpr (kIsFp8<Cfg>) {
            source = reinterpret_cast<const u8*>(p.weights.scales.of_output(task.group(), min(output, p.n - 1)));
            offset = (2 * warp + strip) * 4;
        }
    }

    // The float scales and zeros of the 32 inputs from `32 * quarter` on. Past the inputs they are 0, as absent zeros
    // are.
    EW_DEVICE void copy_group(u32 target, u32 quarter) const {
        const bool exists = quarter * kMinGroupSize < p.k;
        const u8* scales =
            source + u64{__umulhi(2 * quarter, p.few_rows.inverse_group_halves)} * p.packed.scale_row_bytes;
#pragma unroll
        for (u32 i = 0; i < 2 - Cfg::kSymmetric; ++i) {
            const bool is_stored = exists && (i == 0 || p.packed.zeros != Zeros::kSymmetric);
            const u8* from = scales + i * p.packed.zeros_offset;
            copy_once(target + 2 * i * kPartBytes<Cfg>, from, is_stored);
            if (kGroupBytes<Cfg> == 16 && p.packed.scales.dtype == DType::kF32)
                copy_once(target + 2 * i * kPartBytes<Cfg> + 16, from + 16, is_stored);
        }
    }

    EW_DEVICE void copy(u32 scales, u32 k_block) const {
        const u32 target = scales + offset;
        if constexpr (kBytes > 0) {
            // A packed k-block past the last repeats its scales.
            const u8* from = source + u64{min(2 * k_block + half, p.packed.k_blocks - 1)} * p.packed.scale_row_bytes;
#pragma unroll
            for (u32 i = 0; i < kStripOutputs * kBytes; i += 16) copy_once(target + i, from + i, true);
        } else if constexpr (Cfg::Decoder::kScaling == Scaling::kPerGroup) {
            if (kIsFp8<Cfg> && half) return;
            copy_group(target, 4 * k_block + 2 * half);
            if (kSplitsKBlocks<Cfg>) copy_group(target + kPartBytes<Cfg>, 4 * k_block + 2 * half + 1);
        } else if constexpr (kIsFp8<Cfg>) {
            if (!half && !p.channel_scales)
                copy_word_async(target, source + k_block * p.weights.scales.k_block_stride * 4, true);
        }
    }
};
