// The rows that some group owns, for kernels whose cost must follow those and not all that there is room for.
#pragma once
#include "ptx/base.cuh"

// Where `count` is null, every row is used.
struct EW_REPR_C UsedRows {
    u32* count;
    u32* list;
    u32 capacity;  // the rows that each group has room for, or 0 if they follow one another

    EW_DEVICE u32 size(u32 all_rows) const { return count ? *count : all_rows; }
    EW_DEVICE u32 row(u32 index) const { return capacity ? list[index] : index; }
    EW_DEVICE u32 padded_group(u32 row) const { return capacity ? row / capacity : 0; }
};
