// A relay rank's work on the send buffers that it has received, before and after its node's own dispatch.
#include "exchange/internode/layout.cuh"

// A block for each source rank turns its metadata into the ids and destinations of the relay rank's batch, and its
// counts into a row of running totals.
EW_DEVICE void unpack_metadata(const NetworkParams& p) {
    const ExchangeParams& batch = p.exchange;
    const Comm& comm = batch.step.comm;
    const Header& header = batch.step.header;
    if (p.block_has_failed()) return;
    const auto sum = [&](u32 sources, u32 word) {
        u32 total = 0;
        for (u32 source = 0; source < sources; ++source)
            total += p.context.summaries[source * p.context.summary_words + word];
        return total;
    };
    const u32 width = comm.experts + comm.ranks, columns = batch.destinations.data ? header.carried : header.top_k;
    for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
        if (blockIdx.x == 0) batch.relay_counts.row<u32>(0)[i] = 0;
        batch.relay_counts.row<u32>(blockIdx.x + 1)[i] = sum(blockIdx.x + 1, kSummarySizes + i);
    }
    const u32 first_visit = sum(blockIdx.x, kByRank), first_slot = sum(blockIdx.x, kBySlot);
    const u32 begin = sum(blockIdx.x, kByNode), end = min(sum(blockIdx.x + 1, kByNode), header.tokens);
    const u32 used = p.context.summaries[blockIdx.x * p.context.summary_words + kUsedTokens];
    for (u32 position = begin + threadIdx.x; position < end; position += blockDim.x) {
        // Padding has no ids and no destinations, and may not have been sent.
        const bool is_used = position - begin < used;
        const u8* sent = p.context.metadata + static_cast<u64>(position) * p.context.metadata_bytes;
        const Metadata meta = is_used ? *reinterpret_cast<const Metadata*>(sent) : Metadata{};
        const int* ids = reinterpret_cast<const int*>(sent + sizeof(Metadata));
        batch.step.tables.metadata[position] = {
            meta.rank, meta.token, {meta.offsets[0] + first_visit, meta.offsets[1] + first_slot}};
        for (u32 slot = 0; slot < columns; ++slot) batch.ids.row<int>(position)[slot] = is_used ? ids[slot] : -1;
        for (u32 rank = 0; batch.destinations.data && rank < comm.ranks; ++rank) {
            batch.destinations.row<u8>(position)[rank] = is_used && reinterpret_cast<const u8*>(ids + columns)[rank];
        }
    }
}

// One block, after `wait_to_receive`, fills the tables that put rows in the order of their source ranks.
EW_DEVICE void order_sources(const NetworkParams& p) {
    extern __shared__ u32 counts[];
    const Comm& comm = p.exchange.step.comm;
    const Tables& tables = p.exchange.step.tables;
    if (comm.own().failed) return;
    const u32 columns = 1 + comm.local_experts, width = comm.experts + comm.ranks, items = comm.world_ranks * columns;
    for (u32 i = threadIdx.x; i < items; i += blockDim.x) {
        const Location location = p.context.locations[i / columns];
        const u32 relay = location.index % comm.ranks, column = i % columns;
        const u32* totals = comm.relay_counts(relay, comm.own().progress.received) + location.position * width +
                            (column ? comm.first_expert + column - 1 : comm.experts + comm.rank);
        counts[i] = totals[width] - totals[0];
        tables.shifts[i] = 0 - totals[0] - (column ? 0 : tables.first_of_rank[relay]);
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
    if (p.block_has_failed()) poison_rows(p.exchange);
}
