// The sm90 kernel's main loop for FP8 operands.
//
// A warpgroup makes two MMAs of 64 by 128 in each k-block. Each starts from zero and is then promoted, as in DeepGEMM:
// scaled, and added to FP32 accumulators on the CUDA cores. While one warpgroup does that, the other has the tensor
// cores. Where an unswapped tile has rows for only one warpgroup, it is split: each makes one of the MMAs.
#pragma once
#include "gemm/cuda/sm90/pipeline.cuh"
#include "gemm/cuda/sm90/order.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 kFp8Sums = 64;

EW_DEVICE float load_scale(u32 scales, u32 index) { return __uint_as_float(load_shared_word(scales + index * 4)); }

// Which of an MMA's 64 lines on the M side this thread holds, with the one eight further on.
EW_DEVICE u32 own_line() { return threadIdx.x / kWarpLanes % kWarpgroupWarps * 16 + lane_index() / 4; }

// Where a warpgroup's part of a stage starts.
struct Share {
    u32 first_row, weight_tile;
};

// The scales of one k-block of an unswapped tile. `kSpan` outputs share one.
template <u32 kSpan>
struct BlockScales {
    float rows[2];
    float weights[2 * kSliceN / kSpan];

    template <class Cfg>
    EW_DEVICE void load(Smem<Cfg> smem, u32 stage, Share share, u32 mma_index) {
#pragma unroll
        for (u32 i = 0; i < 2 && mma_index == 0; ++i) {
            rows[i] = load_scale(smem.row_scales(stage), share.first_row + own_line() + 8 * i);
        }
#pragma unroll
        for (u32 line = 0; line < 2 * kSliceN; line += kSpan) {
            const u32 output = (share.weight_tile + mma_index) * 2 * kSliceN + line;
            weights[line / kSpan] = load_scale(smem.weight_scales(stage), output / kScaleLines<Cfg>);
        }
    }

    EW_DEVICE void add(float* acc, const float* sums) const {
#pragma unroll
        for (u32 i = 0; i < kFp8Sums; ++i) acc[i] = fmaf(rows[i / 2 % 2] * weights[2 * i / kSpan], sums[i], acc[i]);
    }
};

// The same where each output has one scale for all of K.
struct ChannelScales {
    float rows[2];

    template <class Cfg>
    EW_DEVICE void load(Smem<Cfg> smem, u32 stage, Share share, u32 mma_index) {
#pragma unroll
        for (u32 i = 0; i < 2 && mma_index == 0; ++i) {
            rows[i] = load_scale(smem.row_scales(stage), share.first_row + own_line() + 8 * i);
        }
    }

    EW_DEVICE void add(float* acc, const float* sums) const {
#pragma unroll
        for (u32 i = 0; i < kFp8Sums; ++i) acc[i] = fmaf(rows[i / 2 % 2], sums[i], acc[i]);
    }

    // `scales` are those of a tile of weights, in the last stage. The product is rounded before any bias is added, as
    // it is in the small-M kernel.
    static EW_DEVICE void finish(float* acc, u32 scales) {
#pragma unroll
        for (u32 i = 0; i < kFp8Sums; i += 4) {
            const uint2 pair = load_shared_pair(scales + (2 * i + lane_index() % 4 * 2) * 4);
#pragma unroll
            for (u32 j = 0; j < 4; ++j) acc[i + j] = __fmul_rn(acc[i + j], __uint_as_float(j % 2 ? pair.y : pair.x));
        }
    }
};

template <class Scales>
constexpr bool kByChannel = false;
template <>
constexpr bool kByChannel<ChannelScales> = true;

// Those of a wgrad, whose rows have a scale each unless it is `kCoarse`. Half of those fit in the registers.
template <bool kCoarse>
struct WgradScales {
    static constexpr u32 kSteps = kFp8Sums / 8, kHeld = kCoarse ? 1 : kSteps / 2;
    uint4 held[kHeld];
    float weights[2];
    u32 rows_address;

    template <class Cfg>
    EW_DEVICE void load(Smem<Cfg> smem, u32 stage, Share share, u32 mma_index) {
        const u32 line = (2 * share.weight_tile + mma_index) * kSliceN + own_line();
        weights[0] = load_scale(smem.weight_scales(stage), line);
        weights[1] = load_scale(smem.weight_scales(stage), line + 8);
        rows_address = smem.row_scales(stage) + lane_index() % 4 * 16;
#pragma unroll
        for (u32 i = 0; i < kHeld && mma_index == 0; ++i) held[i] = load_shared(rows_address + i * kRowStep * 4);
    }

    EW_DEVICE void add(float* acc, const float* sums) const {
#pragma unroll
        for (u32 step = 0; step < kSteps; ++step) {
            const uint4 four =
                kCoarse || step < kHeld ? held[step % kHeld] : load_shared(rows_address + step * kRowStep * 4);
            const u32 rows[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                const float scale = weights[i / 2 % 2] * __uint_as_float(rows[kCoarse ? 0 : i / 4 * 2 + i % 2]);
                acc[8 * step + i] = fmaf(scale, sums[8 * step + i], acc[8 * step + i]);
            }
        }
    }
};

template <class Cfg, bool kAdds>
EW_DEVICE void multiply_slice(float* sums, u64 weights, u64 rows) {
    if constexpr (!kSwapAB<Cfg>) {
        wgmma_fp8<typename Cfg::Element, E4M3, kAdds>(sums, rows, weights);
    } else {
        wgmma_fp8<E4M3, typename Cfg::Element, kAdds>(sums, weights, rows);
    }
}

template <class Cfg, class Scales, u32 kMmas = 2>
EW_DEVICE void multiply_scaled(Accumulators<Cfg>& acc, Smem<Cfg> smem, PipelineState<Cfg>& state, u32 k_blocks,
                               u32 warpgroup) {
    static_assert(Cfg::kTileM == 2 * kFp8Sums, "FP8 has one size of tile");
    constexpr u32 kMmaBytes = !kSwapAB<Cfg> ? kWeightTileBytes : kSliceBytes;
    const Share share = !kSwapAB<Cfg> && kMmas == 2 ? Share{warpgroup * kWarpgroupRows, 0} : Share{0, warpgroup};
    const u32 own_rows = kRowsOffset<Cfg> + share.first_row * kLineBytes,
              own_weights = share.weight_tile * kWeightTileBytes;
    float sums[kFp8Sums];
#pragma unroll
    for (u32 i = 0; i < kFp8Sums; ++i) acc[0][i] = acc[1][i] = sums[i] = 0.0f;
    __builtin_assume(k_blocks > 0);
    // Copied rows are admitted while the k-block before them is multiplied.
    constexpr bool kWaitsAhead = kThreadsCopyRows<Cfg>;
    const auto await = [&](const PipelineState<Cfg>& at) {
        barrier_wait(smem.full(at.stage), at.phase);
        fence_rows_for_wgmma<Cfg>();
    };
    if constexpr (kWaitsAhead) await(state);
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; ++k_block, state.next()) {
        const u64 rows = swizzled_operand(smem.stage(state.stage) + own_rows);
        const u64 weights = swizzled_operand(smem.stage(state.stage) + own_weights);
        if constexpr (!kWaitsAhead) await(state);
        Scales scales;
#pragma unroll
        for (u32 mma_index = 0; mma_index < kMmas; ++mma_index) {
            const u64 own = weights + mma_index * kMmaBytes / 16;
            pin_accumulators<kFp8Sums>(sums);
            Alternation::take(warpgroup);
            wgmma_begin();
            multiply_slice<Cfg, false>(sums, own, rows);
#pragma unroll
            for (u32 k = 32; k < kLineBytes; k += 32) multiply_slice<Cfg, true>(sums, own + k / 16, rows + k / 16);
            wgmma_close_group();
            Alternation::pass(warpgroup);
            scales.load(smem, state.stage, share, mma_index);
            if (kWaitsAhead && mma_index + 1 == kMmas && k_block + 1 < k_blocks) {
                PipelineState<Cfg> next = state;
                next.next();
                await(next);
            }
            wgmma_wait<0>();
            pin_accumulators<kFp8Sums>(sums);
            // Without `swap_ab` the scales are all in registers by now, so the stage can go before the last additions.
            const bool is_done = !kSwapAB<Cfg> && (!kByChannel<Scales> || k_block + 1 < k_blocks);
            if (mma_index + 1 == kMmas && is_done) __syncwarp(), release<Cfg>(smem.empty(state.stage));
            scales.add(acc[mma_index], sums);
        }
        if constexpr (kSwapAB<Cfg>) __syncwarp(), release<Cfg>(smem.empty(state.stage));
    }
    if constexpr (kByChannel<Scales>) {
        const u32 last = (state.stage ? state.stage : Cfg::kStages) - 1;
#pragma unroll
        for (u32 i = 0; i < kMmas; ++i)
            Scales::finish(acc[i], smem.weight_scales(last) + (share.weight_tile + i) * 2 * kSliceN * 4);
        __syncwarp(), release<Cfg>(smem.empty(last));
    }
}

template <class Cfg, u32 kMmas = 2>
EW_DEVICE void multiply_fp8(const GemmParams& p, Accumulators<Cfg>& acc, Smem<Cfg> smem, PipelineState<Cfg>& state,
                            u32 k_blocks, u32 warpgroup) {
    if constexpr (!kSwapAB<Cfg>) {
        if (p.channel_scales) return multiply_scaled<Cfg, ChannelScales, kMmas>(acc, smem, state, k_blocks, warpgroup);
        if (p.coarse_scales)
            return multiply_scaled<Cfg, BlockScales<kSliceN>, kMmas>(acc, smem, state, k_blocks, warpgroup);
        multiply_scaled<Cfg, BlockScales<kScaleLines<Cfg>>, kMmas>(acc, smem, state, k_blocks, warpgroup);
    } else {
        if (p.coarse_scales) return multiply_scaled<Cfg, WgradScales<true>>(acc, smem, state, k_blocks, warpgroup);
        multiply_scaled<Cfg, WgradScales<false>>(acc, smem, state, k_blocks, warpgroup);
    }
}
