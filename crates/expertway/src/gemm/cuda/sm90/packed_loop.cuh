// The sm90 kernel's main loop for low-bit weights, which WGMMA reads from registers.
//
// A tile of few rows decodes a whole k-block while the other warpgroup has the tensor cores. That takes longer than the
// other's MMAs, so a tile of many also decodes each half of a k-block while its own other half is multiplied.
#pragma once
#include "gemm/cuda/common/codes.cuh"
#include "gemm/cuda/sm90/pipeline.cuh"
#include "gemm/cuda/sm90/order.cuh"
#include "ptx/wgmma.cuh"

// Multiplies the slices of sixteen inputs from `first` on.
template <class Cfg, u32 kWidth, u32 kSlices>
EW_DEVICE void multiply_slices(Accumulators<Cfg>& acc, u32 (&weights)[kSlices][2][4], u64 rows, u32 first) {
    pin_words<8 * kSlices>(weights[0][0]);
    wgmma_begin();
#pragma unroll
    for (u32 i = 0; i < 2 * kSlices; ++i) {
        wgmma<typename Cfg::Element, kWidth>(acc[i % 2], weights[i / 2][i % 2], rows + (first + i / 2) * 2);
    }
    wgmma_close_group();
}

// An MMA's weights are written again only once it has been waited for. The compiler serialises all MMAs if one
// still reads registers at the end of the loop.
template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_packed(const GemmParams& p, Accumulators<Cfg>& acc, Smem<Cfg> smem, PipelineState<Cfg>& state,
                               u32 k_blocks, u32 warpgroup) {
    constexpr bool kInHalves = kWidth > 80;
#pragma unroll
    for (u32 i = 0; i < kWidth; ++i) acc[i % 2][i / 2] = 0.0f;
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
    __builtin_assume(k_blocks > 0);
    CodeReader<Cfg> reader(p, warpgroup);
    const auto fetch = [&] {
        barrier_wait(smem.full(state.stage), state.phase);
        reader.fetch(smem.stage(state.stage));
    };
    const Stagger<Cfg> stagger(kInHalves ? k_blocks : 0, warpgroup);
    u32 early[kInHalves ? 2 : 4][2][4], late[2][2][4];
    fetch();
    if constexpr (kInHalves) reader.decode(early, 0);
    fence_rows_for_wgmma<Cfg>();
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; ++k_block) {
        const u64 rows = swizzled_operand(smem.stage(state.stage) + kRowsOffset<Cfg>);
        const u32 empty = smem.empty(state.stage);
        if constexpr (!kInHalves) reader.decode(early, 0);
        if (stagger.pauses_before(k_block)) stagger.pause();
        multiply_slices<Cfg, kWidth>(acc, early, rows, 0);
        if constexpr (kInHalves) {
            reader.decode(late, 2);
            multiply_slices<Cfg, kWidth>(acc, late, rows, 2);
        }
        stagger.has_issued(k_block);
        state.next();
        if (k_block + 1 < k_blocks) {
            fetch();
            if constexpr (kInHalves) wgmma_wait<1>(), reader.decode(early, 0);
        }
        fence_rows_for_wgmma<Cfg>();
        wgmma_wait<0>();
        release<Cfg>(empty);
    }
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
}
