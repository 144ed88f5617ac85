// A source's workers: packing its tokens into its streams, and summing the terms that come back in them.
#include "exchange/intranode/cuda/cast.cuh"
#include "exchange/intranode/cuda/sums.cuh"
#include "exchange/internode/layout.cuh"
#include "groups/scan.cuh"

// Where each node's stream starts, in units of the grain. The whole block calls this.
EW_DEVICE const u32* stream_starts(const NetworkParams& p) {
    __shared__ u32 starts[kMaxExperts + 1], unused[kMaxExperts + 1];
    for (u32 node = threadIdx.x; node < p.relay.nodes; node += blockDim.x) {
        starts[node] = p.exchange.step.tables.stream_sizes[3 * node + p.relay.grain];
    }
    scan_groups(starts, unused, p.relay.nodes, 1);
    return starts;
}

// This lane's slot of a token, and where its cargo or its term lies.
struct Lane {
    int expert = -1, node;
    u8* record;

    EW_DEVICE Lane(const NetworkParams& p, const u32* starts, u32 token) : record(p.relay.cargo) {
        const u32 top_k = p.exchange.step.header.top_k;
        const Leg* leg = p.legs() + token * top_k + lane_index();
        if (lane_index() < top_k) expert = leg->expert;
        node = p.node_of(expert);
        if (node >= 0) record += static_cast<u64>(starts[node] + leg->places[p.relay.grain]) * p.relay.pitch;
    }
};

EW_DEVICE void pack_streams(const NetworkParams& p) {
    const ExchangeParams& given = p.exchange;
    const Header& header = given.step.header;
    const u32* starts = stream_starts(p);
    const bool casts = header.dtype != given.rows.dtype;
    const u32 scales_at = given.step.parts.pitch, pieces = header.width / 8;
    Mover mover(given);
    for_each_item(header.tokens, casts ? divide_up(pieces, kPartPieces) : 1, [&](u32 token, u32 part) {
        const Lane lane(p, starts, token);
        const bool leads = lowest_lane(__match_any_sync(kAllLanes, lane.node)) == lane_index();
        const u32 targets = __ballot_sync(kAllLanes, leads && lane.node >= 0);
        if (!targets) return;
        const auto each_record = [&](const auto& visit) {
            for (u32 rest = targets; rest; rest &= rest - 1) visit(pointer_of_lane(lane.record, lowest_lane(rest)));
        };
        if (part == 0 && given.weights.data) {
            const bool has = lane_index() < header.shown_slots();
            const float weight = has ? given.weights.real(token, lane_index()) : 0.0f;
            each_record([&](u8* record) {
                if (has) reinterpret_cast<float*>(record + scales_at)[header.scales + lane_index()] = weight;
            });
        }
        if (!casts) {
            mover.copy(given.row(token), lane.record, targets);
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

EW_DEVICE void sum_streams(const NetworkParams& p) {
    const ExchangeParams& out = p.exchange;
    const Header& header = out.step.header;
    if (p.block_has_failed()) return spoil_sums(out);
    const u32* starts = stream_starts(p);
    const u32 pieces = out.row_bytes / 16;
    for_each_item(header.tokens, divide_up(pieces, kPartPieces), [&](u32 token, u32 part) {
        Lane lane(p, starts, token);
        const u32 own = lane_index();
        float weight = out.weights.data && own < header.top_k ? out.weights.real(token, own) : 1.0f;
        const u32 slot = out.ids.data ? follow_ids(out, token, lane.expert, weight) : own;
        const u8* row = pointer_of_lane(lane.record, slot);
        const int owner = p.relay.grain == kByNode ? lane.node : out.step.team.rank_of(lane.expert);
        const u32 last = p.relay.grain == kBySlot ? own : highest_lane(__match_any_sync(kAllLanes, owner));
        const u32 lanes = __ballot_sync(kAllLanes, owner >= 0 && last == own);
        const Terms terms = Terms::sorted(row, weight, lanes, out.by_rank ? owner : own);
        if (header.carried && part == 0) sum_carried(out, token, terms, owner >= 0 ? row : nullptr);
        sum_row(out, token, terms, out.row(token), part * kPartPieces, min((part + 1) * kPartPieces, pieces));
    });
}
