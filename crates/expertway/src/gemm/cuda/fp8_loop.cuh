// The Hopper kernel's main loop for FP8 operands.
//
// A warpgroup makes two products of 64 by 128 in each step. They start afresh, and are then scaled and added in FP32.
// While one warpgroup does that, the other has the tensor cores.
#pragma once
#include "gemm/cuda/pipeline.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 kFp8Sums = 64;

EW_DEVICE float load_scale(u32 scales, u32 index) { return __uint_as_float(load_shared_word(scales + index * 4)); }

// Which of a product's 64 lines on the M side this thread holds, with the one eight further on.
EW_DEVICE u32 own_line() { return threadIdx.x / kWarpLanes % kWarpgroupWarps * 16 + lane_index() / 4; }

// The scales of one step of an upright tile. `kSpan` outputs share one.
template <u32 kSpan>
struct UprightScales {
    float rows[2];
    float weights[2 * kBlockOutputs / kSpan];

    template <class Cfg>
    EW_DEVICE void load(Smem<Cfg> smem, u32 stage, u32 warpgroup, u32 product) {
#pragma unroll
        for (u32 i = 0; i < 2 && product == 0; ++i) {
            rows[i] = load_scale(smem.row_scales(stage), warpgroup * kWarpgroupRows + own_line() + 8 * i);
        }
#pragma unroll
        for (u32 line = 0; line < 2 * kBlockOutputs; line += kSpan) {
            weights[line / kSpan] = load_scale(smem.weight_scales(stage), (product * 2 * kBlockOutputs + line) / kScaleLines<Cfg>);
        }
    }

    EW_DEVICE void add(float* acc, const float* sums) const {
#pragma unroll
        for (u32 i = 0; i < kFp8Sums; ++i) acc[i] = fmaf(rows[i / 2 % 2] * weights[2 * i / kSpan], sums[i], acc[i]);
    }
};

// Those of a gradient, whose rows have a scale each unless it is `kCoarse`. Half of those fit in the registers.
template <bool kCoarse>
struct GradientScales {
    static constexpr u32 kSteps = kFp8Sums / 8, kHeld = kCoarse ? 1 : kSteps / 2;
    uint4 held[kHeld];
    float weights[2];
    u32 rows_address;

    template <class Cfg>
    EW_DEVICE void load(Smem<Cfg> smem, u32 stage, u32 warpgroup, u32 product) {
        const u32 line = (2 * warpgroup + product) * kBlockOutputs + own_line();
        weights[0] = load_scale(smem.weight_scales(stage), line);
        weights[1] = load_scale(smem.weight_scales(stage), line + 8);
        rows_address = smem.row_scales(stage) + lane_index() % 4 * 16;
#pragma unroll
        for (u32 i = 0; i < kHeld && product == 0; ++i) held[i] = load_shared(rows_address + i * kRowStep * 4);
    }

    EW_DEVICE void add(float* acc, const float* sums) const {
#pragma unroll
        for (u32 step = 0; step < kSteps; ++step) {
            const uint4 four = kCoarse || step < kHeld ? held[step % kHeld] : load_shared(rows_address + step * kRowStep * 4);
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
    if constexpr (kIsUpright<Cfg>) {
        wgmma_fp8<typename Cfg::Element, E4M3, kAdds>(sums, rows, weights);
    } else {
        wgmma_fp8<E4M3, typename Cfg::Element, kAdds>(sums, weights, rows);
    }
}

template <class Cfg, class Scales>
EW_DEVICE void multiply_scaled(Accumulators<Cfg>& acc, Smem<Cfg> smem, Cursor<Cfg>& cursor, u32 steps, u32 warpgroup) {
    static_assert(Cfg::kWide && Cfg::kTileRows == 2 * kFp8Sums, "FP8 has one size of tile");
    constexpr u32 kProductBytes = kIsUpright<Cfg> ? kWeightTileBytes : kBlockBytes;
    const u32 own_rows = kRowsOffset<Cfg> + (kIsUpright<Cfg> ? warpgroup * kWarpgroupRows * kLineBytes : 0);
    const u32 own_weights = kIsUpright<Cfg> ? 0 : warpgroup * kWeightTileBytes;
    float sums[kFp8Sums];
#pragma unroll
    for (u32 i = 0; i < kFp8Sums; ++i) acc[0][i] = acc[1][i] = sums[i] = 0.0f;
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        const u64 rows = swizzled_operand(smem.stage(cursor.stage) + own_rows);
        const u64 weights = swizzled_operand(smem.stage(cursor.stage) + own_weights);
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        if constexpr (kThreadsCopyRows<Cfg> && !(Cfg::kTune & 2)) fence_shared_for_async_reads();
        Scales scales;
#pragma unroll
        for (u32 product = 0; product < 2; ++product) {
            const u64 own = weights + product * kProductBytes / 16;
            pin_accumulators<kFp8Sums>(sums);
            if (Cfg::kTune & 1) asm volatile("bar.sync %0, 256;" ::"r"(4 + warpgroup) : "memory"); //T
            wgmma_begin();
            multiply_slice<Cfg, false>(sums, own, rows);
#pragma unroll
            for (u32 k = 32; k < kLineBytes; k += 32) multiply_slice<Cfg, true>(sums, own + k / 16, rows + k / 16);
            wgmma_close_group();
            if (Cfg::kTune & 1) asm volatile("bar.arrive %0, 256;" ::"r"(5 - warpgroup) : "memory"); //T
            scales.load(smem, cursor.stage, warpgroup, product);
            wgmma_wait<0>();
            pin_accumulators<kFp8Sums>(sums);
            // Upright scales are all in registers by now, so the stage can go before the last additions.
            if (product == 1 && kIsUpright<Cfg>) __syncwarp(), release<Cfg>(smem.drained(cursor.stage));
            scales.add(acc[product], sums);
        }
        if constexpr (!kIsUpright<Cfg>) __syncwarp(), release<Cfg>(smem.drained(cursor.stage));
    }
}

// The rows serve both products, so holding them in registers spares shared memory, whose bandwidth is the limit.
template <class Cfg, class Scales>
EW_DEVICE void multiply_upright(Accumulators<Cfg>& acc, Smem<Cfg> smem, Cursor<Cfg>& cursor, u32 steps, u32 warpgroup) {
    using Element = typename Cfg::Element;
    const u32 line = threadIdx.x / kWarpLanes * kRowStep + lane_index() % 16;
    const u32 own_rows = kRowsOffset<Cfg> + swizzled(line, lane_index() / 16);
    u32 rows[4][4];
    const auto fetch = [&] {
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
#pragma unroll
        for (u32 k = 0; k < 4; ++k) load_matrices<false>(rows[k], smem.stage(cursor.stage) + own_rows ^ k * 32);
    };
    float sums[kFp8Sums];
#pragma unroll
    for (u32 i = 0; i < kFp8Sums; ++i) acc[0][i] = acc[1][i] = sums[i] = 0.0f;
    __builtin_assume(steps > 0);
    if (!(Cfg::kTune & 8)) fetch();
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
        if (Cfg::kTune & 8) fetch();
        Scales scales;
#pragma unroll
        for (u32 product = 0; product < 2; ++product) {
            const u64 weights = swizzled_operand(smem.stage(cursor.stage)) + product * kWeightTileBytes / 16;
            pin_accumulators<kFp8Sums>(sums);
            if (Cfg::kTune & 1) asm volatile("bar.sync %0, 256;" ::"r"(4 + warpgroup) : "memory"); //T
            wgmma_begin();
            wgmma_fp8<Element, E4M3, false>(sums, rows[0], weights);
#pragma unroll
            for (u32 k = 1; k < 4; ++k) wgmma_fp8<Element, E4M3, true>(sums, rows[k], weights + k * 2);
            wgmma_close_group();
            if (Cfg::kTune & 1) asm volatile("bar.arrive %0, 256;" ::"r"(5 - warpgroup) : "memory"); //T
            scales.load(smem, cursor.stage, warpgroup, product);
            wgmma_wait<0>();
            pin_accumulators<kFp8Sums>(sums);
            // The scales are all in registers by now, so the stage can go before the last additions.
            if (product == 1) {
                __syncwarp();
                release<Cfg>(smem.drained(cursor.stage));
                cursor.next();
                if (!(Cfg::kTune & 8) && step + 1 < steps) fetch();
            }
            scales.add(acc[product], sums);
        }
    }
}

template <class Cfg, u32 kSpan>
EW_DEVICE void multiply_quarters(Accumulators<Cfg>& acc, Smem<Cfg> smem, Cursor<Cfg>& cursor, u32 steps, u32 warpgroup) {
    using Element = typename Cfg::Element;
    constexpr u32 kSums = kBlockOutputs / 2;
    const u32 line = threadIdx.x / kWarpLanes * kRowStep + lane_index() % 16;
    const u32 own_rows = kRowsOffset<Cfg> + swizzled(line, lane_index() / 16);
    const u32 own_row = warpgroup * kWarpgroupRows + own_line();
    float sums[2][kSums];
#pragma unroll
    for (u32 i = 0; i < 2 * kSums; ++i) acc[0][i] = acc[1][i] = sums[i / kSums][i % kSums] = 0.0f;
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        const u32 stage = smem.stage(cursor.stage);
        u32 rows[4][4];
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
#pragma unroll
        for (u32 k = 0; k < 4; ++k) load_matrices<false>(rows[k], stage + own_rows ^ k * 32);
        const float row_scales[2] = {load_scale(smem.row_scales(cursor.stage), own_row), load_scale(smem.row_scales(cursor.stage), own_row + 8)};
        const auto start = [&](u32 block) {
            const u64 weights = swizzled_operand(stage) + block * kBlockBytes / 16;
            pin_accumulators<kSums>(sums[block % 2]);
            wgmma_begin();
            wgmma_fp8<Element, E4M3, false, 64>(sums[block % 2], rows[0], weights);
#pragma unroll
            for (u32 k = 1; k < 4; ++k) wgmma_fp8<Element, E4M3, true, 64>(sums[block % 2], rows[k], weights + k * 2);
            wgmma_close_group();
        };
        if (Cfg::kTune & 1) asm volatile("bar.sync %0, 256;" ::"r"(4 + warpgroup) : "memory"); //T
        start(0);
#pragma unroll
        for (u32 block = 0; block < 4; ++block) {
            if (block < 3) start(block + 1);
            if ((Cfg::kTune & 1) && block == ((Cfg::kTune & 128) ? 1 : 2)) asm volatile("bar.arrive %0, 256;" ::"r"(5 - warpgroup) : "memory"); //T
            float scales[kBlockOutputs / kSpan];
#pragma unroll
            for (u32 i = 0; i < kBlockOutputs; i += kSpan) scales[i / kSpan] = load_scale(smem.weight_scales(cursor.stage), (block * kBlockOutputs + i) / kScaleLines<Cfg>);
            if (block < 3) {
                wgmma_wait<1>();
            } else {
                wgmma_wait<0>();
                __syncwarp();
                release<Cfg>(smem.drained(cursor.stage));
            }
            pin_accumulators<kSums>(sums[block % 2]);
            float* totals = acc[block / 2] + block % 2 * kSums;
#pragma unroll
            for (u32 i = 0; i < kSums; ++i) totals[i] = fmaf(row_scales[i / 2 % 2] * scales[2 * i / kSpan], sums[block % 2][i], totals[i]);
        }
    }
}

template <class Cfg>
EW_DEVICE void multiply_fp8(const GemmParams& p, Accumulators<Cfg>& acc, Smem<Cfg> smem, Cursor<Cfg>& cursor, u32 steps,
                            u32 warpgroup) {
    if constexpr (kIsUpright<Cfg> && (Cfg::kTune & 32)) {
        if (p.coarse_scales) return multiply_quarters<Cfg, kBlockOutputs>(acc, smem, cursor, steps, warpgroup);
        multiply_quarters<Cfg, kScaleLines<Cfg>>(acc, smem, cursor, steps, warpgroup);
    } else if constexpr (kIsUpright<Cfg> && (Cfg::kTune & 4)) {
        if (p.coarse_scales) return multiply_upright<Cfg, UprightScales<kBlockOutputs>>(acc, smem, cursor, steps, warpgroup);
        multiply_upright<Cfg, UprightScales<kScaleLines<Cfg>>>(acc, smem, cursor, steps, warpgroup);
    } else if constexpr (kIsUpright<Cfg>) {
        if (p.coarse_scales) return multiply_scaled<Cfg, UprightScales<kBlockOutputs>>(acc, smem, cursor, steps, warpgroup);
        multiply_scaled<Cfg, UprightScales<kScaleLines<Cfg>>>(acc, smem, cursor, steps, warpgroup);
    } else {
        if (p.coarse_scales) return multiply_scaled<Cfg, GradientScales<true>>(acc, smem, cursor, steps, warpgroup);
        multiply_scaled<Cfg, GradientScales<false>>(acc, smem, cursor, steps, warpgroup);
    }
}

// For a warpgroup that has none of an upright tile's rows.
template <class Cfg>
EW_DEVICE void pass_stages(Smem<Cfg> smem, Cursor<Cfg>& cursor, u32 steps) {
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        // A lane that fell a whole phase behind would wait for ever.
        __syncwarp();
        for (int i = 0; i < ((Cfg::kTune & 32) ? 1 : 2) * int(Cfg::kTune & 1); ++i) { asm volatile("bar.sync 5, 256; bar.arrive 4, 256;" ::: "memory"); } //T
        release<Cfg>(smem.drained(cursor.stage));
    }
}
