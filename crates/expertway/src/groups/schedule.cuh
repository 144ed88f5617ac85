// How the rows of all groups are cut into tiles, and the order in which blocks take them.
//
// A group's row tiles form swizzle groups of a few each. Work goes through one swizzle group after another, along M
// first within each, so the blocks that run together share weights and rows in L2. A swizzle group's rows are spread
// evenly over its tiles in steps of `kRowStep`, and a tile costs only as many steps as it holds.
#pragma once
#include "groups/scan.cuh"

constexpr u32 kRowStep = 16;
constexpr u32 kDenseSwizzleTiles = 16;

struct alignas(16) SwizzleGroup {
    u32 group;
    u32 first_row;
    u32 rows;        // 0 past the last swizzle group
    u32 first_tile;  // the row tiles of all earlier swizzle groups
};

// The swizzle group that holds the row tile `tile` of a group. Each one reads the weights anew, so a short
// remainder joins the last.
EW_DEVICE SwizzleGroup swizzle_group_of(u32 tile, u32 tile_rows, const SwizzleGroup& group,
                                        u32 swizzle_tiles = kDenseSwizzleTiles) {
    const u32 last =
        (max(divide_up(group.rows, tile_rows), swizzle_tiles) - divide_up(swizzle_tiles, 2)) / swizzle_tiles;
    const u32 index = min(tile / swizzle_tiles, last);
    const u32 skipped_tiles = index * swizzle_tiles, skipped_rows = skipped_tiles * tile_rows;
    const u32 rows = index == last ? group.rows - skipped_rows : swizzle_tiles * tile_rows;
    return {group.group, group.first_row + skipped_rows, rows, group.first_tile + skipped_tiles};
}

// One entry for each row tile, holding its swizzle group. Row counts stay on the device, so `entries` is an upper
// bound.
struct EW_REPR_C TileTable {
    SwizzleGroup* swizzle_groups;
    u32* counters;  // two for the GEMMs' claims, then one for each entry, for their overlap; cleared with the table
    u32 entries;
    u32 tile_rows;
    u32 swizzle_tiles;

    // From L2, for a kernel that starts early.
    EW_DEVICE SwizzleGroup read(u32 entry) const {
        const uint4 words = __ldcg(reinterpret_cast<const uint4*>(swizzle_groups + entry));
        return {words.x, words.y, words.z, words.w};
    }
};

// Fills the table from the results of `scan_groups`. The whole grid calls this. With a `capacity`, groups start that
// many rows apart.
EW_DEVICE void write_tile_table(const TileTable& table, const u32* first_row, const u32* first_tile, u32 groups,
                                u32 capacity = 0) {
    if (table.counters && blockIdx.x == 0 && threadIdx.x < 2) table.counters[threadIdx.x] = 0;
    for (u32 tile = blockIdx.x * blockDim.x + threadIdx.x; tile < table.entries; tile += gridDim.x * blockDim.x) {
        SwizzleGroup swizzle = {};
        if (tile < first_tile[groups]) {
            const u32 group = group_of(tile, first_tile, groups);
            const SwizzleGroup whole = {group, capacity ? group * capacity : first_row[group],
                                        first_row[group + 1] - first_row[group], first_tile[group]};
            swizzle = swizzle_group_of(tile - whole.first_tile, table.tile_rows, whole, table.swizzle_tiles);
        }
        table.swizzle_groups[tile] = swizzle;
        if (table.counters) table.counters[2 + tile] = 0;
    }
}

// A row tile against one tile of its group's weights.
struct Tile {
    u32 group;
    u32 first_row;
    u32 rows;
    u32 n_tile;
    bool sole_reader;  // no other tile of the swizzle group reads these weights
    u32 row_tile;      // its entry in the table
    bool is_repeat;    // the other block of the cluster has the same rows, and stores them
};

// The first or the `second` half of a tile's rows. A single `step` cannot be split: both halves have it, and store the
// same bits.
EW_DEVICE Tile half_of(Tile tile, bool second, u32 step) {
    if (tile.rows <= step) return tile;
    const u32 half = divide_up(tile.rows, 2 * step) * step;
    tile.first_row += second * half;
    tile.rows = second ? tile.rows - half : half;
    return tile;
}

// Numbers the tiles of one GEMM. Block `b` takes tiles `b`, `b + gridDim.x` and so on, until a swizzle group has no
// rows. On Hopper it instead claims them by `tile_counter`, if there is one, though usually not its first.
struct EW_REPR_C Schedule {
    TileTable table;  // with no `swizzle_groups`, each of `dense_groups` groups has all the rows
    u32* tile_counter;
    u32 rows;
    u32 n_tiles;
    u32 dense_groups;

    template <bool kManyDense>
    EW_DEVICE SwizzleGroup swizzle_group(u32 work, u32 tile_rows) const {
        const u32 row_tile = work / n_tiles;
        if constexpr (kManyDense) {
            const u32 group = row_tile / table.entries, first_tile = group * table.entries;
            return group < dense_groups
                       ? swizzle_group_of(row_tile - first_tile, tile_rows, {group, 0, rows, first_tile})
                       : SwizzleGroup{};
        } else {
            if (row_tile >= table.entries) return {};
            return table.swizzle_groups ? table.read(row_tile) : swizzle_group_of(row_tile, tile_rows, {0, 0, rows, 0});
        }
    }

    // All of a swizzle group's tiles but the last have a multiple of `step` rows.
    EW_DEVICE Tile tile(u32 work, const SwizzleGroup& swizzle, u32 tile_rows, u32 step = kRowStep) const {
        const u32 row_tiles = divide_up(swizzle.rows, tile_rows), steps = divide_up(swizzle.rows, step);
        const u32 within = work - swizzle.first_tile * n_tiles, row_tile = within % row_tiles;
        const auto start = [&](u32 tile) { return (step == tile_rows ? tile : steps * tile / row_tiles) * step; };
        const u32 begin = start(row_tile), end = min(start(row_tile + 1), swizzle.rows);
        return {swizzle.group,  swizzle.first_row + begin,    end - begin, within / row_tiles,
                row_tiles == 1, swizzle.first_tile + row_tile};
    }
};
