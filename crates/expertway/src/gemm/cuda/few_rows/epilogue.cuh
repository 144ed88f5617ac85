// How a math warp finishes its sums, and leaves them in a buffer of results for the storing warp.
//
// `acc[8 * step + i]` belongs to output `lane / 4` of strip `i / 2 % 2`, and to row
// `16 * step + 8 * (i / 4) + 2 * (lane % 4) + i % 2`. A buffer has a line for each row.
#pragma once
#include "gemm/cuda/common/epilogue.cuh"
#include "gemm/cuda/few_rows/pipeline.cuh"

// Every math warp calls this, and `fill` writes its part of the buffer.
template <class Fill>
EW_DEVICE void fill_results(Results& results, const FewRowsTask& task, const Fill& fill) {
    results.await_empty();
    if (threadIdx.x == 0) results.write_task(task);
    fill();
    arrive_as_warp(results.full());
    results.next();
}

template <class Cfg>
struct WarpEpilogue {
    static constexpr u32 kSteps = Cfg::kTileM / kRowStep;
    static constexpr bool kByChannel = Cfg::kMainLoop == MainLoop::kFp8;
    using Sums = float[8 * kSteps];
    const GemmParams& p;
    const FewRowsTask task;
    u32 warp, lane;
    float scales[2], biases[2];

    // Its loads are made before the main loop, which hides them.
    EW_DEVICE WarpEpilogue(const GemmParams& params, const FewRowsTask& own) : p(params), task(own) {
        locate();
#pragma unroll
        for (u32 strip = 0; strip < 2; ++strip) {
            const u32 nearest = min(output(strip), p.n - 1);
            scales[strip] = kByChannel && p.channel_scales ? __ldcg(p.weights.scales.of_output(task.group(), nearest))
                                                           : output_scale<Cfg, true>(p, task.group(), nearest);
            biases[strip] = p.epilogue.bias.data ? p.epilogue.bias.template real<true>(task.group(), nearest) : -0.0f;
        }
    }

    // What depends on these could be worked out once for all tiles, but would then take the main loop's registers.
    EW_DEVICE void locate() { warp = warp_index(), lane = kept(lane_index()); }

    EW_DEVICE u32 output(u32 strip) const { return strip_output(p, task.n_tile(), warp, strip) + lane / 4; }

    template <u32 kWidth>
    EW_DEVICE void scale_and_shift(Sums& acc) const {
        constexpr bool kScales = kScalesSums<Cfg> || Cfg::Decoder::kGain != 1.0f;
        if (!kScales && !p.epilogue.bias.data && !(kByChannel && p.channel_scales)) return;
#pragma unroll
        for (u32 i = 0; i < kWidth / 2; ++i) {
            const float scale = scales[i / 2 % 2], bias = biases[i / 2 % 2];
            acc[i] = kByChannel ? __fmul_rn(acc[i], scale) + bias : fmaf(acc[i], scale, bias);
        }
    }

    EW_DEVICE void add_low_rank(Sums& acc) const {
        for_each_low_rank_step<Cfg>(p, task.group(), task.first_row(), task.rows(), [&](const auto& step) {
            const uint2 top = step.of_output(output(0)), bottom = step.of_output(output(1));
#pragma unroll
            for (u32 first = 0; first < Cfg::kTileM; first += 8)
                step.add(acc + first / 2, top, bottom, step.of_row(first + lane / 4));
        });
    }

    // Calls `visit(step, its eight sums)`, from one copy of its code. That uses up `acc`.
    template <class Visit>
    EW_DEVICE void for_each_step(Sums& acc, const Visit& visit) const {
#pragma unroll 1
        for (u32 step = 0;;) {
            visit(step, acc);
            if (++step * kRowStep >= task.rows()) break;
#pragma unroll
            for (u32 i = 8; i < 8 * kSteps; ++i) acc[i - 8] = acc[i];
        }
    }

    EW_DEVICE void stage_step(u32 buffer, u32 step, const float* values) const {
        const u32 row = step * kRowStep + lane / 16 * 8 + lane % 8;
        const u32 column = (warp / kBlockStrips * 2 + lane / 8 % 2) * kSliceN + warp % kBlockStrips * kStripOutputs;
        u32 matrices[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) matrices[i] = pack<Cfg>(p, values[2 * i], values[2 * i + 1]);
        store_matrices_transposed(buffer + row * p.few_rows.result_pitch + column * 2, matrices);
    }

    // An interleaved gate and its up lie four lanes apart. The gate's lane takes the pair of the first strip, and the
    // up's lane that of the second.
    template <class Function>
    EW_DEVICE void stage_gated_step(u32 buffer, u32 step, const float* values, const Function& activation) const {
        const u32 strip = warp % kBlockStrips;
        const bool interleaved = p.epilogue.gating == Gating::kInterleaved, holds_up = lane / 4 % 2;
        const u32 column = warp / kBlockStrips * kSliceN +
                           (interleaved ? holds_up * kSliceN / 2 + strip * 4 + lane / 8 : strip * 8 + lane / 4);
        const u32 pitch = p.few_rows.result_pitch,
                  first = buffer + (step * kRowStep + lane % 4 * 2) * pitch + column * 2;
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
            float results[2];
#pragma unroll
            for (u32 i = 0; i < 2; ++i) {
                float gate = values[4 * half + i], up = values[4 * half + 2 + i];
                if (interleaved) (holds_up ? gate : up) = __shfl_xor_sync(kAllLanes, holds_up ? gate : up, 4);
                results[i] = activation(gate, up);
            }
            const u32 pair = pack<Cfg>(p, results[0], results[1]);
            store_shared_half(first + 8 * half * pitch, pair);
            store_shared_half(first + (8 * half + 1) * pitch, pair >> 16);
        }
    }

    EW_DEVICE void stage_activations(Sums& acc, u32 buffer) const {
        for_each_step(acc, [&](u32 step, const float* values) {
            if (p.epilogue.gating != Gating::kNone) {
                return with_activation<Nonlinearities::kAll, true>(p.epilogue.activation, [&](auto activation) {
                    stage_gated_step(buffer, step, values, activation);
                });
            }
            float results[8];
            with_activation<Nonlinearities::kAll, false>(p.epilogue.activation, [&](auto activation) {
#pragma unroll
                for (u32 i = 0; i < 8; ++i) results[i] = activation(values[i]);
            });
            stage_step(buffer, step, results);
        });
    }

    EW_DEVICE void store_floats(Sums& acc) const {
        for_each_step(acc, [&](u32 step, const float* values) {
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                const u32 row = step * kRowStep + i / 4 * 8 + lane % 4 * 2 + i % 2, column = output(i / 2 % 2);
                if (row < task.rows() && column < p.n)
                    p.epilogue.out.template row<float>(task.first_row() + row)[column] = values[i];
            }
        });
    }

    EW_DEVICE void store(Sums& acc, Results& results) {
        locate();
        if (p.epilogue.out.dtype == DType::kF32) return store_floats(acc);
        add_low_rank(acc);
        if (!p.epilogue.activates || p.epilogue.sums.data) {
            fill_results(results, task, [&] {
#pragma unroll
                for (u32 step = 0; step < kSteps; ++step) {
                    if (step * kRowStep >= task.rows()) break;
                    stage_step(results.data, step, acc + 8 * step);
                }
            });
        }
        if (p.epilogue.activates) fill_results(results, task, [&] { stage_activations(acc, results.data); });
    }
};
