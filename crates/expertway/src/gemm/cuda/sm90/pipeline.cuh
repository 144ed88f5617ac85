// What the roles of the sm90 kernel share: its shared memory, the ring of stages, and the order of its tiles.
#pragma once
#include "gemm/cuda/common/epilogue.cuh"
#include "ptx/barrier.cuh"

constexpr u32 kMathWarpgroups = 2;
constexpr u32 kWarpgroupWarps = kWarpgroupThreads / kWarpLanes;
// The rows that a warpgroup takes of an unswapped tile.
constexpr u32 kWarpgroupRows = 64;

template <class Cfg>
constexpr bool kSwapAB = !kIsFp8<Cfg> || kIsWgrad<Cfg> || kIsPacked<Cfg>;

// Whether the producer's threads copy the rows, and whether they copy anything. TMA does the rest.
template <class Cfg>
constexpr bool kThreadsCopyRows = Cfg::kGathers || kIsWgrad16<Cfg>;
template <class Cfg>
constexpr bool kThreadsCopy = kThreadsCopyRows<Cfg> || kGroupBytes<Cfg> || kIsFp8<Cfg>;

// Whether the epilogue may read what it replaces. Of two blocks that have the same tile, only one may then store it.
template <class Cfg>
constexpr bool kReadsResult = kIsWgrad<Cfg> || Cfg::kOutput == Output::kActivationGradient;

// The lines of weights that share a scale in a stage. A wgrad has one for each, and otherwise sixteen share one.
template <class Cfg>
constexpr u32 kScaleLines = kIsWgrad<Cfg> ? 1 : 16;

template <class Cfg>
struct Smem {
    static constexpr u32 kStaging = Cfg::kStages * kStageBytes<Cfg>;
    static constexpr u32 kScales = kStaging + kMathWarpgroups * kStagingBytes<Cfg>;
    static constexpr u32 kScaleBytes = kIsFp8<Cfg> ? (Cfg::kTileM + (kIsPacked<Cfg> ? 0 : Cfg::kTileN)) * 4 : 0;
    static constexpr u32 kTasks = kScales + Cfg::kStages * kScaleBytes;
    static constexpr u32 kClaims = kTasks + Cfg::kStages * 16;
    static constexpr u32 kBarriers = kClaims + Cfg::kStages * 8;
    static_assert(kBarriers + 2 * Cfg::kStages * 8 == Cfg::kSmemBytes, "plan and kernel disagree on shared memory");
    u32 base;

    EW_DEVICE u32 stage(u32 s) const { return base + s * kStageBytes<Cfg>; }
    EW_DEVICE u32 staging(u32 warpgroup) const { return base + kStaging + warpgroup * kStagingBytes<Cfg>; }
    // With `swap_ab`, the four of each sixteen rows that a thread accumulates lie together.
    EW_DEVICE u32 row_scales(u32 s) const { return base + kScales + s * kScaleBytes; }
    EW_DEVICE u32 weight_scales(u32 s) const { return row_scales(s) + Cfg::kTileM * 4; }
    EW_DEVICE u32 task(u32 s) const { return base + kTasks + s * 16; }
    EW_DEVICE u32 claim(u32 place) const { return base + kClaims + place * 4; }
    EW_DEVICE u32 full(u32 s) const { return base + kBarriers + s * 8; }
    EW_DEVICE u32 empty(u32 s) const { return full(Cfg::kStages + s); }
};

// A place in the ring of stages.
template <class Cfg>
struct PipelineState {
    u32 stage = 0;
    u32 phase = 0;

    EW_DEVICE void next() {
        if (++stage == Cfg::kStages) stage = 0, phase ^= 1;
    }
};

// The tiles of this block. A cluster takes the schedule's tiles, and splits the rows of each.
template <class Cfg>
struct TileScheduler {
    static constexpr u32 kBlocks = Cfg::kCluster ? 2 : 1, kRows = Cfg::kTileM * kBlocks;
    u32 index;
    SwizzleGroup swizzle;

    EW_DEVICE TileScheduler(const GemmParams& p) {
        move_to(p.schedule, (p.overlap.first_block + blockIdx.x) / kBlocks);
    }

    EW_DEVICE void move_to(const Schedule& schedule, u32 tile) {
        index = tile;
        swizzle = schedule.swizzle_group<kIsWgrad<Cfg>>(index, kRows);
    }

    // The shuffle tells the compiler that a branch on this cannot diverge.
    EW_DEVICE bool remains() const { return __shfl_sync(kAllLanes, swizzle.rows, 0); }

    static EW_DEVICE u32 rank() { return blockIdx.x % kBlocks; }

    EW_DEVICE Tile tile(const Schedule& schedule) const {
        Tile tile = schedule.tile(index, swizzle, kRows, !kSwapAB<Cfg> ? kRows : kRowStep);
        tile.n_tile *= kWeightTiles<Cfg>;
        if constexpr (!Cfg::kCluster) return tile;
        tile.is_repeat = kReadsResult<Cfg> && rank() && tile.rows <= kRowStep;
        return half_of(tile, rank(), !kSwapAB<Cfg> ? kWarpgroupRows : kRowStep);
    }
};

// A tile, as the producer hands it to the math warpgroups along with its first stage. Working it out
// for themselves would keep the tensor cores waiting.
struct Task {
    Tile tile;
    u32 k_blocks;
    bool is_late;    // as `overlap.cuh` has it
    bool publishes;  // whether the math warps are to say that they have reached its swizzle group
};

// Every loading warp calls this before it arrives at the stage's barrier.
template <class Cfg>
EW_DEVICE void post_task(Smem<Cfg> smem, const PipelineState<Cfg>& state, const Task& task) {
    const Tile& tile = task.tile;
    const u32 flags = task.is_late << 15 | tile.is_repeat << 14 | task.publishes << 13;
    barrier_wait(smem.empty(state.stage), state.phase ^ 1);
    if (threadIdx.x % kWarpgroupThreads == 0) {
        store_shared(smem.task(state.stage),
                     {tile.group << 16 | flags | tile.rows, tile.first_row, tile.n_tile, task.k_blocks});
    }
    __syncwarp();
}

// The shuffles tell the compiler that the task is the same across the warp.
template <class Cfg>
EW_DEVICE Task take_task(Smem<Cfg> smem, const PipelineState<Cfg>& state) {
    barrier_wait(smem.full(state.stage), state.phase);
    const uint4 words = load_shared(smem.task(state.stage));
    const auto uniform = [](u32 word) { return __shfl_sync(kAllLanes, word, 0); };
    const u32 first = uniform(words.x);
    Tile tile = {first >> 16, uniform(words.y), first & 0x1fff, uniform(words.z)};
    tile.is_repeat = first >> 14 & 1;
    return {tile, uniform(words.w), (first & 0x8000) != 0, (first & 0x2000) != 0};
}

// Lets WGMMA read the rows of a stage that the calling thread has waited for. It is slow enough to be worth hiding.
template <class Cfg>
EW_DEVICE void fence_rows_for_wgmma() {
    if constexpr (kThreadsCopyRows<Cfg>) fence_shared_for_async_reads();
}

// Tells every producer that writes to this block that the calling warp has finished with a stage.
template <class Cfg>
EW_DEVICE void release(u32 empty) {
    if constexpr (!Cfg::kCluster) {
        if (lane_index() == 0) barrier_arrive(empty);
    } else {
        if (lane_index() < TileScheduler<Cfg>::kBlocks) barrier_arrive_in_block(empty, lane_index());
    }
}
