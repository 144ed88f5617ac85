// A combine that rounds only once, but adds each node's terms first, in FP32.
//
// With padded send buffers the relay ranks form those sums, since one of them is less to send than a node's terms.
// Otherwise the terms cross the network, and the source forms the same sums.
#include "exchange/internode/source.cu"

// Tells the relay ranks which experts to sum for each token, numbered within their nodes, and with which weights.
EW_DEVICE void pack_terms(const NetworkParams& p) {
    const ExchangeParams& given = p.exchange;
    const Comm& comm = given.step.comm;
    const Header& header = given.step.header;
    if (p.block_has_failed()) return;
    const u32 top_k = header.top_k, own = lane_index(), slots = p.context.nodes * header.batch * top_k;
    for (u32 i = grid_thread(); i < slots; i += grid_threads()) {
        const u32 record = i / top_k;
        if (record % header.batch >= given.step.tables.used_sizes[3 * (record / header.batch)]) p.context.terms[i] = -1;
    }
    for_each_item(header.tokens, 1, [&](u32 token, u32) {
        const NetworkSlot sent = own < top_k ? p.net_slots()[token * top_k + own] : NetworkSlot{-1};
        const int expert =
            given.ids.data && own < top_k ? comm.expert(given.ids.integer(token * top_k + own)) : sent.expert;
        const float weight = given.weights.data && own < top_k ? given.weights.real(token, own) : 1.0f;
        const int sent_to = p.node_of(sent.expert), node = p.node_of(expert), rank = comm.rank_of(expert);
        const int local = node < 0 ? -1 : expert + comm.first_expert_of(p.context.locations[rank].index - rank);
        const bool leads = lowest_lane(__match_any_sync(kAllLanes, sent_to)) == own && sent_to >= 0;
        for (u32 rest = __ballot_sync(kAllLanes, leads); rest; rest &= rest - 1) {
            const int target = __shfl_sync(kAllLanes, sent_to, lowest_lane(rest));
            const u32 record = target * header.batch + __shfl_sync(kAllLanes, sent.offsets[kByNode], lowest_lane(rest));
            if (own >= top_k) continue;
            p.context.terms[record * top_k + own] = node == target ? local : -1;
            p.context.terms[slots + record * top_k + own] = __float_as_int(weight);
        }
    });
}

// A warp writes pieces `begin` to `end` of the sum of the token's biases and of partial sums in FP32.
template <class T>
EW_DEVICE void sum_float_pieces(const ExchangeParams& p, u32 token, const Partials& partials, u32 begin, u32 end) {
    for (; begin < end; begin += kWarpLanes) {
        const u32 piece = min(begin + lane_index(), end - 1);
        float sums[8] = {};
        add_biases<T>(p, token, piece, sums);
#pragma unroll 4
        for (u32 i = 0; i < partials.count; ++i) {
            const float4* row = reinterpret_cast<const float4*>(pointer_of_lane(partials.row, i));
            const float4 low = row[2 * piece], high = row[2 * piece + 1];
            const float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            const float weight = __shfl_sync(kAllLanes, partials.weight, i);
#pragma unroll
            for (u32 j = 0; j < 8; ++j) sums[j] = fmaf(weight, values[j], sums[j]);
        }
        if (begin + lane_index() < end) reinterpret_cast<uint4*>(p.row(token))[piece] = pack_piece<T>(sums);
    }
}

template <class T>
EW_DEVICE void sum_by_node(const NetworkParams& p, const u32* starts, u32 token, u32 part) {
    const ExchangeParams& out = p.exchange;
    const u32 own = lane_index(), begin = part * kPartPieces, end = min(begin + kPartPieces, out.row_bytes / 16);
    const bool are_sums = p.context.granularity == kByNode, carries = out.step.header.carried && part == 0;
    const Term term(p, starts, token, !are_sums);
    const int node = p.node_of(term.expert);
    const u32 from = Partials::order(term.lanes, node * (kMaxExperts + kWarpLanes) + (out.by_rank ? term.owner : own));
    Partials partials = Partials::from_lanes(term.row, term.weight, term.lanes, from);
    if (are_sums) {
        sum_float_pieces<T>(out, token, partials, begin, end);
    } else {
        const int own_node = __shfl_sync(kAllLanes, node, from), next_node = __shfl_down_sync(kAllLanes, own_node, 1);
        const u32 ends = __ballot_sync(kAllLanes, own + 1 == partials.count || own_node != next_node);
        sum_pieces<T>(out, token, partials, out.row(token), begin, end, AddRow<T, false>{ends});
    }
    // The carried weights follow the row, which is twice as long in FP32.
    const u32 more = are_sums ? out.row_bytes : 0;
    partials.row += more / sizeof(uint4);
    if (carries) sum_carried(out, token, partials, term.owner >= 0 ? term.row + more : nullptr);
}

EW_DEVICE void sum_nodes(const NetworkParams& p) {
    const ExchangeParams& out = p.exchange;
    if (p.block_has_failed()) return poison_sums(out);
    const u32* starts = buffer_starts(p);
    for_each_item(out.step.header.tokens, divide_up(out.row_bytes / 16, kPartPieces), [&](u32 token, u32 part) {
        out.rows.dtype == DType::kBF16 ? sum_by_node<BF16>(p, starts, token, part)
                                       : sum_by_node<F16>(p, starts, token, part);
    });
}
