// What the roles of the few-rows kernel share: two rings of buffers in shared memory, and the tasks that go with them.
//
// A stage holds one k-block: the weights, then the rows, then the scales. Its weights are blocks of 64 outputs, in the
// order of `first_output`. A math warp takes the same strip of two neighbouring blocks, so that each gate meets its up.
#pragma once
#include "gemm/cuda/common/gemm.cuh"
#include "ptx/barrier.cuh"

constexpr u32 kMathWarps = 16, kBlockStrips = kSliceN / kStripOutputs;
constexpr u32 kCopyingThreads = 2 * kWarpLanes;

// A k-block has this many lines of each row, and this many bytes of each output's weights.
template <class Cfg>
constexpr u32 kRowLines = kIsPacked<Cfg> && !kIsFp8<Cfg> ? 2 : 1;
template <class Cfg>
constexpr u32 kStageK = kRowLines<Cfg> * kBlockK<Cfg>;
template <class Cfg>
constexpr u32 kOutputBytes = kRowLines<Cfg> * kCodeBytes<Cfg>;
// Eight rows lie together: their first lines, and then any second ones.
constexpr u32 kEightLines = 8 * kLineBytes;
template <class Cfg>
constexpr u32 kEightRows = kRowLines<Cfg> * kEightLines;

// `first_output`, where the gating is a parameter. `block` counts from the tile of weights `n_tile`.
EW_DEVICE u32 first_output_of(const GemmParams& p, u32 n_tile, u32 block) {
    if (p.epilogue.gating == Gating::kHalves) return block % 2 * p.epilogue.width + (n_tile + block / 2) * kSliceN;
    return (2 * n_tile + block) * kSliceN;
}

// The first output of one of a math warp's two strips.
EW_DEVICE u32 strip_output(const GemmParams& p, u32 n_tile, u32 warp, u32 strip) {
    return first_output_of(p, n_tile, warp / kBlockStrips * 2 + strip) + warp % kBlockStrips * kStripOutputs;
}

// A tile, in four words. One without rows ends the work.
struct FewRowsTask {
    uint4 words;

    static EW_DEVICE FewRowsTask of(const Tile& tile) {
        return {{tile.group << 16 | tile.rows, tile.first_row, tile.n_tile, tile.row_tile}};
    }
    EW_DEVICE u32 group() const { return words.x >> 16; }
    EW_DEVICE u32 rows() const { return words.x & 0xffff; }
    EW_DEVICE u32 first_row() const { return words.y; }
    EW_DEVICE u32 n_tile() const { return words.z; }
    EW_DEVICE u32 row_tile() const { return words.w; }
};

// A place in a ring. Each buffer has a slot, with three barriers and the task that starts there.
template <bool kOfResults>
struct Ring {
    static constexpr u32 kSlotBytes = 48;
    const RingParams& ring;
    u32 base, data, slot, phase = 0;

    EW_DEVICE Ring(const GemmParams& p, u32 memory)
        : ring(kOfResults ? p.few_rows.results : p.few_rows.stages),
          base(memory),
          data(memory + ring.first_buffer),
          slot(memory + ring.first_slot) {}

    EW_DEVICE u32 full() const { return slot + 16; }
    EW_DEVICE u32 empty() const { return slot + 24; }
    // Passes once a stage is empty and has its task.
    EW_DEVICE u32 posted() const { return slot + 32; }

    EW_DEVICE void await_full() const { barrier_wait(full(), phase); }
    EW_DEVICE void await_empty() const { barrier_wait(empty(), phase ^ 1); }
    EW_DEVICE void await_posted() const { barrier_wait(posted(), phase); }

    EW_DEVICE void write_task(const FewRowsTask& task) const { store_shared(slot, task.words); }
    // The shuffles tell the compiler that it is the same across the warp, which saves registers.
    EW_DEVICE FewRowsTask task() const {
        const uint4 words = load_shared(slot);
        const auto uniform = [](u32 word) { return __shfl_sync(kAllLanes, word, 0); };
        return {{uniform(words.x), uniform(words.y), uniform(words.z), uniform(words.w)}};
    }

    EW_DEVICE void next() {
        data += ring.buffer_bytes, slot += kSlotBytes;
        if (slot == base + ring.end_slot) data = base + ring.first_buffer, slot = base + ring.first_slot, phase ^= 1;
    }

    // Each thread of the block sets up the slot that has its number.
    EW_DEVICE void initialise(u32 fillers, u32 emptiers) const {
        const u32 offset = threadIdx.x * kSlotBytes;
        if (ring.first_slot + offset >= ring.end_slot) return;
        barrier_init(full() + offset, fillers), barrier_init(empty() + offset, emptiers);
        barrier_init(posted() + offset, 1);
        publish_barriers();
    }
};

using Stages = Ring<false>;
using Results = Ring<true>;

// Arrives once for a warp, after all its lanes' accesses.
EW_DEVICE void arrive_as_warp(u32 barrier) {
    __syncwarp();
    if (elect_lane()) barrier_arrive(barrier);
}
