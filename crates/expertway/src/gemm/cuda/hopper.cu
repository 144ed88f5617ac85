// The persistent grouped GEMM for sm_90a. One warpgroup loads and two multiply, in one of two ways:
//
// - With few 16-bit rows, they take turns, a whole tile each, so that one's epilogue hides behind the other's main
// loop.
// - Otherwise (`kWide`), they multiply the same rows by a tile of weights each. With many rows (`kPaired`), two blocks
//   form a cluster that splits the rows and shares the weights. This reads the least from L2, and under the GPU's power
//   limit that decides speed.
//
// filled[s]:  loader -> math, once stage s has landed.
// drained[s]: math -> every loader of the cluster, once WGMMA has read it.
// turn[g]:    the other math warpgroup -> warpgroup g, once it has issued its tile's last product.
#include "gemm/cuda/loader.cuh"
#include "ptx/wgmma.cuh"

// Tells every loader that writes to this block that the calling warp has finished with a stage.
template <class Cfg>
EW_DEVICE void release(u32 drained) {
    if constexpr (!Cfg::kPaired) {
        if (lane_index() == 0) barrier_arrive(drained);
    } else {
        if (lane_index() < Work<Cfg>::kBlocks) barrier_arrive_in_block(drained, lane_index());
    }
}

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

// Adds one block's sums of a step, times their scales. `weights` has those of this thread's two outputs.
template <u32 kWidth>
EW_DEVICE void add_scaled(float* acc, const float* sums, const float (&weights)[2], const uint4* rows, u32 held,
                          u32 address) {
#pragma unroll
    for (u32 step = 0; step < kWidth / kRowStep; ++step) {
        const uint4 four = step < held ? rows[step] : load_shared(address + step * kRowStep * 4);
        const u32 scales[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (u32 i = 0; i < 8; ++i) {
            const float scale = weights[i / 2 % 2] * __uint_as_float(scales[i / 4 * 2 + i % 2]);
            acc[8 * step + i] = fmaf(scale, sums[8 * step + i], acc[8 * step + i]);
        }
    }
}

// FP8 products start afresh at each step, and are then scaled and added in FP32. While one warpgroup does that, the
// other has the tensor cores.
template <class Cfg, u32 kWidth>
EW_DEVICE void multiply_fp8(float (&acc)[2][Cfg::kTileRows / 2], Smem<Cfg> smem, Cursor<Cfg>& cursor, u32 steps,
                            u32 warpgroup) {
    using T = typename Cfg::Element;
    // The blocks whose sums fit in the registers at once.
    constexpr u32 kTogether = kWidth <= 64 ? 2 : 1;
    constexpr u32 kHeld = kWidth < 128 ? kWidth / kRowStep : Cfg::kTune % 10 ? Cfg::kTune % 10 : 4;
    const u32 first_line = (2 * warpgroup * kBlockOutputs + threadIdx.x / kWarpLanes % 4 * 16 + lane_index() / 4);
    float sums[kTogether][kWidth / 2];
#pragma unroll
    for (u32 i = 0; i < kWidth; ++i) acc[i % 2][i / 2] = sums[i % kTogether][i / 2] = 0.0f;
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        const u64 rows = swizzled_operand(smem.stage(cursor.stage) + kRowsOffset<Cfg>);
        const u64 weights = swizzled_operand(smem.stage(cursor.stage) + warpgroup * kWeightTileBytes);
        const u32 row_scales = smem.row_scales(cursor.stage) + lane_index() % 4 * 16;
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        if constexpr (kThreadsCopyRows<Cfg>) fence_shared_for_async_reads();
        uint4 held[kHeld];
#pragma unroll
        for (u32 first = 0; first < 2; first += kTogether) {
#pragma unroll
            for (u32 i = 0; i < kTogether; ++i) pin_accumulators<kWidth / 2>(sums[i]);
            wgmma_begin();
#pragma unroll
            for (u32 i = 0; i < kTogether; ++i) {
                const u64 block = weights + (first + i) * kBlockBytes / 16;
                wgmma_fp8<T, kWidth, false>(sums[i], block, rows);
#pragma unroll
                for (u32 k = 32; k < kLineBytes; k += 32)
                    wgmma_fp8<T, kWidth, true>(sums[i], block + k / 16, rows + k / 16);
            }
            wgmma_close_group();
            float weight_scales[kTogether][2];
#pragma unroll
            for (u32 i = 0; i < kTogether; ++i) {
                const u32 line = first_line + (first + i) * kBlockOutputs;
                const u32 address = smem.weight_scales(cursor.stage) + line / kScaleLines<Cfg> * 4;
                weight_scales[i][0] = __uint_as_float(load_shared_word(address));
                weight_scales[i][1] =
                    kIsGradient<Cfg> ? __uint_as_float(load_shared_word(address + 8 * 4)) : weight_scales[i][0];
            }
#pragma unroll
            for (u32 i = 0; i < (first ? 0 : kHeld); ++i)
                held[i] = Cfg::kTune / 10 == 1 ? make_uint4(step, step, step, step)
                                               : load_shared(row_scales + i * kRowStep * 4);
            wgmma_wait<0>();
#pragma unroll
            for (u32 i = 0; i < kTogether; ++i) {
                pin_accumulators<kWidth / 2>(sums[i]);
                add_scaled<kWidth>(acc[first + i], sums[i], weight_scales[i], held, kHeld, row_scales);
            }
        }
        // The other lanes have read their scales too.
        __syncwarp();
        release<Cfg>(smem.drained(cursor.stage));
    }
}

template <class Cfg>
EW_DEVICE void multiply_and_store(const GemmParams& p, Smem<Cfg> smem, u32 warpgroup) {
    constexpr u32 kTurns = Cfg::kWide ? 1 : kMathWarpgroups;
    // A gradient's rows are features, which seldom leave a tile short.
    constexpr u32 kWidthStep = kIsGradient<Cfg> ? Cfg::kTileRows : kRowStep;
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
        with_width<Cfg::kTileRows, kWidthStep>(__shfl_sync(kAllLanes, tile.rows, 0), [&](auto width) {
            if constexpr (kIsFp8<Cfg>) {
                multiply_fp8<Cfg, decltype(width)::value>(acc, smem, cursor, steps, warpgroup);
            } else {
                multiply<Cfg, decltype(width)::value>(acc, smem, cursor, steps, warpgroup);
            }
        });
        if (Cfg::kTune / 100 == 1 && p.inputs != 1) continue;
        store_tile<Cfg>(p, tile, acc, {smem.staging(warpgroup), 1 + warpgroup});
        if constexpr (!Cfg::kWide) cursor.skip(steps);
        turn_parity ^= 1;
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
            barrier_init(smem.filled(s), 1 + (kThreadsCopy<Cfg> ? kWarpgroupThreads : 0));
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
        multiply_and_store<Cfg>(p, smem, warpgroup);
    }
    // A block's barriers must outlive its partner's last arrival.
    if constexpr (Cfg::kPaired) sync_cluster();
}
