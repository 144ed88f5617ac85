// The plain structs of an exchange, which the host and the CPU back end use too.
#pragma once
#include "base/array.cuh"
#include "groups/schedule.cuh"

constexpr u32 kMaxRanks = 72;
constexpr u32 kMaxExperts = 2048;
constexpr u32 kDepth = 2;
// A warp of a GEMM has a lane for each block that pulls its rows.
constexpr u32 kMostPullers = 32;
constexpr u32 kAgreedFields = 20, kFirstOptional = 16;
// Stands for each expert's count if an id is above the number of experts. The dispatch that takes them reports it.
constexpr int kInvalidCount = -0x7fffffff - 1;

// What a step does. A redispatch follows an earlier dispatch's route. A refusal stands in for a call that was refused.
enum class EW_REPR_C Kind : u32 { kDispatch, kRedispatch, kCombineRanks, kCombineSlots, kBarrier, kRefusal };
// The values of `Fault::kind`. `kOrder` is a phase out of order, which only a graph replay or a second stream can
// cause. `kStale` is a step whose route was made before a masked rank rejoined.
// `kUnsignalled` is a GEMM that has not signalled the rows of local expert `Fault::field`.
enum class EW_REPR_C Cause : u32 {
    kNone,
    kLate,
    kGone,
    kDisagreement,
    kEvicted,
    kOrder,
    kInterrupted,
    kOverflow,
    kStale,
    kUnsignalled
};
// The values of `Fault::field` in an overflow: what there is too much of. Only a GPU reports `kId`.
enum class EW_REPR_C Excess : u32 { kTokens, kRows, kExpertRows, kBatch, kDestinations, kId };
enum class ScaleFormat : u32 { kPlain, kPowerOfTwo, kPacked };

// What a rank tells each peer about a step. All fields before `tokens` must agree. Those from `layer` on are compared
// only if neither rank has 0.
struct EW_REPR_C Header {
    Kind kind;
    DType dtype;
    u32 width, scales, top_k, weighted, round;
    u32 route;  // the id of the route that is followed, which only the device knows
    u32 experts;
    u32 carried;  // the slots that travel with each row but do not route it
    ScaleFormat scale_format;
    u32 route_group;  // the name of the group that made the route
    u32 label;        // what the caller says that the rows hold
    // Across nodes, the tokens that every send buffer is padded to. The largest value stands for exact sizes.
    u32 batch;
    u32 number;  // the low bits of the step's number, which also only the device knows
    // 1 for a dispatch whose rows are sorted by expert. Ranks of a group that is sized in bytes may differ in that.
    u32 by_expert;
    // For a layer's dispatch: its number, its activation's kind plus 1, and the inverted bits of `limit` and `alpha`.
    u32 layer, activation, limit, alpha;
    u32 tokens;
    // Whether this rank's combine sends a row for each slot, which the source rank has yet to weight and sum.
    u32 direct;

    EW_DEVICE u32 id_columns() const { return carried ? carried : top_k; }
};

// Whether two values of a header's field, or of a word that follows the header, show that their ranks disagree.
EW_DEVICE bool disagree(u32 field, u32 mine, u32 theirs) {
    return mine != theirs && (field < kFirstOptional || field >= kAgreedFields || (mine && theirs));
}

// How far a rank has come. Only it reads and writes this.
struct EW_REPR_C Progress {
    u64 sent, received;
    u64 rejoined;  // the id of the first route since a masked rank last rejoined, or 0
    // The bytes of rows that it has pulled from other ranks of its node, or pushed to them.
    u64 moved_bytes;
    u64 wait_ns[kMaxRanks];
    u64 admitted[kMaxRanks];  // for each peer, the value of `masked_by` at which this rank last saw itself unmasked
    u32 masked[kMaxRanks];
};

// The start of a window, all zeros at first.
struct EW_REPR_C Control {
    // Each peer writes its own entry: how many steps it has sent, and how many it has received.
    u64 ready[kMaxRanks], done[kMaxRanks];
    Header headers[kDepth][kMaxRanks];
    // How often each peer has masked or unmasked this rank. It is odd while the peer masks it.
    u64 masked_by[kMaxRanks];
    u64 busy;  // written by the owner: whether it is using other ranks' windows
    // The rest is the owner's alone.
    Progress progress;
    u64 expert_load[kMaxExperts];
    u64 tickets[kDepth];        // the ticket of the call that sent each step in flight
    u64 link_free_ns;           // when a paced link will have carried the rows that are on it
    u32 arrived[kMostPullers];  // how far each of them has come
    u32 finished_blocks, failed;
};

// One of a token's slots, as its source sees it.
struct alignas(16) EW_REPR_C Slot {
    int expert;         // -1 if the slot is unused
    u32 expert_offset;  // how many of the source's earlier slots name this expert
    u32 token_offset;   // how many of the source's earlier tokens go to this expert's rank
    float weight;
};

// Where a received token came from.
struct alignas(8) EW_REPR_C Origin {
    u32 rank, token;
};

// Where a token of a relay rank's batch came from.
struct EW_REPR_C Metadata {
    u32 rank, token;
    // The row of its first partial sum, by rank and by slot. It counts within the send buffer on the network, and
    // within all that the relay rank sends back once it has arrived.
    u32 offsets[2];
};

// Why a wait or a check has failed. `kind` is written last, and is 0 until then.
struct EW_REPR_C Fault {
    u32 kind, field, mine, theirs;
    u32 remote;  // unless 0, 1 more than the rank of another node that is blamed
    u32 blamed[kMaxRanks];
};

// What a dispatch brings to a rank.
struct EW_REPR_C Totals {
    u32 tokens;
    u32 slots;        // those that name one of this rank's experts
    u32 rows;         // the rows of the result, padding included
    u32 most_tokens;  // the largest batch of any rank
};

// Host-mapped memory, through which a rank's kernels report faults and totals, and its host ends their waits.
struct EW_REPR_C StatusBlock {
    u64 timeout_ns;
    u32 gone[kMaxRanks];  // set by the host once a rank will send nothing more
    Fault fault;
    Fault network_fault;  // the fault of the inter-node kernels, which run beside the wait kernels
    Totals totals;
    u32 counts[kMaxExperts];  // each local expert's slots, for a step that `tells_counts`
};

// A communicator: the ranks of a node, as one of them sees them. In the outer step of an inter-node exchange it has the
// ranks of the whole group, and its windows are not used.
struct EW_REPR_C Comm {
    Control* windows[kMaxRanks];
    StatusBlock* status;
    u64 first_buffer, buffer_bytes;
    // The bytes at the end of each buffer that hold a relay rank's counts. It is 0 in a group of one node.
    u64 relay_bytes;
    // [ranks], or null: the caller's own record of whom to mask, which both it and the wait kernels write.
    int* mask_table;
    u32 rank, ranks, experts;
    u32 rank_experts;  // the experts that each rank holds. The last ranks may hold fewer.
    u32 first_expert, local_experts, masks;
    // Whether the group is sized in bytes. Its ranks may then differ in their bounds on a batch.
    u32 sized_in_bytes;
    u32 link_mb_per_s;       // unless 0, the rate to which a GPU slows the rows of other ranks, for benchmarks
    u32 world_ranks;         // how many ranks all nodes have
    u16 members[kMaxRanks];  // the number in the group of each rank here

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

// The addresses of a route's tables, in the caller's memory.
struct EW_REPR_C Tables {
    // [2]: the step that made the route, counted from 1, and the largest batch of any rank.
    u32* id;
    Slot* slots;         // [tokens][top_k]: this rank's own tokens
    u32* part_counts;    // [parts][experts + ranks + 1]: a GPU's scratch while several blocks place those
    u32* first_of_rank;  // [ranks + 1]: the tokens received from all lower ranks
    // [local experts], and [local experts + 1]: each one's rows, and its first row when sorted by expert.
    u32 *counts, *first_of_expert;
    u32* earlier_rows;  // [ranks][local experts]: an expert's rows from all lower ranks
    Origin* origins;    // [received tokens]
    // [received tokens][top_k]: the row that holds each slot's token, or -1 if its expert is elsewhere.
    int* rows;
    // Across nodes, in the outer tables: [nodes][3], the sizes of the send buffers. `slots` holds `NetworkSlot`s.
    u32* send_sizes;
    // Also there: [2][ranks][3], the sizes without padding. First come this rank's own buffers, by node, and then those
    // that it relays, by source rank.
    u32* used_sizes;
    Metadata* metadata;  // in the inner tables: [tokens of the relay rank's batch]
    // [sources + 1][1 + local experts]: the tokens, and each expert's rows, from all lower sources.
    u32* starts;
    // The same shape without the last row: what to add to an offset in a relay rank's batch to get that order.
    u32* shifts;
    u32 alignment;  // 0 if each token has one row
    // `first_of_expert` counts each expert's rows up to a multiple of this, whichever way the rows lie.
    u32 rounding;
    u32 expert_rows;  // unless 0, the rows from one expert's first to the next one's, however many arrive
};

// How a step divides a buffer.
//
// A dispatch stages in the sender's buffer: a count for each expert and then for each rank; and for each token its
// slots, those that it carries, any `Metadata`, its scales and its row. A combine pushes `partials` rows for each token
// into its source rank's buffer, each followed by the weights that it carries.
struct EW_REPR_C BufferLayout {
    u64 slots, scales, rows;
    u32 pitch, partials;
    u32 capacity;  // the tokens of one rank that fit. A larger batch goes in rounds.
};

// One round of a dispatch or combine: all that its two phases need besides the caller's tensors.
struct EW_REPR_C Step {
    Comm comm;
    Tables tables;
    BufferLayout layout;
    Header header;
    u64 ticket;
    u64* waits;       // [ranks], or null: gains the time that the receive phase waits for each rank
    u32 most_tokens;  // a bound on every rank's batch. The largest value stands for one not known yet.
    // A GPU queues rounds for batches up to this size. Larger ones finish in the slower `late_rounds` kernel.
    u32 likely_tokens;
    u32 token_capacity, row_capacity;  // of a dispatch's results. The largest value stands for whatever arrives.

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

// The addresses of what `ReceivedExtras` asks for, or null.
struct EW_REPR_C Records {
    u32 *tally, *rank_ends, *expert_ends;
    u64* spans;
    u32 *source_tokens, *sources;
    u32 batch_stride;
};

// How a receive phase departs from the usual way to write its outputs.
struct EW_REPR_C OutputOptions {
    u32 scale_block;   // unless 0, scales lie column by column within each block of this many rows
    u32 all_weights;   // whether the weights of other ranks' slots arrive too
    u32 leaves_gaps;   // whether the rows between experts are left as they are
    u32 clears_spare;  // whether the rows past those in use become zeros
    // Whether each slot gets the carried weight of its own partial sum, and not the total of all.
    u32 selects;
    // Unless 0, a relay rank forwards partial sums of this `Granularity` to their source ranks, without adding them.
    u32 forwards;
    u32 defers_rows;  // whether a dispatch leaves its rows to `pull_rows`
};

// How a worker and a layer's GEMM tell each other how far they have come, if they run at once. `overlap.cu` explains
// it.
struct EW_REPR_C RowProgress {
    u32* progress;  // of a combine
    const u32* token_of_row;
    TileTable table;
    u32 words;  // those of `progress`, or those of `Control::arrived` that are in use
    u32 is_early;
};

// A step, and the operands of one of its phases as `operands.rs` has them.
struct EW_REPR_C ExchangeParams {
    Step step;
    Array rows, scales, ids, weights, counts, offsets;
    Array biases[2];
    Array destinations, carried, relay_counts, slot_rows;
    u8** row_addresses;
    RowProgress overlap;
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
