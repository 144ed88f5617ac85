// The twins of the structs in `network/layout.rs`, which says what each field means.
#pragma once
#include "exchange/intranode/cuda/worker.cuh"

constexpr u32 kExact = ~0u;
constexpr u32 kHeadSizes = 4;

enum Grain : u32 { kByNode, kByRank, kBySlot };
enum class Phase : u32 { kIdle, kGreeting, kMoving, kSealing };

struct Seat {
    u32 node, index, place;
};

struct alignas(16) Leg {
    int expert;
    u32 places[3];
};

struct Greeting {
    Header header;
    u32 grain, failed;
    u32 sizes[3];
};

struct Board {
    u64 sent_bytes;
    u32 number;
    Phase phase;
    u32 broken;
};

struct Relay {
    const Seat* seats;
    const u32 *members, *first_member, *peers;
    Board* board;
    const u32 *failed, *gone;
    u32* heads;
    u8 *notes, *cargo;
    u64 bytes;
    u32 nodes, peer_count, head_words, note_bytes, stream_notes, pitch;
    Grain grain;
    Phase phase, next_phase;

    EW_DEVICE Greeting* greetings() const { return reinterpret_cast<Greeting*>(board + 1); }
};

struct NetworkParams {
    ExchangeParams exchange;
    Relay relay;

    EW_DEVICE Leg* legs() const { return reinterpret_cast<Leg*>(exchange.step.tables.slots); }

    // The node that holds `expert`, or -1.
    EW_DEVICE int node_of(int expert) const {
        return expert < 0 ? -1 : static_cast<int>(relay.seats[exchange.step.team.rank_of(expert)].node);
    }

    // Whether what has come over the network may be incomplete. Each call reads across the PCIe bus.
    EW_DEVICE bool has_failed() const {
        const u32 fault = load_acquire_sys(&exchange.step.team.panel->far_fault.kind);
        return (fault | load_acquire_sys(relay.gone) | load_acquire_sys(relay.failed)) != 0;
    }

    // The same, for the whole block.
    EW_DEVICE bool block_has_failed() const { return __syncthreads_or(threadIdx.x == 0 && has_failed()); }

    // One thread calls this. The watchdog then stops NCCL.
    EW_DEVICE void report_far(Cause cause, u32 rank, u32 field, u32 mine, u32 theirs) const {
        Fault& fault = exchange.step.team.panel->far_fault;
        if (load_acquire_sys(&fault.kind)) return;
        fault.far = rank + 1, fault.field = field, fault.mine = mine, fault.theirs = theirs;
        store_release_sys(&fault.kind, static_cast<u32>(cause));
    }
};
