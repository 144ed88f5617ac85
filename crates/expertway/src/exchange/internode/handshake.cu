// The kernels before and after the transport carries handshakes. Each is one block, with threads for peers.
#include "exchange/internode/layout.cuh"

// How long to wait for the watchdog to learn why a peer has failed.
constexpr u64 kBrokenNs = 10000000000;

EW_DEVICE void write_handshakes(const NetworkParams& p) {
    const Step& step = p.exchange.step;
    const NetworkContext& context = p.context;
    Handshake handshake = {step.header, context.format(), p.block_has_failed()};
    handshake.header.number = context.status->number + 1;
    // After a failure, the route's memory may have been given to something else.
    const bool has_route = step.tables.id && context.state == NetworkState::kHandshake && !handshake.failed;
    if (has_route && !step.starts_route()) handshake.header.route = *step.tables.id;
    for (u32 i = threadIdx.x; i < context.peer_count; i += blockDim.x) {
        if (has_route && step.starts_route()) {
            const u32* sizes = step.tables.used_sizes + 3 * context.locations[context.peers[i]].node;
#pragma unroll
            for (u32 granularity = 0; granularity < 3; ++granularity) handshake.sizes[granularity] = sizes[granularity];
        }
        context.handshakes()[i] = handshake;
        if (context.peers[i] == step.comm.rank) context.handshakes()[context.peer_count + i] = handshake;
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    if (has_route && step.starts_route()) *step.tables.id = handshake.header.number;
    context.status->number = handshake.header.number;
    store_release_sys(reinterpret_cast<u32*>(&context.status->state), static_cast<u32>(context.state));
}

EW_DEVICE void read_handshakes(const NetworkParams& p) {
    // Compares the header's agreed fields and the granularity. One word between them is skipped, since it may differ.
    constexpr u32 kWords = kAgreedFields + 2, kSkipped = kAgreedFields;
    __shared__ u32 first_wrong, broken;
    const NetworkContext& context = p.context;
    const auto words = [&](u32 index) { return reinterpret_cast<const u32*>(context.handshakes() + index); };
    if (threadIdx.x == 0) first_wrong = ~0u, broken = 0;
    if (p.block_has_failed()) return;
    const Step& step = p.exchange.step;
    const bool has_sizes = step.tables.id && step.starts_route() && context.state == NetworkState::kHandshake;
    for (u32 i = threadIdx.x; has_sizes && i < 3 * context.peer_count; i += blockDim.x) {
        const u32 size = context.handshakes()[context.peer_count + i / 3].sizes[i % 3];
        step.tables.used_sizes[3 * (step.comm.ranks + context.peers[i / 3]) + i % 3] = size;
    }
    for (u32 i = threadIdx.x; i < context.peer_count * kWords; i += blockDim.x) {
        const u32 peer = i / kWords, word = i % kWords;
        if (word == kSkipped) {
            if (context.handshakes()[context.peer_count + peer].failed) atomicMax(&broken, context.peers[peer] + 1);
        } else if (disagree(word, words(peer)[word], words(context.peer_count + peer)[word])) {
            atomicMin(&first_wrong, i);
        }
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    if (broken) {
        store_release_sys(&context.status->broken, broken);
        const u64 end = now_ns() + kBrokenNs;
        while (!load_acquire_sys(context.gone)) {
            if (now_ns() >= end) return p.report_network_fault(Cause::kGone, broken - 1, 0, 0, 0);
        }
    } else if (first_wrong != ~0u) {
        const u32 peer = first_wrong / kWords, word = first_wrong % kWords;
        p.report_network_fault(Cause::kDisagreement, context.peers[peer], word, words(peer)[word],
                               words(context.peer_count + peer)[word]);
    } else {
        context.status->sent_bytes += context.bytes;
        store_release_sys(reinterpret_cast<u32*>(&context.status->state), static_cast<u32>(context.next_state));
    }
}
