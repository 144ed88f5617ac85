// The Hopper kernel's main loop for low-bit weights, which WGMMA reads from registers.
//
// While one warpgroup decodes a step, the other has the tensor cores.
#pragma once
#include "gemm/cuda/codes.cuh"
#include "gemm/cuda/pipeline.cuh"
#include "ptx/wgmma.cuh"

template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_packed(const GemmParams& p, Accumulators<Cfg>& acc, Smem<Cfg> smem, Cursor<Cfg>& cursor,
                               u32 steps, u32 warpgroup) {
    // Whether there are registers for the next step's codes while the products run.
    constexpr bool kFetchesAhead = kWidth <= 128;
#pragma unroll
    for (u32 i = 0; i < kWidth; ++i) acc[i % 2][i / 2] = 0.0f;
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
    __builtin_assume(steps > 0);
    CodeReader<Cfg> reader(p, warpgroup);
    const auto fetch = [&] {
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        reader.fetch(smem.stage(cursor.stage));
        if constexpr (kThreadsCopyRows<Cfg>) fence_shared_for_async_reads();
    };
    fetch();
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
        const u64 rows = swizzled_operand(smem.stage(cursor.stage) + kRowsOffset<Cfg>);
        const u32 drained = smem.drained(cursor.stage);
        u32 weights[4][2][4];
        reader.decode(weights);
        pin_words<32>(weights[0][0]);
        wgmma_begin();
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            wgmma<typename Cfg::Element, kWidth>(acc[i % 2], weights[i / 2][i % 2], rows + i / 2 * 2);
        }
        wgmma_close_group();
        cursor.next();
        if (kFetchesAhead && step + 1 < steps) fetch();
        // No product may still be running when `weights` is next written. The compiler would not notice.
        wgmma_wait<0>();
        release<Cfg>(drained);
        if (!kFetchesAhead && step + 1 < steps) fetch();
    }
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
}
