// Running totals of counts, by one block.
#pragma once
#include "ptx/base.cuh"

// Replaces `rows[g]`, the count of each of `groups` groups, by the group's first row, and sets `tiles[g]` to its first
// row tile. Both arrays are in shared memory and get the totals at `[groups]`. The whole block calls this.
EW_DEVICE void scan_groups(u32* rows, u32* tiles, u32 groups, u32 tile_rows) {
    __syncthreads();
    if (threadIdx.x < kWarpLanes) {
        u32 rows_before = 0, tiles_before = 0;
        for (u32 first = 0; first <= groups; first += kWarpLanes) {
            const u32 group = first + lane_index();
            const u32 own_rows = group < groups ? rows[group] : 0, own_tiles = divide_up(own_rows, tile_rows);
            u32 row_sum = own_rows, tile_sum = own_tiles;
#pragma unroll
            for (u32 distance = 1; distance < kWarpLanes; distance *= 2) {
                const u32 more_rows = __shfl_up_sync(kAllLanes, row_sum, distance);
                const u32 more_tiles = __shfl_up_sync(kAllLanes, tile_sum, distance);
                if (lane_index() >= distance) row_sum += more_rows, tile_sum += more_tiles;
            }
            if (group <= groups) {
                rows[group] = rows_before + row_sum - own_rows;
                tiles[group] = tiles_before + tile_sum - own_tiles;
            }
            rows_before += __shfl_sync(kAllLanes, row_sum, kWarpLanes - 1);
            tiles_before += __shfl_sync(kAllLanes, tile_sum, kWarpLanes - 1);
        }
    }
    __syncthreads();
}

// The group that has row or tile `index`, given each group's `first`. The index must be below the total.
EW_DEVICE u32 group_of(u32 index, const u32* first, u32 groups) {
    u32 group = 0, after = groups;
    while (after - group > 1) {
        const u32 middle = (group + after) / 2;
        if (first[middle] <= index) {
            group = middle;
        } else {
            after = middle;
        }
    }
    return group;
}
