// Which tile a block of the thin kernel takes. One that has none gets no rows.
#pragma once
#include "gemm/cuda/small_m/tile.cuh"
#include "permute/cuda/slots.cuh"

// A table for taller tiles serves too: each of its entries then stands for several.
EW_DEVICE ThinTile tile_of_bands(const Schedule& schedule) {
    const BandTable& table = schedule.table;
    const u32 parts = table.tile_rows / kThinRows, entry = blockIdx.x / schedule.feature_tiles / parts;
    const Band band = table.bands ? table.read(entry) : band_of(entry, table.tile_rows, {0, 0, schedule.rows, 0});
    const u32 row_tiles = max(divide_up(band.rows, kThinRows), 1u);
    const u32 within = blockIdx.x - band.first_tile * parts * schedule.feature_tiles;
    const u32 first = within % row_tiles * kThinRows, feature_tile = within / row_tiles;
    const u32 rows = feature_tile < schedule.feature_tiles ? min(band.rows - first, kThinRows) : 0;
    return {{band.group, band.first_row + first, rows, feature_tile, row_tiles == 1}};
}

// With a lane for each slot, a warp sorts them itself, as `sort_slots` would. Each slot has blocks, which take a tile
// if that slot's row starts one.
EW_DEVICE ThinTile tile_of_slots(const GemmParams& p) {
    const Slots& slots = p.slots;
    const u32 lane = lane_index(), slot = blockIdx.x / p.schedule.feature_tiles;
    const u32 feature_tile = blockIdx.x % p.schedule.feature_tiles;
    const i64 id = lane < slots.count ? slots.ids.integer<true>(lane) : -1;
    const u32 own = id >= 0 && id < slots.groups ? static_cast<u32>(id) : slots.groups;
    const u32 group = __shfl_sync(kAllLanes, own, slot), same = __ballot_sync(kAllLanes, own == group);
    const u32 rank = __popc(same & ((1u << slot) - 1)), row = __popc(__ballot_sync(kAllLanes, own < group)) + rank;
    const bool is_used = group < slots.groups;
    if (slots.rows && feature_tile == 0 && threadIdx.x == slot) {
        slots.rows[slot] = is_used ? static_cast<int>(row) : expert_of_id(id, slots.groups);
    }
    u32 rest = same >> slot << slot;
    const u32 rows = is_used && rank % kThinRows == 0 ? min(__popc(rest), kThinRows) : 0;
#pragma unroll
    for (u32 i = 1; i < kThinRows; ++i) rest = i <= lane / 4 && i < rows ? rest & (rest - 1) : rest;
    return {{group, row, rows, feature_tile, __popc(same) <= kThinRows}, (__ffs(rest) - 1) / slots.top_k};
}
