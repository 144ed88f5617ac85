// The sm90 kernel's producer warpgroup.
#pragma once
#include "gemm/cuda/sm90/dynamic_scheduler.cuh"
#include "gemm/cuda/sm90/overlap.cuh"
#include "gemm/cuda/common/codes.cuh"
#include "gemm/cuda/common/rows.cuh"

// A warp's share of a tile's tensor copies. One warp that started them all could not keep up with the shortest
// k-blocks.
template <class Cfg>
struct BoxCopier {
    static constexpr u32 kBlocks = TileScheduler<Cfg>::kBlocks, kBoxBytes = kSliceN * kCodeBytes<Cfg>;
    static constexpr u32 kWeightBoxes = 2 * kWeightTiles<Cfg> / kBlocks, kRowStride = kWarpgroupWarps * Cfg::kBoxRows;
    u32 warp, output, first_row, bytes;
    u64 policy;

    EW_DEVICE BoxCopier(const GemmParams& p, const Tile& tile) : warp(warp_index() % kWarpgroupWarps) {
        output = first_output<Cfg>(p, tile.n_tile + block() / 2, block() % 2);
        first_row = (kWarpgroupWarps - 1 - warp) * Cfg::kBoxRows;
        const u32 row_boxes = kThreadsCopyRows<Cfg> ? 0 : (tile.rows + kRowStride - 1 - first_row) / kRowStride;
        // In a cluster, as many bytes of weights come from the same warp of the other block.
        bytes = (warp < kWeightBoxes ? kBlocks * kBoxBytes : 0) + row_boxes * Cfg::kBoxRows * kLineBytes;
        policy = weight_policy(p, tile.sole_reader, kIsPacked<Cfg>);
    }

    // Past the end of the inputs, a copy gives zeros.
    static EW_DEVICE u32 input(const GemmParams& p, const Extent<Cfg>& extent, u32 k_block) {
        return kIsWgrad<Cfg> && kIsFp8<Cfg> && !extent.count ? p.k + kScaleK : extent.start(k_block);
    }

    // Where this warp's box of weights lies in their map.
    EW_DEVICE uint3 corner(const GemmParams& p, const Tile& tile, const Extent<Cfg>& extent, u32 k_block) const {
        const u32 first = input(p, extent, k_block);
        // `gemm/cuda/wgrad.rs` explains this map.
        if (kIsWgrad16<Cfg>) return {output, -extent.missing(k_block), first};
        if (kIsPacked<Cfg>)
            return {k_block * (kStripOutputs * kCodeBytes<Cfg> / 4), output / kStripOutputs, tile.group};
        return {Cfg::kTransposed ? output : first, Cfg::kTransposed ? first : output, kIsWgrad<Cfg> ? 0 : tile.group};
    }

    // One lane calls this.
    EW_DEVICE void copy(const GemmParams& p, const Tile& tile, const Extent<Cfg>& extent, u32 k_block, u32 stage,
                        u32 full) const {
        barrier_arrive_expecting(full, bytes);
        if (warp < kWeightBoxes) {
            const auto start = Cfg::kCluster ? copy_box_to_pair : copy_box;
            start(stage + block() * kBoxBytes, p.weights_map, corner(p, tile, extent, k_block), full, policy);
        }
#pragma unroll
        for (u32 i = 0; i < divide_up(Cfg::kTileM, kRowStride); ++i) {
            const u32 row = first_row + i * kRowStride;
            if (kThreadsCopyRows<Cfg> || row >= tile.rows) break;
            copy_box(stage + kRowsOffset<Cfg> + row * kLineBytes, p.rows_map,
                     {input(p, extent, k_block), tile.first_row + row, 0}, full, evict_normal());
        }
    }

    EW_DEVICE u32 block() const { return warp * kBlocks + TileScheduler<Cfg>::rank(); }
};

// Each thread copies the scale of one row, and those of the weights that have its number, unless they are packed.
template <class Cfg>
struct ScaleCopier {
    static constexpr u32 kWeightScales = Cfg::kTileN / kScaleLines<Cfg>;
    static constexpr u32 kRounds = divide_up(kWeightScales, kWarpgroupThreads);
    const float *row_source, *weight_source[kRounds];
    const float *row_scale, *weight_scale[kRounds];  // of this k-block

    EW_DEVICE ScaleCopier(const GemmParams& p, const Tile& tile) {
        if constexpr (!kIsFp8<Cfg>) return;
        const u32 row = tile.first_row + min(thread(), tile.rows - 1);
        row_source = Cfg::kGathers ? p.x.scales.of_row(tile.group, p.x.gather[row]) : p.x.scales.of_row(row);
#pragma unroll
        for (u32 i = 0; i < kRounds && !kIsPacked<Cfg>; ++i) {
            weight_source[i] = p.weights.scales.of_output(
                tile.group, output_of_line(p, tile, (i * kWarpgroupThreads + thread()) * kScaleLines<Cfg>));
        }
    }

    static EW_DEVICE u32 output_of_line(const GemmParams& p, const Tile& tile, u32 line) {
        const u32 block = line / kSliceN;
        return min(first_output<Cfg>(p, tile.n_tile + block / 2, block % 2) + line % kSliceN, p.n - 1);
    }

    static EW_DEVICE bool exists(const GemmParams& p, const Extent<Cfg>& extent, u32 k_block) {
        return !kIsWgrad<Cfg> || (extent.count && extent.start(k_block) < p.k);
    }

    EW_DEVICE void prepare(const GemmParams& p, const Extent<Cfg>& extent, u32 k_block) {
        const u32 block = exists(p, extent, k_block) ? extent.start(k_block) / kScaleK : 0;
        pin_pointer(row_scale = row_source + block * p.x.scales.k_block_stride);
#pragma unroll
        for (u32 i = 0; i < kRounds && !kIsPacked<Cfg>; ++i)
            pin_pointer(weight_scale[i] = weight_source[i] + block * p.weights.scales.k_block_stride);
    }

    // Scales by channel come once, with the last k-block.
    EW_DEVICE void copy(const GemmParams& p, const Tile& tile, const Extent<Cfg>& extent, u32 k_block, Smem<Cfg> smem,
                        u32 stage) const {
        const u32 row = thread();
        const u32 place = !kSwapAB<Cfg> ? row : row / kRowStep * kRowStep + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
        if (row < Cfg::kTileM)
            copy_word_async(smem.row_scales(stage) + place * 4, row_scale, exists(p, extent, k_block));
        if (!kSwapAB<Cfg> && p.channel_scales) {
            if (k_block + 1 < extent.k_blocks()) return;
            const float* scales = p.weights.scales.data + tile.group * p.weights.scales.group_stride;
#pragma unroll 1
            for (u32 line = thread(); line < Cfg::kTileN; line += kWarpgroupThreads) {
                copy_word_async(smem.weight_scales(stage) + line * 4,
                                scales + output_of_line(p, tile, line) * p.weights.scales.line_stride, true);
            }
            return;
        }
#pragma unroll
        for (u32 i = 0; i < kRounds && !kIsPacked<Cfg>; ++i) {
            const u32 index = i * kWarpgroupThreads + thread();
            if (index >= kWeightScales) break;
            copy_word_async(smem.weight_scales(stage) + index * 4, weight_scale[i], exists(p, extent, k_block));
        }
    }

    static EW_DEVICE u32 thread() { return threadIdx.x % kWarpgroupThreads; }
};

// TMA cannot gather on this architecture, so threads copy gathered rows and scales.
template <class Cfg>
EW_DEVICE void load_tiles(const GemmParams& p, Smem<Cfg> smem) {
    PipelineState<Cfg> state;
    bool late = false, publishes = false;
    for (TileScheduler<Cfg> work(p); work.remains();) {
        const Tile tile = work.tile(p.schedule);
        if (!Cfg::kGathers && !late && is_late(p, work.swizzle)) await_late_rows(p);
        late = is_late(p, work.swizzle);
        if constexpr (Cfg::kGathers && !kIsWgrad<Cfg>) await_arrival(p, tile);
        const Extent<Cfg> extent(p, tile.group);
        ScaleCopier<Cfg> scales(p, tile);
        const BoxCopier<Cfg> boxes(p, tile);
        GroupCopier<Cfg> groups(p, tile);
        RowCopier<Cfg> rows(p, tile);
        DynamicScheduler<Cfg> dynamic;
        post_task(smem, state, {tile, extent.k_blocks(), late, publishes});
#pragma unroll 1
        for (u32 k_block = 0; k_block < extent.k_blocks(); ++k_block, state.next()) {
            if constexpr (kThreadsCopyRows<Cfg>) rows.prepare(p, extent, k_block);
            if constexpr (kIsFp8<Cfg>) scales.prepare(p, extent, k_block);
            barrier_wait(smem.empty(state.stage), state.phase ^ 1);
            if (elect_lane()) boxes.copy(p, tile, extent, k_block, smem.stage(state.stage), smem.full(state.stage));
            __syncwarp();
            if constexpr (kThreadsCopyRows<Cfg>) rows.copy(smem.stage(state.stage));
            if constexpr (kIsFp8<Cfg>) scales.copy(p, tile, extent, k_block, smem, state.stage);
            if constexpr (kGroupBytes<Cfg> > 0) groups.copy(p, smem.stage(state.stage), k_block);
            if constexpr (kThreadsCopy<Cfg>) barrier_arrive_after_copies(smem.full(state.stage));
            dynamic.at_k_block(p.schedule, k_block, extent.k_blocks());
        }
        const u32 first_row = work.swizzle.first_row;
        work.move_to(p.schedule, dynamic.next(p, smem, state, work.index));
        if constexpr (Cfg::kScatters) publishes = p.overlap.reached && work.swizzle.first_row != first_row;
    }
    // An empty stage, whose task has no rows, ends the work.
    post_task(smem, state, {});
    if (lane_index() == 0) barrier_arrive(smem.full(state.stage));
    if constexpr (kThreadsCopy<Cfg>) {
        barrier_arrive(smem.full(state.stage));
        close_copy_group();
        wait_for_copies<0>();
    }
    follow_previous_kernel();
}
