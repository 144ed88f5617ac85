// A pipe's message: a gate that waits for its place, the copy, and a gate that tells the peer. `pipe.rs` has the
// layout.
#include "exchange/intranode/cuda/worker.cuh"

constexpr u32 kHeadBytes = 256;

struct PipeParams {
    Team team;
    uint4* data;
    u8* ring;
    u64 place_bytes;
    u32 pieces, depth, peer, sends, closes;

    // The messages that this rank has sent to the peer, or received from it.
    EW_DEVICE u64* told() const { return &(sends ? team.windows[peer]->ready : team.windows[peer]->done)[team.rank]; }

    EW_DEVICE u8* place(u64 number) const { return ring + number % depth * place_bytes; }
};

EW_DEVICE void pipe_gate(const PipeParams& p) {
    const Team& team = p.team;
    if (__syncthreads_or(team.own().failed)) return;
    Cause cause = Cause::kNone;
    u32 theirs = 0;
    if (threadIdx.x == p.peer) {
        const u64 number = load_relaxed_sys(p.told());
        const u64 needed = number + 1 - (p.sends ? min(number + 1, static_cast<u64>(p.depth)) : 0);
        const u64* flag = &(p.sends ? team.own().done : team.own().ready)[p.peer];
        u32& size = *reinterpret_cast<u32*>(p.place(number));
        if (p.closes) {
            if (p.sends) size = p.pieces;
            store_release_sys(p.told(), number + 1);
        } else {
            const u32 never = 0;
            cause = await_peer(team, p.peer, never, [&] { return load_acquire_sys(flag) >= needed; });
            if (cause == Cause::kNone && !p.sends && (theirs = size) != p.pieces) cause = Cause::kDisagreement;
        }
    }
    report(team, p.peer, cause, kAgreedFields, p.pieces, theirs);
}

EW_DEVICE void pipe_copy(const PipeParams& p) {
    constexpr u32 kPiece = 4 * kWarpLanes;
    if (p.team.own().failed) return fill(p.data, p.sends ? 0 : 2ull * p.pieces, ~0ull, grid_thread(), grid_threads());
    uint4* place = reinterpret_cast<uint4*>(p.place(load_relaxed_sys(p.told())) + kHeadBytes);
    for (u32 first = grid_warp() * kPiece; first < p.pieces; first += grid_warps() * kPiece) {
        const u32 count = min(kPiece, p.pieces - first);
        copy_values<uint4>((p.sends ? p.data : place) + first, count, (p.sends ? place : p.data) + first, 1);
    }
}
