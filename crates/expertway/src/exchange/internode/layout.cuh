// The twins of the structs in `layout.rs`, which says what each field means.
#pragma once
#include "exchange/intranode/cuda/worker.cuh"

constexpr u32 kExact = ~0u;
constexpr u32 kSummarySizes = 4;

enum Granularity : u32 { kByNode, kByRank, kBySlot };
enum class NetworkState : u32 { kIdle, kHandshake, kTransferring, kCompleting };

struct Location {
    u32 node, index, position;
};

struct alignas(16) NetworkSlot {
    int expert;
    u32 offsets[3];
};

struct Handshake {
    Header header;
    u32 granularity, failed;
    u32 sizes[3];
};

struct NetworkStatus {
    u64 sent_bytes;
    u32 number;
    NetworkState state;
    u32 broken;
};

struct NetworkContext {
    const Location* locations;
    const u32 *members, *first_member, *peers;
    NetworkStatus* status;
    const u32 *failed, *gone;
    u32* summaries;
    u8 *metadata, *payload;
    u64 bytes;
    u32 nodes, peer_count, summary_words, metadata_bytes, metadata_capacity, pitch;
    Granularity granularity;
    NetworkState state, next_state;

    EW_DEVICE Handshake* handshakes() const { return reinterpret_cast<Handshake*>(status + 1); }
};

struct NetworkParams {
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

    // One thread calls this. The watchdog then stops NCCL.
    EW_DEVICE void report_network_fault(Cause cause, u32 rank, u32 field, u32 mine, u32 theirs) const {
        Fault& fault = exchange.step.comm.status->network_fault;
        if (load_acquire_sys(&fault.kind)) return;
        fault.remote = rank + 1, fault.field = field, fault.mine = mine, fault.theirs = theirs;
        store_release_sys(&fault.kind, static_cast<u32>(cause));
    }
};
