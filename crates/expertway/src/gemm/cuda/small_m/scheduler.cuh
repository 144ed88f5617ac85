// Which tile a block of the small-M kernel takes. One that has none gets no rows.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"

// A table for taller tiles serves too: each of its entries then stands for several.
EW_DEVICE SmallTile tile_of_table(const Schedule& schedule) {
    const TileTable& table = schedule.table;
    const u32 parts = table.tile_rows / kSmallTileM, entry = blockIdx.x / schedule.n_tiles / parts;
    const SwizzleGroup swizzle =
        table.swizzle_groups ? table.read(entry) : swizzle_group_of(entry, table.tile_rows, {0, 0, schedule.rows, 0});
    const u32 row_tiles = max(divide_up(swizzle.rows, kSmallTileM), 1u);
    const u32 within = blockIdx.x - swizzle.first_tile * parts * schedule.n_tiles;
    const u32 first = within % row_tiles * kSmallTileM, n_tile = within / row_tiles;
    const u32 rows = n_tile < schedule.n_tiles ? min(swizzle.rows - first, kSmallTileM) : 0;
    return {{swizzle.group, swizzle.first_row + first, rows, n_tile, row_tiles == 1}};
}

// With a lane for each slot, a warp sorts them itself, as `sort_slots` would. Each slot has blocks, which take a tile
// if that slot's row starts one.
EW_DEVICE SmallTile tile_of_slots(const GemmParams& p) {
    const Slots& slots = p.small_m.slots;
    const u32 lane = lane_index(), slot = blockIdx.x / p.schedule.n_tiles;
    const u32 n_tile = blockIdx.x % p.schedule.n_tiles;
    const i64 id = lane < slots.count ? slots.ids.integer<true>(lane) : -1;
    const int expert = slots.expert_map.expert<true>(id, slots.groups);
    const u32 own = expert >= 0 ? expert : slots.groups;
    const u32 group = __shfl_sync(kAllLanes, own, slot), same = __ballot_sync(kAllLanes, own == group);
    const u32 rank = __popc(same & ((1u << slot) - 1)), row = __popc(__ballot_sync(kAllLanes, own < group)) + rank;
    const bool is_used = group < slots.groups;
    if (slots.rows && n_tile == 0 && threadIdx.x == slot) slots.rows[slot] = is_used ? static_cast<int>(row) : expert;
    u32 rest = same >> slot << slot;
    const u32 rows = is_used && rank % kSmallTileM == 0 ? min(__popc(rest), kSmallTileM) : 0;
#pragma unroll
    for (u32 i = 1; i < kSmallTileM; ++i) rest = i <= lane / 4 && i < rows ? rest & (rest - 1) : rest;
    return {{group, row, rows, n_tile, __popc(same) <= kSmallTileM}, (__ffs(rest) - 1) / slots.top_k};
}
