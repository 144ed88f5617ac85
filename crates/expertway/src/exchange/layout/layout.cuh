// The twins of the structs in this folder's Rust files, which say what each field means.
#pragma once
#include "base/array.cuh"

constexpr u32 kMaxRanks = 72;
constexpr u32 kMaxExperts = 2048;
constexpr u32 kDepth = 2;
constexpr u32 kAgreedFields = 20, kFirstOptional = 16;
// Stands for each expert's count if an id is above the number of experts. The dispatch that takes them reports it.
constexpr int kInvalidCount = -0x7fffffff - 1;

enum class Kind : u32 { kDispatch, kRedispatch, kCombineRanks, kCombineSlots, kBarrier, kRefusal };
enum class Cause : u32 { kNone, kLate, kGone, kDisagreement, kEvicted, kOrder, kInterrupted, kOverflow, kStale };
enum class Excess : u32 { kTokens, kRows, kExpertRows, kBatch, kDestinations, kId };
enum class ScaleFormat : u32 { kPlain, kPowerOfTwo, kPacked };

struct Header {
    Kind kind;
    DType dtype;
    u32 width, scales, top_k, weighted, round, route, experts, carried;
    ScaleFormat scale_format;
    u32 route_group, label, batch, number, by_expert, layer, activation, limit, alpha, tokens, direct;

    EW_DEVICE u32 id_columns() const { return carried ? carried : top_k; }
};

// Whether two values of a header's field, or of a word that follows the header, show that their ranks disagree.
EW_DEVICE bool disagree(u32 field, u32 mine, u32 theirs) {
    return mine != theirs && (field < kFirstOptional || field >= kAgreedFields || (mine && theirs));
}

struct Progress {
    u64 sent, received, rejoined, moved_bytes;
    u64 wait_ns[kMaxRanks], admitted[kMaxRanks];
    u32 masked[kMaxRanks];
};

struct Control {
    u64 ready[kMaxRanks], done[kMaxRanks];
    Header headers[kDepth][kMaxRanks];
    u64 masked_by[kMaxRanks], busy;
    Progress progress;
    u64 expert_load[kMaxExperts];
    u64 tickets[kDepth];
    u32 finished_blocks, failed;
};

struct alignas(16) Slot {
    int expert;
    u32 expert_offset, token_offset;
    float weight;
};

struct alignas(8) Origin {
    u32 rank, token;
};

struct Metadata {
    u32 rank, token, offsets[2];
};

struct Fault {
    u32 kind, field, mine, theirs, remote;
    u32 blamed[kMaxRanks];
};

struct Totals {
    u32 tokens, slots, rows, most_tokens;
};

struct StatusBlock {
    u64 timeout_ns;
    u32 gone[kMaxRanks];
    Fault fault, network_fault;
    Totals totals;
    u32 counts[kMaxExperts];
};

struct Comm {
    Control* windows[kMaxRanks];
    StatusBlock* status;
    u64 first_buffer, buffer_bytes, relay_bytes;
    int* mask_table;
    u32 rank, ranks, experts, rank_experts, first_expert, local_experts, masks, sized_in_bytes, world_ranks;
    u16 members[kMaxRanks];

    EW_DEVICE Control& own() const { return *windows[rank]; }

    EW_DEVICE u8* buffer(u32 of, u64 number) const {
        return reinterpret_cast<u8*>(windows[of]) + first_buffer + number % kDepth * buffer_bytes;
    }

    EW_DEVICE bool spans_nodes() const { return relay_bytes != 0; }

    EW_DEVICE u32* relay_counts(u32 relay, u64 number) const {
        return reinterpret_cast<u32*>(buffer(relay, number) + buffer_bytes - relay_bytes);
    }

    // The expert that a slot names, or -1 if it is unused.
    EW_DEVICE int expert(i64 id) const { return id >= 0 && id < experts ? static_cast<int>(id) : -1; }

    // An id that is too large, as a fault shows it, or else 0.
    EW_DEVICE u32 excess(i64 id) const { return id > experts ? static_cast<u32>(min(id, i64{~0u})) : 0; }

    EW_DEVICE int first_expert_of(u32 of) const { return of * rank_experts; }

    // The index of `expert` among this rank's own, or -1.
    EW_DEVICE int local(int expert) const {
        const u32 position = expert - first_expert;
        return position < local_experts ? static_cast<int>(position) : -1;
    }

    EW_DEVICE int rank_of(int expert) const { return expert < 0 ? -1 : static_cast<int>(expert / rank_experts); }
};

struct Tables {
    u32* id;
    Slot* slots;
    u32* part_counts;
    u32 *first_of_rank, *counts, *first_of_expert, *earlier_rows;
    Origin* origins;
    int* rows;
    u32* send_sizes;
    Metadata* metadata;
    u32 *starts, *shifts;
    u32 alignment, rounding, expert_rows;
};

struct BufferLayout {
    u64 slots, scales, rows;
    u32 pitch, partials, capacity;
};

struct Step {
    Comm comm;
    Tables tables;
    BufferLayout layout;
    Header header;
    u64 ticket;
    u64* waits;
    u32 most_tokens, likely_tokens, token_capacity, row_capacity;

    EW_DEVICE u32 first_token() const { return header.round * layout.capacity; }
    EW_DEVICE u32 share(u32 tokens) const { return min(tokens - min(tokens, first_token()), layout.capacity); }
    EW_DEVICE u32 staged_slots() const { return header.top_k + header.carried + comm.spans_nodes(); }
    EW_DEVICE bool starts_route() const { return header.kind == Kind::kDispatch && header.round == 0; }
    EW_DEVICE bool may_mask() const { return comm.masks && (header.kind != Kind::kDispatch || header.round == 0); }
    EW_DEVICE bool tells_counts() const { return row_capacity == ~0u; }
    EW_DEVICE u32 partial_position(u32 rank, u32 slot) const { return layout.partials < header.top_k ? rank : slot; }

    // Whether no rank has tokens in this round. A group that is sized in bytes skips such rounds.
    EW_DEVICE bool is_idle_round() const {
        return header.round && comm.sized_in_bytes && first_token() >= tables.id[1];
    }
};

struct Records {
    u32 *tally, *rank_ends, *expert_ends;
    u64* spans;
    u32 *source_tokens, *sources;
    u32 batch_stride;
};

struct OutputOptions {
    u32 scale_block, all_weights, leaves_gaps, clears_spare, selects, forwards;
};

// A step, and the operands of one of its phases as `operands.rs` has them.
struct ExchangeParams {
    Step step;
    Array rows, scales, ids, weights, counts, offsets;
    Array biases[2];
    Array destinations, carried, relay_counts, slot_rows;
    u8** row_addresses;
    Records records;
    OutputOptions output;
    u32 row_count, row_bytes;
    u32 aligned;           // whether rows start and end on 16-byte boundaries, and not only on 8-byte ones
    u32 piece_bytes;       // each warp's shared memory for bulk copies, or 0 for plain loads and stores
    u32 placement_blocks;  // the blocks that place slots
    u32 placement_warps;   // and the warps of each
    u32 cached_rows;       // how many rows L2 holds
    u32 by_rank;
    u32 relay_words;  // all of `relay_counts`
    u32 slot_count;   // all of `slot_rows`

    EW_DEVICE u8* row(u64 index) const {
        return rows.dtype == DType::kF8E4M3 ? rows.row<u8>(index) : reinterpret_cast<u8*>(rows.row<u16>(index));
    }
};
