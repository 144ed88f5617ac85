// The sm90 kernel's main loop for 4-bit weights and FP8 rows. The weights are decoded to FP8 in registers.
//
// A warpgroup takes its two blocks of 64 outputs in turn. A block's sums over a k-block start from zero, and are then
// promoted as in `fp8_loop.cuh`. One warpgroup decodes and promotes while the other has the tensor cores.
#pragma once
#include "gemm/cuda/sm90/packed_fp8_codes.cuh"
#include "gemm/cuda/sm90/pipeline.cuh"
#include "ptx/wgmma.cuh"

template <class Cfg, u32 kWidth>
struct PackedFp8Loop {
    using Decoder = typename Cfg::Decoder;
    static constexpr u32 kSums = kWidth / 2, kSteps = kWidth / kRowStep, kBytes = kByteScales<Decoder>;
    // Shared memory answers slowly while MMAs run, so what follows them is asked for before they end. The widest tile
    // has registers for only two steps of its rows' scales.
    static constexpr u32 kHeld = kWidth <= 96 ? kSteps : 2;
    Fp8CodeReader<Cfg> reader;
    const Smem<Cfg> smem;
    const u32 rows_offset = kept(lane_index() % 4 * 16);
    float sums[kSums];
    uint4 row_scales[kHeld];

    // Starts the MMAs of `kSlices` slices, from `first` on. If there are fewer `weights`, they repeat.
    template <u32 kSlices, u32 kGiven>
    EW_DEVICE void start(u32 (&weights)[kGiven][4], u32 stage, u32 first = 0) {
        const u64 rows = swizzled_operand(smem.stage(stage) + kRowsOffset<Cfg>) + first * 2;
        pin_accumulators<kSums>(sums);
        pin_words<4 * kGiven>(weights[0]);
        wgmma_begin();
        wgmma_fp8<typename Decoder::Weight, kWidth, false>(sums, weights[0], rows);
#pragma unroll
        for (u32 k = 1; k < kSlices; ++k)
            wgmma_fp8<typename Decoder::Weight, kWidth, true>(sums, weights[k % kGiven], rows + k * 2);
        wgmma_close_group();
    }

    EW_DEVICE void await_sums() {
        wgmma_wait<0>();
        pin_accumulators<kSums>(sums);
    }

    EW_DEVICE uint4 load_row_step(u32 stage, u32 step) const {
        return load_shared(smem.row_scales(stage) + rows_offset + step * kRowStep * 4);
    }

    EW_DEVICE void load_row_scales(u32 stage) {
#pragma unroll
        for (u32 step = 0; step < kHeld; ++step) row_scales[step] = load_row_step(stage, step);
    }

    // Calls `add(index, its row's scale)` for each sum.
    template <class Add>
    EW_DEVICE void for_each_sum(u32 stage, const Add& add) {
#pragma unroll
        for (u32 step = 0; step < kSteps; ++step) {
            uint4& held = row_scales[step % kHeld];
            const u32 rows[4] = {held.x, held.y, held.z, held.w};
#pragma unroll
            for (u32 i = 0; i < 8; ++i) add(8 * step + i, __uint_as_float(rows[i / 4 * 2 + i % 2]));
            if (step + kHeld < kSteps) held = load_row_step(stage, step + kHeld);
        }
    }

    template <bool kScales>
    EW_DEVICE void promote(float* acc, u32 stage, const float (&scales)[2]) {
        for_each_sum(stage, [&](u32 i, float row) {
            acc[i] = kScales ? fmaf(sums[i] * row, scales[i / 2 % 2], acc[i]) : fmaf(sums[i], row, acc[i]);
        });
    }

    // Adds each float zero times the sum of a row's inputs, which weights of 1 give.
    EW_DEVICE void add_zeros(Accumulators<Cfg>& acc, u32 stage) {
        u32 ones[1][4] = {{kEachByte, kEachByte, kEachByte, kEachByte}};
        start<kFp8Slices>(ones, stage);
        float zeros[2][2];
#pragma unroll
        for (u32 block = 0; block < 2; ++block)
            reader.load_scales(zeros[block], smem.stage(stage), block, 2 * kHalfScaleBytes<Cfg>);
        load_row_scales(stage);
        await_sums();
        for_each_sum(stage, [&](u32 i, float row) {
#pragma unroll
            for (u32 block = 0; block < 2; ++block)
                acc[block][i] = fmaf(sums[i & ~2] * row, zeros[block][i / 2 % 2], acc[block][i]);
        });
    }

    // Multiplies each group of a block by itself, which is right for any scales.
    EW_DEVICE void multiply_groups(float* acc, u32 stage, u32 block) {
#pragma unroll 1
        for (u32 group = 0; group < 2 * kBytes; ++group) {
            u32 weights[1][4];
            float scales[2];
            reader.decode_alone(weights[0], scales, smem.stage(stage), block, group);
            start<1>(weights, stage, group * 2 / kBytes);
            load_row_scales(stage);
            await_sums();
            promote<true>(acc, stage, scales);
        }
    }

    EW_DEVICE void run(Accumulators<Cfg>& acc, PipelineState<Cfg>& state, u32 k_blocks) {
#pragma unroll
        for (u32 i = 0; i < kSums; ++i) acc[0][i] = acc[1][i] = sums[i] = 0.0f;
        bool folds;
        Fp8Weights weights;
        const auto admit = [&] {
            barrier_wait(smem.full(state.stage), state.phase);
            fence_rows_for_wgmma<Cfg>();
            folds = reader.folds(smem.stage(state.stage));
        };
        admit();
        reader.fetch(smem.stage(state.stage), 0), reader.decode(weights);
#pragma unroll 1
        do {
            const u32 stage = state.stage;
            state.next(), --k_blocks;
            // With no k-block left, this one is decoded again, which spares a branch between promoting and decoding.
            const u32 next = smem.stage(k_blocks ? state.stage : stage);
            if (folds) {
#pragma unroll
                for (u32 block = 0; block < 2; ++block) {
                    float scales[2];
                    start<kFp8Slices>(weights, stage);
                    if (block == 1 && k_blocks) admit();
                    if (block == 0 || kHeld < kSteps) load_row_scales(stage);
                    reader.load_scales(scales, smem.stage(stage), block);
                    reader.fetch(block ? next : smem.stage(stage), 1 - block);
                    await_sums();
                    promote<!kBytes>(acc[block], stage, scales);
                    reader.decode(weights);
                }
                if constexpr (!kBytes) {
                    if (reader.packed.zeros == Zeros::kFloat) add_zeros(acc, stage);
                }
            } else if constexpr (kBytes) {
                multiply_groups(acc[0], stage, 0), multiply_groups(acc[1], stage, 1);
                if (k_blocks) admit();
                reader.fetch(next, 0), reader.decode(weights);
            }
            __syncwarp();
            if (elect_lane()) barrier_arrive(smem.empty(stage));
        } while (k_blocks);
    }
};
