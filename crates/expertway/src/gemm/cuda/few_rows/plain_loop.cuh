// The main loop for 16-bit weights, and what the other loops share with it.
//
// In every loop the weights are the MMA's A operand, in registers, and `kWidth` rows are its B operand. Each adds as
// the kernel for many rows does, and so gives its bits. Four math warps share a scheduler, so each can wait for its
// MMAs.
#pragma once
#include "gemm/cuda/few_rows/pipeline.cuh"
#include "ptx/wgmma.cuh"

// The A operands of the four MMAs that take a line of each row.
using LineWeights = u32[4][4];

// Calls `multiply(stage)` for each k-block of a tile. That must have finished with the stage when it returns.
template <class Cfg, bool kUsesWgmma = true, class Multiply>
EW_DEVICE void for_each_stage(const GemmParams& p, Stages& stages, const Multiply& multiply) {
    u32 k_blocks = divide_up(p.k, kStageK<Cfg>);
#pragma unroll 1
    do {
        stages.await_full();
        if (kUsesWgmma) fence_shared_for_async_reads();
        multiply(stages.data);
        arrive_as_warp(stages.empty());
        stages.next();
    } while (--k_blocks);
}

// Starts the MMAs of one `line` of 16-bit rows.
template <class Cfg, u32 kWidth>
EW_DEVICE void start_line(const GemmParams& p, float* acc, LineWeights& weights, u32 stage, u32 line) {
    const u64 rows = swizzled_operand(stage + p.few_rows.rows_offset, 16, kEightRows<Cfg>) + line * kEightLines / 16;
    pin_words<16>(weights[0]);
    wgmma_begin();
#pragma unroll
    for (u32 k = 0; k < 4; ++k) wgmma<typename Cfg::Element, kWidth>(acc, weights[k], rows + 2 * k);
    wgmma_close_group();
}

// Reads 16-bit or FP8 weights.
template <class Cfg>
struct LineLoader {
    u32 offset;

    EW_DEVICE LineLoader(u32 warp) {
        const u32 lane = lane_index(), block = warp / kBlockStrips * 2 + lane / 8 % 2, strip = warp % kBlockStrips;
        offset = kept(block * kSliceBytes + (Cfg::kTransposed ? swizzled(lane / 16 * 8 + lane % 8, strip)
                                                              : swizzled(strip * kStripOutputs + lane % 8, lane / 16)));
    }

    EW_DEVICE void load(LineWeights& weights, u32 stage) const {
#pragma unroll
        for (u32 k = 0; k < 4; ++k) {
            load_matrices<Cfg::kTransposed>(
                weights[k], stage + (Cfg::kTransposed ? offset + k * 16 * kLineBytes : offset ^ k * 32));
        }
    }
};

template <class Cfg>
struct PlainLoop : LineLoader<Cfg> {
    EW_DEVICE PlainLoop(const GemmParams&, u32 warp) : LineLoader<Cfg>(warp) {}

    template <u32 kWidth>
    EW_DEVICE void run(const GemmParams& p, float* acc, Stages& stages, u32) const {
        for_each_stage<Cfg>(p, stages, [&](u32 stage) {
            LineWeights weights;
            this->load(weights, stage);
            start_line<Cfg, kWidth>(p, acc, weights, stage, 0);
            wgmma_wait<0>();
        });
    }
};
