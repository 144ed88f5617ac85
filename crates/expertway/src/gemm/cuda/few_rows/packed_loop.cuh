// The main loop for low-bit weights and 16-bit rows. It is bound by the instructions that decode.
//
// A k-block has two lines of each row. The decoder takes their weights as its two blocks.
#pragma once
#include "gemm/cuda/few_rows/plain_loop.cuh"
#include "gemm/cuda/few_rows/scales.cuh"
#include "ptx/mma.cuh"

// What a warp reads of a stage's weights.
template <class Cfg>
struct StageCodes {
    using Decoder = typename Cfg::Decoder;
    static constexpr u32 kStripBytes = kStripOutputs * kOutputBytes<Cfg>, kZerosOffset = 2 * kPartBytes<Cfg>;
    static constexpr u32 kHalves = 1 + kSplitsKBlocks<Cfg>;
    const PackedParams& packed;
    const u32 scales;
    u32 words[2][2][4];         // by line and strip
    Decoder decoders[kHalves];  // by half of a line
    bool takes_shortcut = false;

    EW_DEVICE StageCodes(const GemmParams& p, u32 codes, u32 own_scales) : packed(p.packed), scales(own_scales) {
        bool fits = true;
#pragma unroll
        for (u32 half = 0; half < kHalves; ++half) {
            decoders[half].load_scales(packed, scales + half * kPartBytes<Cfg>, kZerosOffset);
            if constexpr (Decoder::kHasShortcut) fits &= decoders[half].fits_shortcut();
        }
#pragma unroll
        for (u32 i = 0; i < 4; ++i)
            load_codes<Decoder>(words[i / 2][i % 2],
                                codes + i / 2 * kStripBytes / 2 + i % 2 * kBlockStrips * kStripBytes);
        if constexpr (Decoder::kHasShortcut) takes_shortcut = __all_sync(kAllLanes, fits);
    }

    // Calls `body` with a function that decodes the weights of a line.
    template <class Body>
    EW_DEVICE void with_decoder(const Body& body) const {
        if constexpr (Decoder::kHasShortcut) {
            if (__builtin_expect(takes_shortcut, true))
                return body([&](LineWeights& weights, u32 line) { decode<true>(weights, line); });
        }
        body([&](LineWeights& weights, u32 line) { decode<false>(weights, line); });
    }

    template <bool kShortcut>
    EW_DEVICE void decode(LineWeights& weights, u32 line) const {
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const u32 k = i / 2, strip = i % 2, half = k / 2 % kHalves;
            u32 pairs[2];
            if constexpr (kShortcut) {
                decoders[half].decode_slice_by_shortcut(pairs, words[line][strip], line, strip, k);
            } else {
                const u32 scale = scales + half * kPartBytes<Cfg> + (line * 8 + strip) * kStripScaleBytes<Cfg>;
                decoders[half].decode_slice(pairs, packed, words[line][strip], line, strip, k, scale, kZerosOffset);
            }
            weights[k][strip] = pairs[0], weights[k][strip + 2] = pairs[1];
        }
        if (!kShortcut) decoders[0].finish(reinterpret_cast<u32(&)[4][1][4]>(weights), 0, line);
    }
};

template <class Cfg>
struct PackedLoop {
    u32 codes_offset, scales_offset;

    EW_DEVICE PackedLoop(const GemmParams& p, u32 warp) {
        const u32 strip = warp / kBlockStrips * 2 * kBlockStrips + warp % kBlockStrips;
        codes_offset = kept(strip * StageCodes<Cfg>::kStripBytes + lane_index() * kCodeBytes<Cfg> / 4);
        scales_offset = kept(p.few_rows.weight_scales_offset + staged_strip<Cfg>(warp, 0) * kStripScaleBytes<Cfg> +
                             Cfg::Decoder::lane_offset(p.packed, lane_index(), kPartBytes<Cfg>));
    }

    EW_DEVICE StageCodes<Cfg> fetch(const GemmParams& p, u32 stage) const {
        return {p, stage + codes_offset, stage + scales_offset};
    }

    // For up to sixteen rows. `mma` adds as WGMMA does, and waits for neither a fence nor the other warps.
    template <u32 kEighths>
    EW_DEVICE void run_by_warp(const GemmParams& p, float* acc, Stages& stages) const {
        const u32 lane = lane_index(), offset = kept(p.few_rows.rows_offset + swizzled(lane % 8, lane / 8));
        for_each_stage<Cfg, false>(p, stages, [&](u32 stage) {
            fetch(p, stage).with_decoder([&](const auto& decode) {
#pragma unroll
                for (u32 line = 0; line < 2; ++line) {
                    u32 rows[2][kEighths][4];  // by half of the line
#pragma unroll
                    for (u32 i = 0; i < 2 * kEighths; ++i) {
                        load_matrices<false>(rows[i % 2][i / 2], stage + (offset ^ i % 2 * 64) +
                                                                     i / 2 * kEightRows<Cfg> + line * kEightLines);
                    }
                    LineWeights weights;
                    decode(weights, line);
#pragma unroll
                    for (u32 i = 0; i < 4 * kEighths; ++i) {
                        const u32 k = i / kEighths, eighth = i % kEighths, *pair = rows[k / 2][eighth] + k % 2 * 2;
                        mma<typename Cfg::Element>(acc + 4 * eighth, weights[k], pair[0], pair[1]);
                    }
                }
            });
        });
    }

    template <u32 kWidth>
    EW_DEVICE void run(const GemmParams& p, float* acc, Stages& stages, u32 rows) const {
        if constexpr (kWidth == kRowStep) {
            rows <= 8 ? run_by_warp<1>(p, acc, stages) : run_by_warp<2>(p, acc, stages);
        } else {
            for_each_stage<Cfg>(p, stages, [&](u32 stage) {
                const StageCodes<Cfg> codes = fetch(p, stage);
#pragma unroll
                for (u32 line = 0; line < 2; ++line) {
                    // The widest tiles have registers for only one line's weights.
                    if (line && kWidth > 64) wgmma_wait<0>();
                    // Warps may differ in how they decode, but must start their MMAs at one place.
                    LineWeights weights;
                    codes.with_decoder([&](const auto& decode) { decode(weights, line); });
                    start_line<Cfg, kWidth>(p, acc, weights, stage, line);
                }
                wgmma_wait<0>();
            });
        }
    }
};
