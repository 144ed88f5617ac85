// How the rows of all groups are cut into tiles, and the order in which blocks take them.
//
// A group's rows are cut into bands of a few row tiles. Work goes band by band, and within a band row tile first,
// so the blocks that run together share weights and rows in L2. A band's rows are spread evenly over its tiles
// in steps of `kRowStep`, and a tile costs only as many steps as it holds.
#pragma once
#include "groups/scan.cuh"

constexpr u32 kRowStep = 16;
constexpr u32 kDenseBandTiles = 16;

struct alignas(16) Band {
    u32 group;
    u32 first_row;
    u32 rows;        // 0 past the last band
    u32 first_tile;  // the row tiles of all earlier bands
};

// The band that holds the row tile `tile` of a group. Each band reads the weights anew, so the last takes in a short
// rest.
EW_DEVICE Band band_of(u32 tile, u32 tile_rows, const Band& group, u32 band_tiles = kDenseBandTiles) {
    const u32 last = (max(divide_up(group.rows, tile_rows), band_tiles) - divide_up(band_tiles, 2)) / band_tiles;
    const u32 band = min(tile / band_tiles, last);
    const u32 skipped_tiles = band * band_tiles, skipped_rows = skipped_tiles * tile_rows;
    const u32 rows = band == last ? group.rows - skipped_rows : band_tiles * tile_rows;
    return {group.group, group.first_row + skipped_rows, rows, group.first_tile + skipped_tiles};
}

// One entry for each row tile, holding its band. Row counts stay on the device, so `entries` is an upper bound.
struct BandTable {
    Band* bands;
    u32* claims;  // a counter for each of two products, cleared as the table is filled
    u32 entries;
    u32 tile_rows;
    u32 band_tiles;

    // From L2, for a kernel that starts early.
    EW_DEVICE Band read(u32 entry) const {
        const uint4 words = __ldcg(reinterpret_cast<const uint4*>(bands + entry));
        return {words.x, words.y, words.z, words.w};
    }
};

// Fills the table from the results of `scan_groups`. The whole grid calls this.
EW_DEVICE void write_bands(const BandTable& table, const u32* first_row, const u32* first_tile, u32 groups) {
    if (table.claims && blockIdx.x == 0 && threadIdx.x < 2) table.claims[threadIdx.x] = 0;
    for (u32 tile = blockIdx.x * blockDim.x + threadIdx.x; tile < table.entries; tile += gridDim.x * blockDim.x) {
        Band band = {};
        if (tile < first_tile[groups]) {
            u32 group = 0, after = groups;
            while (after - group > 1) {
                const u32 middle = (group + after) / 2;
                if (first_tile[middle] <= tile) {
                    group = middle;
                } else {
                    after = middle;
                }
            }
            const Band whole = {group, first_row[group], first_row[group + 1] - first_row[group], first_tile[group]};
            band = band_of(tile - whole.first_tile, table.tile_rows, whole, table.band_tiles);
        }
        table.bands[tile] = band;
    }
}

// A row tile against one tile of its group's weights.
struct Tile {
    u32 group;
    u32 first_row;
    u32 rows;
    u32 feature_tile;
    bool sole_reader;  // no other tile of the band reads these weights
};

// Numbers the tiles of one product. Block `b` takes tiles `b`, `b + gridDim.x` and so on, until a band has no rows. A
// wide plan takes those after the first by `claims`, if there is such a counter.
struct Schedule {
    BandTable table;  // with no `bands`, each of `dense_groups` groups has all the rows
    u32* claims;
    u32 rows;
    u32 feature_tiles;
    u32 dense_groups;

    template <u32 kTileRows, bool kManyDense>
    EW_DEVICE Band band(u32 work) const {
        const u32 row_tile = work / feature_tiles;
        if constexpr (kManyDense) {
            const u32 group = row_tile / table.entries, first_tile = group * table.entries;
            return group < dense_groups ? band_of(row_tile - first_tile, kTileRows, {group, 0, rows, first_tile})
                                        : Band{};
        } else {
            if (row_tile >= table.entries) return {};
            return table.bands ? table.bands[row_tile] : band_of(row_tile, kTileRows, {0, 0, rows, 0});
        }
    }

    // All of a band's tiles but the last have a multiple of `kStep` rows.
    template <u32 kTileRows, u32 kStep = kRowStep>
    EW_DEVICE Tile tile(u32 work, const Band& band) const {
        const u32 row_tiles = divide_up(band.rows, kTileRows), steps = divide_up(band.rows, kStep);
        const u32 within = work - band.first_tile * feature_tiles, row_tile = within % row_tiles;
        const auto start = [&](u32 tile) { return (kStep == kTileRows ? tile : steps * tile / row_tiles) * kStep; };
        const u32 begin = start(row_tile), end = min(start(row_tile + 1), band.rows);
        return {band.group, band.first_row + begin, end - begin, within / row_tiles, row_tiles == 1};
    }
};
