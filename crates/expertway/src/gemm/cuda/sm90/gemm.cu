// The persistent grouped GEMM for many rows in each group, on sm_90a. One producer warpgroup loads, and two math
// warpgroups multiply the same rows, each by its own tile of weights.
//
// - With FP8 weights each takes 64 of the rows and both tiles of weights instead, unless the tile has no more rows.
// - Two blocks may form a cluster that splits the rows and multicasts the weights. This reads the least from L2, and
//   under the GPU's power limit that decides speed. Low-bit weights get no clusters, since they are the smaller
//   operand.
//
// full[s]:  producer -> math, once stage s has landed, and with it the task of any tile that it starts.
// empty[s]: math -> every producer of the cluster, once WGMMA has read it.
#include "gemm/cuda/sm90/fp8_loop.cuh"
#include "gemm/cuda/sm90/producer.cuh"
#include "gemm/cuda/sm90/packed_loop.cuh"
#include "gemm/cuda/sm90/fp8_epilogue.cuh"
#include "gemm/cuda/sm90/gradient_epilogue.cuh"
#include "gemm/cuda/sm90/packed_fp8_loop.cuh"
#include "gemm/cuda/sm90/packed_fp8_epilogue.cuh"

template <class Cfg, u32 kWidth>
EW_DEVICE void multiply(Accumulators<Cfg>& acc, Smem<Cfg> smem, PipelineState<Cfg>& state, u32 k_blocks,
                        u32 warpgroup) {
    constexpr u32 kRowAdvance = 16 * (kIsWgrad16<Cfg> ? kLineBytes : 2);
    constexpr u32 kWeightAdvance = 16 * (Cfg::kTransposed ? kLineBytes : 2);
    // Accumulators that start undefined, or a loop that might not run, make CUDA 12 compilers serialise the MMAs.
    // Those beyond the width would stay live from one tile to the next.
#pragma unroll
    for (u32 i = 0; i < Cfg::kTileM; ++i) acc[i % 2][i / 2] = 0.0f;
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
    __builtin_assume(k_blocks > 0);
    const Stagger<Cfg> stagger(k_blocks, warpgroup);
    u32 in_use = 0;
#pragma unroll 1
    for (u32 k_block = 0; k_block < k_blocks; ++k_block, state.next()) {
        if (stagger.pauses_before(k_block)) {
            wgmma_wait<0>();
            release<Cfg>(in_use);
            in_use = 0;
            stagger.pause();
        }
        const u64 rows =
            swizzled_operand(smem.stage(state.stage) + kRowsOffset<Cfg>, kIsWgrad16<Cfg> ? kSliceBytes : 16);
        const u64 weights = swizzled_operand(smem.stage(state.stage) + warpgroup * kWeightTileBytes);
        barrier_wait(smem.full(state.stage), state.phase);
        fence_rows_for_wgmma<Cfg>();
        wgmma_begin();
#pragma unroll
        for (u32 k = 0; k < kBlockK<Cfg> / 16; ++k) {
#pragma unroll
            for (u32 block = 0; block < 2; ++block) {
                wgmma<typename Cfg::Element, kWidth, Cfg::kTransposed + kIsWgrad16<Cfg>>(
                    acc[block], weights + (block * kSliceBytes + k * kWeightAdvance) / 16, rows + k * kRowAdvance / 16);
            }
        }
        wgmma_close_group();
        stagger.has_issued(k_block);
        wgmma_wait<1>();
        if (in_use) release<Cfg>(in_use);
        in_use = smem.empty(state.stage);
    }
    wgmma_wait<0>();
    release<Cfg>(in_use);
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
}

template <class Cfg>
EW_DEVICE void run_task(const GemmParams& p, Smem<Cfg> smem, PipelineState<Cfg>& state, Task task, u32 warpgroup) {
    // A wgrad's rows are features, which seldom leave a tile short.
    constexpr u32 kStep = kIsWgrad<Cfg> ? Cfg::kTileM : kRowStep;
    task.tile.n_tile += warpgroup;
    prefetch_addresses<Cfg>(p, task.tile);
    prefetch_low_rank<Cfg>(p, task.tile);
    prefetch_main_grad<Cfg>(p, task.tile);
    Accumulators<Cfg> acc;
    if constexpr (kIsFp8<Cfg> && !kIsPacked<Cfg>) {
        multiply_fp8<Cfg>(p, acc, smem, state, task.k_blocks, warpgroup);
    } else {
        with_width<Cfg::kTileM, kStep>(task.tile.rows, [&](auto width) {
            if constexpr (kIsFp8<Cfg>) {
                const u32 strip = warpgroup * 16 + threadIdx.x / kWarpLanes % kWarpgroupWarps * 2;
                PackedFp8Loop<Cfg, decltype(width)::value>{{p, strip, kGroupsOffset<Cfg>}, smem}.run(acc, state,
                                                                                                     task.k_blocks);
            } else if constexpr (kIsPacked<Cfg>) {
                multiply_packed<Cfg, decltype(width)::value>(p, acc, smem, state, task.k_blocks, warpgroup);
            } else {
                multiply<Cfg, decltype(width)::value>(acc, smem, state, task.k_blocks, warpgroup);
            }
        });
    }
    const Staging staging = {smem.staging(warpgroup), 1 + warpgroup};
    if (kReadsResult<Cfg> && task.tile.is_repeat) return;
    if constexpr (Cfg::kOutput == Output::kActivationGradient) {
        store_gradients<Cfg>(p, task.tile, acc, staging);
    } else {
        store_tile<Cfg>(p, task.tile, acc, staging, [&](const auto& activation) {
            if constexpr (kIsFp8<Cfg> && kIsPacked<Cfg>) {
                if (p.epilogue.cast_scales.data)
                    return store_interleaved<Cfg>(p, task.tile, acc, smem, warpgroup, activation), true;
            }
            return false;
        });
    }
}

template <class Cfg>
EW_DEVICE void run_unswapped_task(const GemmParams& p, Smem<Cfg> smem, PipelineState<Cfg>& state, Task task,
                                  u32 warpgroup) {
    prefetch_addresses<Cfg>(p, task.tile);
    WarpTile tile = {task.tile, task.tile.rows <= kWarpgroupRows};
    Accumulators<Cfg> acc;
    if (tile.is_split) {
        multiply_fp8<Cfg, 1>(p, acc, smem, state, task.k_blocks, warpgroup);
    } else {
        multiply_fp8<Cfg>(p, acc, smem, state, task.k_blocks, warpgroup);
    }
    const u32 warp = warp_index(), earlier_rows = (tile.is_split ? warp % kWarpgroupWarps : warp) * kRowStep;
    if (tile.rows <= earlier_rows) return;
    tile.first_row += earlier_rows;
    tile.rows -= earlier_rows;
    tile.n_tile += tile.is_split * warpgroup;
    store_warp_tile<Cfg>(p, tile, acc, smem.staging(0) + warp * kStagedStepBytes);
}

template <class Cfg>
EW_DEVICE void multiply_tiles(const GemmParams& p, Smem<Cfg> smem, u32 warpgroup) {
    if constexpr (Cfg::kMainLoop == MainLoop::kFp8) Alternation::begin(warpgroup);
    PipelineState<Cfg> state;
    bool is_early = Cfg::kGathers;
    // With its test in the middle, the compiler would take this for a loop that can diverge, and slow all within it.
    for (Task task = take_task(smem, state); task.tile.rows; task = take_task(smem, state)) {
        if (is_early && task.is_late) finish_early_rows(p), is_early = false;
        if (Cfg::kScatters && task.publishes) publish_reached(p, task.tile.first_row);
        if constexpr (!kSwapAB<Cfg>) {
            run_unswapped_task(p, smem, state, task, warpgroup);
        } else {
            run_task(p, smem, state, task, warpgroup);
        }
    }
    if (is_early) finish_early_rows(p);
    if (Cfg::kScatters && p.overlap.reached) publish_reached(p, ~0u);
    if constexpr (Cfg::kMainLoop == MainLoop::kFp8) Alternation::end(warpgroup);
}

template <class Cfg>
EW_DEVICE void sm90_gemm(const GemmParams& p) {
    extern __shared__ __align__(1024) u8 memory[];
    const Smem<Cfg> smem = {shared_address(memory)};
    if (threadIdx.x == 0) {
        prefetch_tensor_map(p.weights_map);
        if (!kThreadsCopyRows<Cfg>) prefetch_tensor_map(p.rows_map);
        for (u32 s = 0; s < Cfg::kStages; ++s) {
            barrier_init(smem.full(s), kWarpgroupWarps + (kThreadsCopy<Cfg> ? kWarpgroupThreads : 0));
            barrier_init(smem.empty(s), kWarpgroupWarps * kWeightTiles<Cfg> * TileScheduler<Cfg>::kBlocks);
        }
        publish_barriers();
    }
    if (threadIdx.x < 2 * Cfg::kStages) store_shared_word(smem.claim(threadIdx.x), 0);
    if constexpr (Cfg::kCluster) {
        sync_cluster();
    } else {
        __syncthreads();
    }
    await_early_rows(p);

    const u32 warpgroup = warp_index() / kWarpgroupWarps;
    if (warpgroup == kMathWarpgroups) {
        shrink_registers<40>();
        load_tiles<Cfg>(p, smem);
    } else {
        grow_registers<232>();
        multiply_tiles<Cfg>(p, smem, warpgroup);
    }
    // A block's barriers must outlive its partner's last arrival.
    if constexpr (Cfg::kCluster) sync_cluster();
}
