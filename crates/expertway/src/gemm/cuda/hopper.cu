// The persistent grouped GEMM for sm_90a. One warpgroup loads and two multiply, in one of two ways:
//
// - With few 16-bit rows, they take turns, a whole tile each, so that one's epilogue hides behind the other's main
// loop.
// - Otherwise (`kWide`), they multiply the same rows by a tile of weights each. With many rows (`kPaired`), two blocks
//   form a cluster that splits the rows and shares the weights. This reads the least from L2, and under the GPU's power
//   limit that decides speed.
// - Low-bit weights are wide but never paired, since they are the smaller operand.
// - FP8 products are wide too, but each warpgroup takes 64 of the rows and both tiles of weights.
//
// filled[s]:  loader -> math, once stage s has landed.
// drained[s]: math -> every loader of the cluster, once WGMMA has read it.
// turn[g]:    the other math warpgroup -> warpgroup g, once it has issued its tile's last product.
#include "gemm/cuda/fp8_loop.cuh"
#include "gemm/cuda/loader.cuh"
#include "gemm/cuda/packed_loop.cuh"
#include "gemm/cuda/upright.cuh"

template <class Cfg, u32 kWidth>
EW_DEVICE void multiply(float (&acc)[2][Cfg::kTileRows / 2], Smem<Cfg> smem, Cursor<Cfg>& cursor, u32 steps,
                        u32 warpgroup) {
    constexpr u32 kRowAdvance = 16 * (kIsAcross<Cfg> ? kLineBytes : 2);
    constexpr u32 kWeightAdvance = 16 * (Cfg::kTransposed ? kLineBytes : 2);
    // Accumulators that start undefined, or a loop that might not run, make CUDA 12 compilers serialise the products.
#pragma unroll
    for (u32 i = 0; i < kWidth; ++i) acc[i % 2][i / 2] = 0.0f;
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
    __builtin_assume(steps > 0);
    u32 in_use = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        const u64 rows =
            swizzled_operand(smem.stage(cursor.stage) + kRowsOffset<Cfg>, kIsAcross<Cfg> ? kBlockBytes : 16);
        const u64 weights =
            swizzled_operand(smem.stage(cursor.stage) + warpgroup % kWeightTiles<Cfg> * kWeightTileBytes);
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        if constexpr (kThreadsCopyRows<Cfg>) fence_shared_for_async_reads();
        wgmma_begin();
#pragma unroll
        for (u32 k = 0; k < kStepInputs<Cfg> / 16; ++k) {
#pragma unroll
            for (u32 block = 0; block < 2; ++block) {
                wgmma<typename Cfg::Element, kWidth, Cfg::kTransposed + kIsAcross<Cfg>>(
                    acc[block], weights + (block * kBlockBytes + k * kWeightAdvance) / 16, rows + k * kRowAdvance / 16);
            }
        }
        wgmma_close_group();
        if (!Cfg::kWide && lane_index() == 0 && step + 1 == steps) barrier_arrive(smem.turn(warpgroup ^ 1));
        wgmma_wait<1>();
        if (step > 0) release<Cfg>(in_use);
        in_use = smem.drained(cursor.stage);
    }
    wgmma_wait<0>();
    release<Cfg>(in_use);
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
}

template <class Cfg>
EW_DEVICE void multiply_and_store(const GemmParams& p, Smem<Cfg> smem, u32 warpgroup) {
    constexpr u32 kTurns = Cfg::kWide ? 1 : kMathWarpgroups;
    // A gradient's rows are features, which seldom leave a tile short.
    constexpr u32 kStep = kIsGradient<Cfg> ? Cfg::kTileRows : kRowStep;
    Cursor<Cfg> cursor;
    if constexpr (!Cfg::kWide) cursor.skip(warpgroup * Extent<Cfg>(p, 0).steps());
    u32 turn_parity = warpgroup ^ 1;
    for (Work<Cfg> work(p.schedule, warpgroup % kTurns); work.remains(); work.advance(p.schedule, kTurns)) {
        Tile tile = work.tile(p.schedule);
        tile.feature_tile += warpgroup % kWeightTiles<Cfg>;
        u32 steps = Extent<Cfg>(p, tile.group).steps();
        if constexpr (kIsGradient<Cfg>) steps = __shfl_sync(kAllLanes, steps, 0);
        float acc[2][Cfg::kTileRows / 2];
        if constexpr (!Cfg::kWide) barrier_wait(smem.turn(warpgroup), turn_parity);
        if constexpr (kIsFp8<Cfg>) {
            multiply_fp8<Cfg>(p, acc, smem, cursor, steps, warpgroup);
        } else {
            with_width<Cfg::kTileRows, kStep>(__shfl_sync(kAllLanes, tile.rows, 0), [&](auto width) {
                if constexpr (kIsPacked<Cfg>) {
                    multiply_packed<Cfg, decltype(width)::value>(p, acc, smem, cursor, steps, warpgroup);
                } else {
                    multiply<Cfg, decltype(width)::value>(acc, smem, cursor, steps, warpgroup);
                }
            });
        }
        store_tile<Cfg>(p, tile, acc, {smem.staging(warpgroup), 1 + warpgroup});
        if constexpr (!Cfg::kWide) cursor.skip(steps);
        turn_parity ^= 1;
    }
}

template <class Cfg>
EW_DEVICE void multiply_and_store_upright(const GemmParams& p, Smem<Cfg> smem, u32 warpgroup) {
    const u32 steps = Extent<Cfg>(p, 0).steps(), warp = warp_index();
    Cursor<Cfg> cursor;
    for (Work<Cfg> work(p.schedule, 0); work.remains();) {
        Tile tile = work.tile(p.schedule);
        work.advance(p.schedule, 1);
        const u32 rows = __shfl_sync(kAllLanes, tile.rows, 0);
        if (rows <= warpgroup * kWarpgroupRows) {
            pass_stages(smem, cursor, steps);
            continue;
        }
        Accumulators<Cfg> acc;
        multiply_fp8<Cfg>(p, acc, smem, cursor, steps, warpgroup);
        if (rows <= warp * kRowStep) continue;
        tile.first_row += warp * kRowStep;
        tile.rows -= warp * kRowStep;
        store_upright<Cfg>(p, tile, acc, smem.staging(0) + warp * kStagedStepBytes);
    }
}

template <class Cfg>
EW_DEVICE void hopper_gemm(const GemmParams& p) {
    extern __shared__ __align__(1024) u8 memory[];
    const Smem<Cfg> smem = {shared_address(memory)};
    if (threadIdx.x == 0) {
        prefetch_tensor_map(p.weights_map);
        if (!kThreadsCopyRows<Cfg>) prefetch_tensor_map(p.rows_map);
        for (u32 s = 0; s < Cfg::kStages; ++s) {
            barrier_init(smem.filled(s), kWarpgroupWarps + (kThreadsCopy<Cfg> ? kWarpgroupThreads : 0));
            barrier_init(smem.drained(s), kWarpgroupWarps * kWeightTiles<Cfg> * Work<Cfg>::kBlocks);
        }
        for (u32 g = 0; g < kMathWarpgroups; ++g) barrier_init(smem.turn(g), kWarpgroupWarps);
        publish_barriers();
    }
    if constexpr (Cfg::kPaired) {
        sync_cluster();
    } else {
        __syncthreads();
    }
    follow_previous_kernel();

    const u32 warpgroup = warp_index() / kWarpgroupWarps;
    if (warpgroup == kMathWarpgroups) {
        shrink_registers<40>();
        load_tiles<Cfg>(p, smem);
    } else {
        grow_registers<232>();
        if constexpr (kIsFp8<Cfg>) Alternation::begin(warpgroup);
        if constexpr (kIsUpright<Cfg>) {
            multiply_and_store_upright<Cfg>(p, smem, warpgroup);
        } else {
            multiply_and_store<Cfg>(p, smem, warpgroup);
        }
        if constexpr (kIsFp8<Cfg>) Alternation::end(warpgroup);
    }
    // A block's barriers must outlive its partner's last arrival.
    if constexpr (Cfg::kPaired) sync_cluster();
}
