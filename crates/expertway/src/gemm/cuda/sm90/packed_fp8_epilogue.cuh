// Casts the activations of a tile with `swap_ab` to FP8, for a GEMM with 4-bit weights.
//
// The 128 activations of a row that share a scale meet in shared memory, as two staged lines. If they are gated, each
// math warpgroup has one of those, and its two buffers hold two steps of rows. Otherwise it has both, for one step.
#pragma once
#include "gemm/cuda/common/interleave.cuh"
#include "gemm/cuda/sm90/pipeline.cuh"

template <class Cfg, class Function>
EW_DEVICE void store_interleaved(const GemmParams& p, const Tile& tile, const Accumulators<Cfg>& acc, Smem<Cfg> smem,
                                 u32 warpgroup, const Function& activation) {
    constexpr bool kGated = kIsGated<Cfg>;
    constexpr u32 kPairBarrier = 3, kSteps = Cfg::kTileM / kRowStep, kRoundSteps = kGated ? 2 : 1;
    const auto sync = [&] { kGated ? sync_warpgroup_pair(kPairBarrier) : sync_warpgroup(1 + warpgroup); };
    const u32 own_row = threadIdx.x % (kRoundSteps * kWarpgroupThreads) / 8, input = interleaved_input();
    const u32 line = input / kSliceN,
              lines = kGated ? smem.staging(line) : smem.staging(warpgroup) + line * kStagedStepBytes;
    const u32 source = lines + own_row * kStagingPitch + input % kSliceN * 2;
    const u32 target = smem.staging(warpgroup) + staged_offset(Cfg::kGating);
    const u32 block = kGated ? tile.n_tile / 2 : tile.n_tile,
              columns = count_between(block * kScaleK, p.epilogue.width);
    unrolled_while<0, divide_up(kSteps, kRoundSteps)>([&](auto constant) {
        constexpr u32 kFirst = decltype(constant)::value * kRoundSteps,
                      kBuffers = kGated && kFirst + 1 == kSteps ? 1 : 2;
        u32 matrices[kBuffers][4];
        with_shortcut<Cfg, Cfg::kGating>(p, activation, [&](const auto& function) {
#pragma unroll
            for (u32 i = 0; i < kBuffers; ++i)
                finish_step<Cfg, Cfg::kGating>(p, acc, kFirst + kGated * i, i, function, matrices[i]);
        });
        sync();  // every warp has finished with whatever the buffers held
#pragma unroll
        for (u32 i = 0; i < kBuffers; ++i) store_matrices_transposed(target + i * kStagedStepBytes, matrices[i]);
        sync();
        const uint4 early = input < columns ? load_shared(source) : uint4{};
        const uint4 late = input + 16 < columns ? load_shared(source + 32) : uint4{};
        float scale;
        const uint4 codes = p.epilogue.rounds_to_bf16 ? cast_interleaved<BF16>(early, late, p.epilogue.cast_rule, scale)
                                                      : cast_interleaved<F16>(early, late, p.epilogue.cast_rule, scale);
        const u32 row = kFirst * kRowStep + own_row;
        const bool exists = row < tile.rows && input / 32 * 32 < columns;
        store_piece_if(exists, p.epilogue.out.row<u8>(tile.first_row + row) + block * kScaleK + lane_index() % 8 * 16,
                       codes);
        const ScaleArray& scales = p.epilogue.cast_scales;
        if (exists && input == 0) scales.of_row(tile.first_row + row)[block * scales.k_block_stride] = scale;
        return (kFirst + kRoundSteps) * kRowStep < tile.rows;
    });
}
