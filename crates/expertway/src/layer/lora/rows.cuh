// Rows that are sorted by expert, as LoRA's kernels find them. The counts are few, so each warp adds them up itself.
#pragma once
#include "base/array.cuh"
#include "groups/scan.cuh"
#include "ptx/mma.cuh"

constexpr u32 kLoraWarps = 4;
// The ranks that a block takes.
constexpr u32 kRankStep = 16;

// Some rows of one expert.
struct RowSpan {
    u32 expert;
    u32 first;
    u32 count;
};

struct EW_REPR_C SortedRows {
    Array values;
    const u32* gather;  // if given, each row's row of `values`
    const u32* counts;
    u32 experts;
    u32 rows;    // counts that add up to more are cut off here
    u32 pieces;  // of 16 bytes, in a row

    EW_DEVICE u32 source(u32 row) const { return gather ? gather[row] : row; }
    EW_DEVICE const uint4* row(u32 index) const {
        return reinterpret_cast<const uint4*>(values.row<u16>(source(index)));
    }

    EW_DEVICE RowSpan clipped(u32 expert, u32 first, u32 count) const {
        return {expert, first, min(count, rows - min(first, rows))};
    }

    // Each expert's rows make tiles of their own. A tile past the last has no rows.
    EW_DEVICE RowSpan tile(u32 index, u32 tile_rows) const {
        u32 earlier_rows = 0;
        for (u32 first = 0; first < experts; first += kWarpLanes) {
            const u32 count = first + lane_index() < experts ? counts[first + lane_index()] : 0;
            const u32 tiles = divide_up(count, tile_rows);
            const uint2 ends = scan_warp({count, tiles});
            if (const u32 lanes = __ballot_sync(kAllLanes, ends.y > index)) {
                const u32 owner = __ffs(lanes) - 1, left = count - (index + tiles - ends.y) * tile_rows;
                return clipped(first + owner, earlier_rows + __shfl_sync(kAllLanes, ends.x - left, owner),
                               __shfl_sync(kAllLanes, min(left, tile_rows), owner));
            }
            earlier_rows += __shfl_sync(kAllLanes, ends.x, kWarpLanes - 1);
            index -= __shfl_sync(kAllLanes, ends.y, kWarpLanes - 1);
        }
        return {};
    }

    EW_DEVICE RowSpan of_expert(u32 expert) const {
        u32 earlier = 0;
        for (u32 other = lane_index(); other < expert; other += kWarpLanes) earlier += counts[other];
        return clipped(expert, __shfl_sync(kAllLanes, scan_warp({earlier, 0}).x, kWarpLanes - 1), counts[expert]);
    }
};
