// The persistent grouped GEMM for sm_90a. One warpgroup loads and two multiply, in one of two ways:
//
// - With few 16-bit rows, they take turns, a whole tile each, so that one's epilogue hides behind the other's products.
// - Otherwise (`kWide`), they multiply the same rows by a tile of weights each. With many rows (`kPaired`), two blocks
//   form a cluster that splits the rows and shares the weights. This reads the least from L2, and under the GPU's power
//   limit that decides speed.
// - Low-bit weights are wide but never paired, since they are the smaller operand.
// - FP8 products are wide too, but each warpgroup takes 64 of the rows and both tiles of weights, unless
//   there are no more than 64.
//
// filled[s]:  loader -> math, once stage s has landed, and with it the task of any wide tile that it starts.
// drained[s]: math -> every loader of the cluster, once WGMMA has read it.
// turn[g]:    the other math warpgroup -> warpgroup g, once it has issued its tile's last product.
#include "gemm/cuda/sm90/fp8_loop.cuh"
#include "gemm/cuda/sm90/producer.cuh"
#include "gemm/cuda/sm90/packed_loop.cuh"
#include "gemm/cuda/sm90/fp8_epilogue.cuh"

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
    const Stagger<Cfg> stagger(steps, warpgroup);
    u32 in_use = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        if (stagger.pauses_before(step)) {
            wgmma_wait<0>();
            release<Cfg>(in_use);
            in_use = 0;
            stagger.pause();
        }
        const u64 rows =
            swizzled_operand(smem.stage(cursor.stage) + kRowsOffset<Cfg>, kIsAcross<Cfg> ? kBlockBytes : 16);
        const u64 weights =
            swizzled_operand(smem.stage(cursor.stage) + warpgroup % kWeightTiles<Cfg> * kWeightTileBytes);
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        admit_rows<Cfg>();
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
        stagger.has_issued(step);
        wgmma_wait<1>();
        if (in_use) release<Cfg>(in_use);
        in_use = smem.drained(cursor.stage);
    }
    wgmma_wait<0>();
    release<Cfg>(in_use);
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
}

template <class Cfg>
EW_DEVICE void run_task(const GemmParams& p, Smem<Cfg> smem, Cursor<Cfg>& cursor, Task task, u32 warpgroup) {
    // A gradient's rows are features, which seldom leave a tile short.
    constexpr u32 kStep = kIsGradient<Cfg> ? Cfg::kTileRows : kRowStep;
    prefetch_addresses<Cfg>(p, task.tile);
    Accumulators<Cfg> acc;
    if constexpr (kIsFp8<Cfg>) {
        multiply_fp8<Cfg>(p, acc, smem, cursor, task.steps, warpgroup);
    } else {
        with_width<Cfg::kTileRows, kStep>(task.tile.rows, [&](auto width) {
            if constexpr (kIsPacked<Cfg>) {
                multiply_packed<Cfg, decltype(width)::value>(p, acc, smem, cursor, task.steps, warpgroup);
            } else {
                multiply<Cfg, decltype(width)::value>(acc, smem, cursor, task.steps, warpgroup);
            }
        });
    }
    task.tile.feature_tile += warpgroup % kWeightTiles<Cfg>;
    store_tile<Cfg, true>(p, task.tile, acc, {smem.staging(warpgroup), 1 + warpgroup});
}

template <class Cfg>
EW_DEVICE void run_upright_task(const GemmParams& p, Smem<Cfg> smem, Cursor<Cfg>& cursor, Task task, u32 warpgroup) {
    prefetch_addresses<Cfg>(p, task.tile);
    UprightTile tile = {task.tile, task.tile.rows <= kWarpgroupRows};
    Accumulators<Cfg> acc;
    if (tile.is_split) {
        multiply_fp8<Cfg, 1>(p, acc, smem, cursor, task.steps, warpgroup);
    } else {
        multiply_fp8<Cfg>(p, acc, smem, cursor, task.steps, warpgroup);
    }
    const u32 warp = warp_index(), earlier_rows = (tile.is_split ? warp % kWarpgroupWarps : warp) * kRowStep;
    if (tile.rows <= earlier_rows) return;
    tile.first_row += earlier_rows;
    tile.rows -= earlier_rows;
    tile.feature_tile += tile.is_split * warpgroup;
    store_upright<Cfg>(p, tile, acc, smem.staging(0) + warp * kStagedStepBytes);
}

template <class Cfg>
EW_DEVICE void share_tiles(const GemmParams& p, Smem<Cfg> smem, u32 warpgroup) {
    if constexpr (kIsFp8<Cfg>) Alternation::begin(warpgroup);
    Cursor<Cfg> cursor;
    // With its test in the middle, the compiler would take this for a loop that can diverge, and slow all within it.
    for (Task task = take_task(smem, cursor); task.tile.rows; task = take_task(smem, cursor)) {
        if constexpr (kIsUpright<Cfg>) {
            run_upright_task(p, smem, cursor, task, warpgroup);
        } else {
            run_task(p, smem, cursor, task, warpgroup);
        }
    }
    if constexpr (kIsFp8<Cfg>) Alternation::end(warpgroup);
}

template <class Cfg>
EW_DEVICE void take_turns(const GemmParams& p, Smem<Cfg> smem, u32 warpgroup) {
    const u32 steps = Extent<Cfg>(p, 0).steps();
    Cursor<Cfg> cursor;
    cursor.skip(warpgroup * steps);
    u32 parity = warpgroup ^ 1;
    for (Work<Cfg> work(p.schedule, warpgroup); work.remains();
         work.advance(p.schedule, kMathWarpgroups), parity ^= 1) {
        Tile tile = work.tile(p.schedule);
        tile.rows = __shfl_sync(kAllLanes, tile.rows, 0);
        barrier_wait(smem.turn(warpgroup), parity);
        run_task(p, smem, cursor, {tile, steps}, warpgroup);
        cursor.skip(steps);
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
    if (threadIdx.x < 2 * Cfg::kStages) store_shared_word(smem.claim(threadIdx.x), 0);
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
        if constexpr (Cfg::kWide) {
            share_tiles<Cfg>(p, smem, warpgroup);
        } else {
            take_turns<Cfg>(p, smem, warpgroup);
        }
    }
    // A block's barriers must outlive its partner's last arrival.
    if constexpr (Cfg::kPaired) sync_cluster();
}
