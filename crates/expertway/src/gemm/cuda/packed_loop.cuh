// The Hopper kernel's main loop for low-bit weights. While WGMMA reads some from registers, the next are decoded.
#pragma once
#include "gemm/cuda/codes.cuh"
#include "gemm/cuda/pipeline.cuh"
#include "ptx/wgmma.cuh"

template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_packed(const GemmParams& p, Accumulators<Cfg>& acc, Smem<Cfg> smem, Cursor<Cfg>& cursor,
                               u32 steps, u32 warpgroup) {
    // How many times sixteen inputs are decoded at once, which takes sixteen registers each.
    constexpr u32 kSlices = (Cfg::kTune & 128) && kWidth <= 128 ? 4 : (Cfg::kTune & 1) ? 2 : 1;
#pragma unroll
    for (u32 i = 0; i < kWidth; ++i) acc[i % 2][i / 2] = 0.0f;
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
    __builtin_assume(steps > 0);
    CodeReader<Cfg> reader(p, warpgroup);
    u32 in_use = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        const u64 rows = swizzled_operand(smem.stage(cursor.stage) + kRowsOffset<Cfg>);
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        reader.fetch(smem.stage(cursor.stage));
        if constexpr (kThreadsCopyRows<Cfg> && !(Cfg::kTune & 2)) fence_shared_for_async_reads();
#pragma unroll
        for (u32 first = 0; first < 4; first += kSlices) {
            u32 weights[kSlices][2][4];
#pragma unroll
            for (u32 k = 0; k < kSlices; ++k) reader.decode(weights[k], first + k);
            pin_words<8 * kSlices>(weights[0][0]);
            wgmma_begin();
#pragma unroll
            for (u32 i = 0; i < 2 * kSlices; ++i) {
                wgmma<typename Cfg::Element, kWidth>(acc[i % 2], weights[i / 2][i % 2], rows + (first + i / 2) * 2);
            }
            wgmma_close_group();
            wgmma_wait<((Cfg::kTune & 32) || kWidth > 128 ? 0 : 1)>();
            if (first == 0 && step > 0) release<Cfg>(in_use);
        }
        in_use = smem.drained(cursor.stage);
    }
    wgmma_wait<0>();
    release<Cfg>(in_use);
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
}
