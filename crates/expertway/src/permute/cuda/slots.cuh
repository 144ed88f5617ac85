// Which expert a slot names, and what stands in `row_of_slot` for a slot without a row.
#pragma once
#include "base/array.cuh"

constexpr int kUnusedSlot = -1;
// The slot's id is above the number of experts. A kernel cannot report that, so the token's sum becomes NaN.
constexpr int kInvalidSlot = -2;

// The expert that `id` names, or one of the two values above.
EW_DEVICE int expert_of_id(i64 id, u32 experts) {
    return id > experts ? kInvalidSlot : id < 0 || id == experts ? kUnusedSlot : static_cast<int>(id);
}

// The local id of each of `size` global experts. With a `size` of 0, ids are local already.
struct EW_REPR_C ExpertMap {
    Array local_ids;
    u32 size;

    // As `expert_of_id`, for a global id.
    template <bool kEarly = false>
    EW_DEVICE int expert(i64 id, u32 experts) const {
        const int global = expert_of_id(id, size ? size : experts);
        return size && global >= 0 ? expert_of_id(local_ids.integer<kEarly>(global), experts) : global;
    }
};
