// Describes a new route to its caller, in the forms that `ReceivedExtras` lists.
#pragma once
#include "exchange/intranode/cuda/worker.cuh"

// The tokens from all sources below `source`.
EW_DEVICE u32 tokens_before(const Step& step, u32 source) {
    const Tables& tables = step.tables;
    return step.comm.spans_nodes() ? tables.starts[source * (1 + step.comm.local_experts)]
                                   : tables.first_of_rank[source];
}

// The same for one expert's rows.
EW_DEVICE u32 rows_before(const Step& step, u32 source, u32 expert) {
    const Comm& comm = step.comm;
    if (comm.spans_nodes()) return step.tables.starts[source * (1 + comm.local_experts) + 1 + expert];
    return source < comm.ranks ? step.tables.earlier_rows[source * comm.local_experts + expert]
                               : step.tables.counts[expert];
}

// Lane `s` calls this for slot `s` of a received token, with its row or -1. `last` is the last slot that has a row.
EW_DEVICE void record_slot(const ExchangeParams& p, u32 token, Origin origin, int row, u32 last) {
    const Records& records = p.records;
    const u32 top_k = p.step.header.top_k;
    if (records.source_tokens && row >= 0) records.source_tokens[row] = origin.token;
    if (!records.sources) return;
    u32* source = records.sources + static_cast<u64>(token) * (2 + top_k);
    source[2 + lane_index()] = row;
    if (lane_index() != 0) return;
    source[0] = origin.rank * records.batch_stride + origin.token;
    source[1] = origin.rank * top_k + last;
}

// The whole grid calls this. Without a route, nothing has arrived.
EW_DEVICE void record_route(const ExchangeParams& p, bool has_route) {
    const Records& records = p.records;
    const Tables& tables = p.step.tables;
    const u32 ranks = p.step.comm.world_ranks, experts = p.step.comm.local_experts;
    const auto read = [&](const u32* table, u32 index) { return has_route ? table[index] : 0; };
    for (u32 i = grid_thread(); i < experts * ranks; i += grid_threads()) {
        if (records.rank_ends && i < ranks) records.rank_ends[i] = has_route ? tokens_before(p.step, i + 1) : 0;
        if (records.tally && i < experts) records.tally[i] += read(tables.counts, i);
        if (records.expert_ends && i < experts) {
            const u32 end = read(tables.first_of_expert, i) + read(tables.counts, i);
            records.expert_ends[i] = tables.alignment ? end : read(tables.first_of_expert, i + 1);
        }
        if (records.spans) {
            const u32 begin = has_route ? rows_before(p.step, i % ranks, i / ranks) : 0;
            const u32 end = has_route ? rows_before(p.step, i % ranks + 1, i / ranks) : 0;
            records.spans[i] = static_cast<u64>(begin) << 32 | (end - begin);
        }
    }
}
