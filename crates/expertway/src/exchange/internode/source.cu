// A source rank's workers: packing its tokens into send buffers, and adding the partial sums that come back.
#pragma once
#include "exchange/intranode/cuda/cast.cuh"
#include "exchange/intranode/cuda/sums.cuh"
#include "exchange/internode/layout.cuh"
#include "groups/scan.cuh"

// Where each node's send buffer starts, in units of the granularity. The whole block calls this.
EW_DEVICE const u32* buffer_starts(const NetworkParams& p) {
    __shared__ u32 starts[kMaxExperts + 1], unused[kMaxExperts + 1];
    for (u32 node = threadIdx.x; node < p.context.nodes; node += blockDim.x) {
        starts[node] = p.exchange.step.tables.send_sizes[3 * node + p.context.granularity];
    }
    scan_groups(starts, unused, p.context.nodes, 1);
    return starts;
}

// This lane's slot of a token, and where its payload or its partial sum lies.
struct LaneSlot {
    int expert = -1, node;
    u8* record;

    EW_DEVICE LaneSlot(const NetworkParams& p, const u32* starts, u32 token) : record(p.context.payload) {
        const u32 top_k = p.exchange.step.header.top_k;
        const NetworkSlot* net_slot = p.net_slots() + token * top_k + lane_index();
        if (lane_index() < top_k) expert = net_slot->expert;
        node = p.node_of(expert);
        if (node >= 0)
            record += static_cast<u64>(starts[node] + net_slot->offsets[p.context.granularity]) * p.context.pitch;
    }
};

EW_DEVICE void pack_send_buffers(const NetworkParams& p) {
    const ExchangeParams& given = p.exchange;
    const Header& header = given.step.header;
    const u32* starts = buffer_starts(p);
    const bool casts = header.dtype != given.rows.dtype;
    const u32 scales_at = given.step.layout.pitch, pieces = header.width / 8;
    RowCopier copier(given);
    for_each_item(header.tokens, casts ? divide_up(pieces, kPartPieces) : 1, [&](u32 token, u32 part) {
        const LaneSlot lane(p, starts, token);
        const bool leads = lowest_lane(__match_any_sync(kAllLanes, lane.node)) == lane_index();
        const u32 targets = __ballot_sync(kAllLanes, leads && lane.node >= 0);
        if (!targets) return;
        const auto each_record = [&](const auto& visit) {
            for (u32 rest = targets; rest; rest &= rest - 1) visit(pointer_of_lane(lane.record, lowest_lane(rest)));
        };
        if (part == 0 && given.weights.data) {
            const bool has = lane_index() < header.id_columns();
            const float weight = has ? given.weights.real(token, lane_index()) : 0.0f;
            each_record([&](u8* record) {
                if (has) reinterpret_cast<float*>(record + scales_at)[header.scales + lane_index()] = weight;
            });
        }
        if (!casts) {
            copier.copy(given.row(token), lane.record, targets);
            return copy_values<float>(given.scales.row<float>(token), header.scales, lane.record + scales_at, targets);
        }
        const auto store = [&](u32 piece, uint2 cast, float scale) {
            each_record([&](u8* record) {
                store_cast(header, record, reinterpret_cast<float*>(record + scales_at), piece, cast, scale);
            });
        };
        const auto nothing = [] {};
        given.rows.dtype == DType::kBF16 ? cast_part<BF16>(given, token, part, nothing, store)
                                         : cast_part<F16>(given, token, part, nothing, store);
    });
}

// This lane's part in a token's sum. `lanes` are those that stand for a partial sum each.
struct Term {
    int expert, owner;
    const u8* row;
    float weight;
    u32 lanes;

    // Unless it `weighs`, a weight is 1, or NaN for an expert that the token was not dispatched to.
    EW_DEVICE Term(const NetworkParams& p, const u32* starts, u32 token, bool weighs = true) {
        const ExchangeParams& out = p.exchange;
        const LaneSlot lane(p, starts, token);
        const u32 own = lane_index();
        expert = lane.expert;
        weight = weighs && out.weights.data && own < out.step.header.top_k ? out.weights.real(token, own) : 1.0f;
        row = pointer_of_lane(lane.record, out.ids.data ? follow_ids(out, token, expert, weight) : own);
        owner = p.context.granularity == kByNode ? p.node_of(expert) : out.step.comm.rank_of(expert);
        const u32 last = p.context.granularity == kBySlot ? own : highest_lane(__match_any_sync(kAllLanes, owner));
        lanes = __ballot_sync(kAllLanes, owner >= 0 && last == own);
    }
};

EW_DEVICE void sum_internode(const NetworkParams& p) {
    const ExchangeParams& out = p.exchange;
    const Header& header = out.step.header;
    if (p.block_has_failed()) return poison_sums(out);
    const u32* starts = buffer_starts(p);
    const u32 pieces = out.row_bytes / 16;
    for_each_item(header.tokens, divide_up(pieces, kPartPieces), [&](u32 token, u32 part) {
        const Term term(p, starts, token);
        const Partials partials =
            Partials::sorted(term.row, term.weight, term.lanes, out.by_rank ? term.owner : lane_index());
        if (header.carried && part == 0) sum_carried(out, token, partials, term.owner >= 0 ? term.row : nullptr);
        sum_row(out, token, partials, out.row(token), part * kPartPieces, min((part + 1) * kPartPieces, pieces));
    });
}
