// What a node does with the streams of a dispatch, before and after its own exchange.
#include "exchange/internode/layout.cuh"

// A block for each guest turns its notes into the ids and destinations of the host's batch, and its counts into a row
// of running totals.
EW_DEVICE void unpack_notes(const NetworkParams& p) {
    const ExchangeParams& batch = p.exchange;
    const Team& team = batch.step.team;
    const Header& header = batch.step.header;
    if (p.block_has_failed()) return;
    const auto sum = [&](u32 guests, u32 word) {
        u32 total = 0;
        for (u32 guest = 0; guest < guests; ++guest) total += p.relay.heads[guest * p.relay.head_words + word];
        return total;
    };
    const u32 width = team.experts + team.ranks, columns = batch.destinations.data ? header.carried : header.top_k;
    for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
        if (blockIdx.x == 0) batch.guest_counts.row<u32>(0)[i] = 0;
        batch.guest_counts.row<u32>(blockIdx.x + 1)[i] = sum(blockIdx.x + 1, kHeadSizes + i);
    }
    const u32 first_visit = sum(blockIdx.x, kByRank), first_slot = sum(blockIdx.x, kBySlot);
    const u32 end = min(sum(blockIdx.x + 1, kByNode), header.tokens);
    for (u32 place = sum(blockIdx.x, kByNode) + threadIdx.x; place < end; place += blockDim.x) {
        const u8* sent = p.relay.notes + static_cast<u64>(place) * p.relay.note_bytes;
        const Note note = *reinterpret_cast<const Note*>(sent);
        const int* ids = reinterpret_cast<const int*>(sent + sizeof(Note));
        batch.step.tables.notes[place] = {
            note.rank, note.token, {note.places[0] + first_visit, note.places[1] + first_slot}};
        for (u32 slot = 0; slot < columns; ++slot) batch.ids.row<int>(place)[slot] = ids[slot];
        for (u32 rank = 0; batch.destinations.data && rank < team.ranks; ++rank) {
            batch.destinations.row<u8>(place)[rank] = reinterpret_cast<const u8*>(ids + columns)[rank];
        }
    }
}

// One block, after the receiving gate, fills the tables that put rows in the order of their sources.
EW_DEVICE void order_sources(const NetworkParams& p) {
    extern __shared__ u32 counts[];
    const Team& team = p.exchange.step.team;
    const Tables& tables = p.exchange.step.tables;
    if (team.own().failed) return;
    const u32 columns = 1 + team.local_experts, width = team.experts + team.ranks, items = team.sources * columns;
    for (u32 i = threadIdx.x; i < items; i += blockDim.x) {
        const Seat seat = p.relay.seats[i / columns];
        const u32 host = seat.index % team.ranks, column = i % columns;
        const u32* totals = team.guest_counts(host, team.own().progress.received) + seat.place * width +
                            (column ? team.first_expert + column - 1 : team.experts + team.rank);
        counts[i] = totals[width] - totals[0];
        tables.shifts[i] = 0 - totals[0] - (column ? 0 : tables.first_of_rank[host]);
    }
    __syncthreads();
    for (u32 column = threadIdx.x; column < columns; column += blockDim.x) {
        u32 total = 0;
        for (u32 i = column; i < items; i += columns) total += counts[i], counts[i] = total - counts[i];
        tables.starts[items + column] = total;
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < items; i += blockDim.x) tables.starts[i] = counts[i], tables.shifts[i] += counts[i];
}

EW_DEVICE void verify_rows(const NetworkParams& p) {
    if (p.block_has_failed()) spoil_rows(p.exchange);
}
