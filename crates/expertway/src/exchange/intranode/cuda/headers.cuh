// Opening a phase, with the headers by which ranks tell one another what their step is. The whole block calls these.
#pragma once
#include "exchange/protocol/protocol.cuh"

// Returns whether every rank has sent the same kind of step. If not, the lowest rank that differs is reported.
EW_DEVICE bool compare_headers(const Comm& comm, const Header* headers) {
    __shared__ u32 lowest;
    const u32* mine = reinterpret_cast<const u32*>(&headers[comm.rank]);
    const u32* theirs = reinterpret_cast<const u32*>(&headers[min(threadIdx.x, comm.ranks - 1)]);
    u32 field = kAgreedFields;
    if (is_peer(comm)) {
#pragma unroll
        for (u32 i = kAgreedFields; i-- > 0;) field = disagree(i, mine[i], theirs[i]) ? i : field;
    }
    if (threadIdx.x == 0) lowest = kMaxRanks;
    if (!__syncthreads_or(field < kAgreedFields)) return true;
    if (field < kAgreedFields) atomicMin(&lowest, threadIdx.x);
    __syncthreads();
    return !report(comm, lowest, Cause::kDisagreement, field, mine[field], theirs[field]);
}

// As `open_phase`, and leaves this step's header with every rank.
EW_DEVICE bool open_to_send(const Step& step, u64& number) {
    const Comm& comm = step.comm;
    if (!open_phase(step, Phase::kSend, number)) return false;
    Header header = step.header;
    header.number = number;
    if (!step.starts_route() && step.tables.id) {
        header.route = *step.tables.id;
        const u64 rejoined = comm.mask_table ? comm.own().progress.rejoined : 0;
        if (rejoined && header.number + 1 - header.route > number + 1 - rejoined) {
            return !report(comm, 0, Cause::kStale, 0, 0, 0);
        }
    }
    if (is_peer(comm) || threadIdx.x == comm.rank) {
        comm.windows[threadIdx.x]->headers[number % kDepth][comm.rank] = header;
    }
    if (threadIdx.x == 0) comm.own().tickets[number % kDepth] = step.ticket;
    return true;
}

EW_DEVICE bool open_to_receive(const Step& step, u64& number) {
    const Comm& comm = step.comm;
    return open_phase(step, Phase::kReceive, number) && compare_headers(comm, comm.own().headers[number % kDepth]);
}
