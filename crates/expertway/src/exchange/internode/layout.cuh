// The plain structs of an exchange between nodes, which the host and the CPU back end use too.
#pragma once
#include "exchange/intranode/cuda/worker.cuh"

constexpr u32 kExact = ~0u;
// A summary starts with the three sizes of its send buffer, and then the tokens that are not padding.
constexpr u32 kSummarySizes = 4, kUsedTokens = 3;

enum Granularity : u32 { kByNode, kByRank, kBySlot };
enum class EW_REPR_C NetworkState : u32 { kIdle, kHandshake, kTransferring, kCompleting };

struct Location {
    u32 node, index, position;
};

// One of a token's slots, as its source rank keeps it across nodes, in place of a `Slot`.
struct alignas(16) EW_REPR_C NetworkSlot {
    int expert;  // -1 if the slot is unused
    // For each `Granularity`, where the slot's partial sum lies in the send buffer of its node.
    u32 offsets[3];
};

// What peers tell each other before the transfers, and again after them as the completion. Its size is fixed, so that
// ranks which disagree can always find out.
struct EW_REPR_C Handshake {
    Header header;
    u32 granularity, failed;
    u32 sizes[3];  // the send buffer's sizes without padding, for the peer's node, when a route is new
};

// The network's status block: host memory in which the watchdog sees progress. The handshakes to each peer follow it,
// and then those from each peer.
struct EW_REPR_C NetworkStatus {
    u64 sent_bytes;
    u32 number;  // the number of the last handshake
    NetworkState state;
    u32 broken;  // 1 more than the rank of a peer that has reported a failure, or 0
};

// What the inter-node kernels need besides a step and its operands.
struct EW_REPR_C NetworkContext {
    // The plan: each rank's location, the ranks node by node, [nodes + 1] offsets into those, and the peers.
    const Location* locations;
    const u32 *members, *first_member, *peers;
    NetworkStatus* status;
    // Words that are not 0 once this rank has failed on the device, and once it has left.
    const u32 *failed, *gone;
    // These three point to this rank's send buffers while it sends, and then to those that it relays.
    u32* summaries;
    u8 *metadata, *payload;
    int* terms;  // [2][nodes][batch][top_k]: the ids and weights that `pack_terms` sends to the relay ranks
    u64 bytes;   // what a completion adds to the bytes sent
    u32 nodes, peer_count, summary_words, metadata_bytes;
    u32 metadata_capacity;  // the tokens whose metadata fits in each of this rank's send buffers
    u32 pitch;              // the bytes from one token's payload, or from one partial sum, to the next
    Granularity granularity;
    u32 float_sums;  // whether the partial sum of a node is in FP32
    // The `NetworkState` during this handshake, and the state after it.
    NetworkState state, next_state;

    // How ranks compare the two.
    EW_DEVICE u32 format() const { return float_sums ? kBySlot + 1 : granularity; }
    EW_DEVICE Handshake* handshakes() const { return reinterpret_cast<Handshake*>(status + 1); }
};

struct EW_REPR_C NetworkParams {
    ExchangeParams exchange;
    NetworkContext context;

    EW_DEVICE NetworkSlot* net_slots() const { return reinterpret_cast<NetworkSlot*>(exchange.step.tables.slots); }

    // The node that holds `expert`, or -1.
    EW_DEVICE int node_of(int expert) const {
        return expert < 0 ? -1 : static_cast<int>(context.locations[exchange.step.comm.rank_of(expert)].node);
    }

    // Whether what has come over the network may be incomplete. Each call reads across the PCIe bus.
    EW_DEVICE bool has_failed() const {
        const u32 fault = load_acquire_sys(&exchange.step.comm.status->network_fault.kind);
        return (fault | load_acquire_sys(context.gone) | load_acquire_sys(context.failed)) != 0;
    }

    // The same, for the whole block.
    EW_DEVICE bool block_has_failed() const { return __syncthreads_or(threadIdx.x == 0 && has_failed()); }

    // One thread calls this. The watchdog then stops the transport.
    EW_DEVICE void report_network_fault(Cause cause, u32 rank, u32 field, u32 mine, u32 theirs) const {
        Fault& fault = exchange.step.comm.status->network_fault;
        if (load_acquire_sys(&fault.kind)) return;
        fault.remote = rank + 1, fault.field = field, fault.mine = mine, fault.theirs = theirs;
        store_release_sys(&fault.kind, static_cast<u32>(cause));
    }
};
