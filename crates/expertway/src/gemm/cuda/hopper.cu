// The persistent grouped GEMM for sm_90a. One warpgroup loads and two multiply, in one of two ways:
//
// - With few rows, they take turns, a whole tile each, so that one's epilogue hides behind the other's main loop.
// - With many (`kPaired`), they multiply the same rows by a tile of weights each. Two blocks form a cluster that splits
//   the rows and shares the weights. This reads the least from L2, and under the GPU's power limit that decides speed.
//
// filled[s]:  loader -> math, once stage s has landed.
// drained[s]: math -> every loader of the cluster, once WGMMA has read it.
// turn[g]:    the other math warpgroup -> warpgroup g, once it has issued its tile's last product.
#include "gemm/cuda/epilogue.cuh"
#include "ptx/barrier.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 kMathWarpgroups = 2;
constexpr u32 kWarpgroupWarps = kWarpgroupThreads / kWarpLanes;

template <class Cfg>
struct Smem {
    static constexpr u32 kStaging = Cfg::kStages * kStageBytes<Cfg>;
    static constexpr u32 kBarriers = kStaging + kMathWarpgroups * kStagingBytes;
    static_assert(kBarriers + (2 * Cfg::kStages + kMathWarpgroups) * 8 == Cfg::kSmemBytes,
                  "plan and kernel disagree on shared memory");
    u32 base;

    EW_DEVICE u32 stage(u32 s) const { return base + s * kStageBytes<Cfg>; }
    EW_DEVICE u32 staging(u32 warpgroup) const { return base + kStaging + warpgroup * kStagingBytes; }
    EW_DEVICE u32 filled(u32 s) const { return base + kBarriers + s * 8; }
    EW_DEVICE u32 drained(u32 s) const { return filled(Cfg::kStages + s); }
    EW_DEVICE u32 turn(u32 warpgroup) const { return filled(2 * Cfg::kStages + warpgroup); }
};

// A place in the ring of stages.
template <class Cfg>
struct Cursor {
    u32 stage = 0;
    u32 parity = 0;

    EW_DEVICE void next() {
        if (++stage == Cfg::kStages) stage = 0, parity ^= 1;
    }
    EW_DEVICE void skip(u32 steps) {
        parity ^= (stage + steps) / Cfg::kStages % 2;
        stage = (stage + steps) % Cfg::kStages;
    }
};

// The tiles of this block. A cluster takes the schedule's tiles, and splits the rows of each.
template <class Cfg>
struct Work {
    static constexpr u32 kBlocks = Cfg::kPaired ? 2 : 1, kRows = Cfg::kTileRows * kBlocks;
    u32 index;
    Band band;

    EW_DEVICE Work(const Schedule& schedule, u32 skipped) : index(blockIdx.x / kBlocks) { advance(schedule, skipped); }

    EW_DEVICE void advance(const Schedule& schedule, u32 tiles) {
        index += tiles * (gridDim.x / kBlocks);
        band = schedule.band<kRows>(index);
    }

    // The shuffle tells the compiler that a branch on this cannot diverge.
    EW_DEVICE bool remains() const { return __shfl_sync(kAllLanes, band.rows, 0); }

    static EW_DEVICE u32 rank() { return blockIdx.x % kBlocks; }

    EW_DEVICE Tile tile(const Schedule& schedule) const {
        Tile tile = schedule.tile<kRows>(index, band);
        tile.feature_tile *= kWeightTiles<Cfg>;
        // A single step of rows cannot be split: both blocks compute it, and store the same bits.
        if (Cfg::kPaired && tile.rows > kRowStep) {
            const u32 half = divide_up(tile.rows, 2 * kRowStep) * kRowStep;
            tile.first_row += rank() * half;
            tile.rows = rank() ? tile.rows - half : half;
        }
        return tile;
    }
};

// Starts the tensor copies of one step. One thread calls this.
template <class Cfg>
EW_DEVICE void copy_boxes(const GemmParams& p, const Tile& tile, u32 step, u32 stage, u32 filled) {
    const u32 input = step * kStepInputs, row_boxes = Cfg::kGather ? 0 : divide_up(tile.rows, Cfg::kBoxRows);
    barrier_arrive_expecting(filled, kRowsOffset<Cfg> + row_boxes * Cfg::kBoxRows * kLineBytes);
#pragma unroll
    for (u32 i = 0; i < 2; ++i) {
        const u32 block = i * Work<Cfg>::kBlocks + Work<Cfg>::rank();
        const u32 output = first_output<Cfg>(p, tile.feature_tile + block / 2, block % 2);
        const auto copy = Cfg::kPaired ? copy_box_to_pair : copy_box;
        copy(stage + block * kBlockBytes, p.weights_map, Cfg::kTransposed ? output : input,
             Cfg::kTransposed ? input : output, tile.group, filled, tile.sole_reader ? evict_first() : evict_normal());
    }
#pragma unroll
    for (u32 row = 0; row < Cfg::kTileRows; row += Cfg::kBoxRows) {
        if (Cfg::kGather || row >= tile.rows) break;
        copy_box(stage + kRowsOffset<Cfg> + row * kLineBytes, p.rows_map, input, tile.first_row + row, 0, filled,
                 evict_normal());
    }
}

// TMA cannot gather on this architecture, so gathered rows take the whole warpgroup. Otherwise one warp does it all.
template <class Cfg>
EW_DEVICE void load_tiles(const GemmParams& p, Smem<Cfg> smem) {
    const bool leads = warp_index() % kWarpgroupWarps == 0;
    if (!Cfg::kGather && !leads) return;
    const u32 steps = divide_up(p.inputs, kStepInputs);
    Cursor<Cfg> cursor;
    for (Work<Cfg> work(p.schedule, 0); work.remains();) {
        const Tile tile = work.tile(p.schedule);
        work.advance(p.schedule, 1);
        const RowCopier<Cfg> rows(p, tile);
#pragma unroll 1
        for (u32 step = 0; step < steps; ++step, cursor.next()) {
            barrier_wait(smem.drained(cursor.stage), cursor.parity ^ 1);
            if (leads && elect_lane()) {
                copy_boxes<Cfg>(p, tile, step, smem.stage(cursor.stage), smem.filled(cursor.stage));
            }
            if constexpr (Cfg::kGather) {
                rows.copy(p, smem.stage(cursor.stage), step);
                barrier_arrive_after_copies(smem.filled(cursor.stage));
            }
        }
    }
    if constexpr (Cfg::kGather) {
        close_copy_group();
        wait_for_copies<0>();
    }
}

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
    constexpr u32 kRowAdvance = 16 * 2, kWeightAdvance = Cfg::kTransposed ? 16 * kLineBytes : kRowAdvance;
    // Accumulators that start undefined, or a loop that might not run, make CUDA 12 compilers serialise the products.
#pragma unroll
    for (u32 i = 0; i < kWidth; ++i) acc[i % 2][i / 2] = 0.0f;
    pin_accumulators<kWidth / 2>(acc[0]);
    pin_accumulators<kWidth / 2>(acc[1]);
    __builtin_assume(steps > 0);
    u32 in_use = 0;
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step, cursor.next()) {
        const u64 rows = swizzled_operand(smem.stage(cursor.stage) + kRowsOffset<Cfg>);
        const u64 weights =
            swizzled_operand(smem.stage(cursor.stage) + warpgroup % kWeightTiles<Cfg> * kWeightTileBytes);
        barrier_wait(smem.filled(cursor.stage), cursor.parity);
        if constexpr (Cfg::kGather) fence_shared_for_async_reads();
        wgmma_begin();
#pragma unroll
        for (u32 k = 0; k < kStepInputs / 16; ++k) {
#pragma unroll
            for (u32 block = 0; block < 2; ++block) {
                wgmma<typename Cfg::Element, kWidth, Cfg::kTransposed>(
                    acc[block], weights + (block * kBlockBytes + k * kWeightAdvance) / 16, rows + k * kRowAdvance / 16);
            }
        }
        wgmma_close_group();
        if (!Cfg::kPaired && lane_index() == 0 && step + 1 == steps) barrier_arrive(smem.turn(warpgroup ^ 1));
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
    const u32 steps = divide_up(p.inputs, kStepInputs);
    Cursor<Cfg> cursor;
    constexpr u32 kTurns = Cfg::kPaired ? 1 : kMathWarpgroups;
    cursor.skip(warpgroup % kTurns * steps);
    u32 turn_parity = warpgroup ^ 1;
    for (Work<Cfg> work(p.schedule, warpgroup % kTurns); work.remains(); work.advance(p.schedule, kTurns)) {
        Tile tile = work.tile(p.schedule);
        tile.feature_tile += warpgroup % kWeightTiles<Cfg>;
        float acc[2][Cfg::kTileRows / 2];
        if constexpr (!Cfg::kPaired) barrier_wait(smem.turn(warpgroup), turn_parity);
        with_width<Cfg::kTileRows, kRowStep>(__shfl_sync(kAllLanes, tile.rows, 0), [&](auto width) {
            multiply<Cfg, decltype(width)::value>(acc, smem, cursor, steps, warpgroup);
        });
        store_tile<Cfg>(p, tile, acc, smem.staging(warpgroup), 1 + warpgroup);
        if constexpr (!Cfg::kPaired) cursor.skip(steps);
        turn_parity ^= 1;
    }
}

template <class Cfg>
EW_DEVICE void hopper_gemm(const GemmParams& p) {
    extern __shared__ __align__(1024) u8 memory[];
    const Smem<Cfg> smem = {shared_address(memory)};
    if (threadIdx.x == 0) {
        prefetch_tensor_map(p.weights_map);
        if (!Cfg::kGather) prefetch_tensor_map(p.rows_map);
        for (u32 s = 0; s < Cfg::kStages; ++s) {
            barrier_init(smem.filled(s), 1 + (Cfg::kGather ? kWarpgroupThreads : 0));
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
