// The kernels before and after NCCL carries greetings. Each is one block, with threads for peers.
#include "exchange/internode/layout.cuh"

// How long to wait for the watchdog to learn why a peer has failed.
constexpr u64 kBrokenNs = 10000000000;

EW_DEVICE void write_greetings(const NetworkParams& p) {
    const Step& step = p.exchange.step;
    const Relay& relay = p.relay;
    Greeting greeting = {step.header, relay.grain, p.block_has_failed()};
    greeting.header.number = relay.board->number + 1;
    // After a failure, the route's memory may have been given to something else.
    const bool has_route = step.tables.id && relay.phase == Phase::kGreeting && !greeting.failed;
    if (has_route && !step.starts_route()) greeting.header.route = *step.tables.id;
    for (u32 i = threadIdx.x; i < relay.peer_count; i += blockDim.x) {
        if (has_route && step.starts_route()) {
            const u32* sizes = step.tables.stream_sizes + 3 * relay.seats[relay.peers[i]].node;
#pragma unroll
            for (u32 grain = 0; grain < 3; ++grain) greeting.sizes[grain] = sizes[grain];
        }
        relay.greetings()[i] = greeting;
        if (relay.peers[i] == step.team.rank) relay.greetings()[relay.peer_count + i] = greeting;
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    if (has_route && step.starts_route()) *step.tables.id = greeting.header.number;
    relay.board->number = greeting.header.number;
    store_release_sys(reinterpret_cast<u32*>(&relay.board->phase), static_cast<u32>(relay.phase));
}

EW_DEVICE void read_greetings(const NetworkParams& p) {
    // The header's own, one that may differ, and then the grain.
    constexpr u32 kWords = kAgreedFields + 2, kSkipped = kAgreedFields;
    __shared__ u32 first_wrong, broken;
    const Relay& relay = p.relay;
    const auto words = [&](u32 index) { return reinterpret_cast<const u32*>(relay.greetings() + index); };
    if (threadIdx.x == 0) first_wrong = ~0u, broken = 0;
    if (p.block_has_failed()) return;
    for (u32 i = threadIdx.x; i < relay.peer_count * kWords; i += blockDim.x) {
        const u32 peer = i / kWords, word = i % kWords;
        if (word == kSkipped) {
            if (relay.greetings()[relay.peer_count + peer].failed) atomicMax(&broken, relay.peers[peer] + 1);
        } else if (disagree(word, words(peer)[word], words(relay.peer_count + peer)[word])) {
            atomicMin(&first_wrong, i);
        }
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    if (broken) {
        store_release_sys(&relay.board->broken, broken);
        const u64 end = now_ns() + kBrokenNs;
        while (!load_acquire_sys(relay.gone)) {
            if (now_ns() >= end) return p.report_far(Cause::kGone, broken - 1, 0, 0, 0);
        }
    } else if (first_wrong != ~0u) {
        const u32 peer = first_wrong / kWords, word = first_wrong % kWords;
        p.report_far(Cause::kDisagreement, relay.peers[peer], word, words(peer)[word],
                     words(relay.peer_count + peer)[word]);
    } else {
        relay.board->sent_bytes += relay.bytes;
        store_release_sys(reinterpret_cast<u32*>(&relay.board->phase), static_cast<u32>(relay.next_phase));
    }
}
