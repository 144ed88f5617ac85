// What stands in `row_of_slot` for a slot without a row.
#pragma once
#include "ptx/base.cuh"

constexpr int kUnusedSlot = -1;
// The slot's id is above the number of experts. A kernel cannot report that, so the token's sum becomes NaN.
constexpr int kInvalidSlot = -2;

// The expert that `id` names, or one of the two values above.
EW_DEVICE int expert_of_id(i64 id, u32 experts) {
    return id > experts ? kInvalidSlot : id < 0 || id == experts ? kUnusedSlot : static_cast<int>(id);
}
