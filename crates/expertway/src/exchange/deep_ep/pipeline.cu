// Sends or receives a message in three launches: wait for its slot, copy it, tell the peer. See `pipeline.rs`.
#include "exchange/intranode/cuda/worker.cuh"

constexpr u32 kHeadBytes = 256;

struct EW_REPR_C PipeParams {
    Comm comm;
    uint4* data;
    u8* ring;
    u64 slot_bytes;
    u32 pieces, depth, peer, sends;
    u32 closes;  // whether this is the launch after the copy, which tells the peer

    // The messages that this rank has sent to the peer, or received from it.
    EW_DEVICE u64* told() const { return &(sends ? comm.windows[peer]->ready : comm.windows[peer]->done)[comm.rank]; }

    EW_DEVICE u8* slot(u64 number) const { return ring + number % depth * slot_bytes; }
};

EW_DEVICE void pipe_wait(const PipeParams& p) {
    const Comm& comm = p.comm;
    if (__syncthreads_or(comm.own().failed)) return;
    Cause cause = Cause::kNone;
    u32 theirs = 0;
    if (threadIdx.x == p.peer) {
        const u64 number = load_relaxed_sys(p.told());
        const u64 needed = number + 1 - (p.sends ? min(number + 1, static_cast<u64>(p.depth)) : 0);
        const u64* flag = &(p.sends ? comm.own().done : comm.own().ready)[p.peer];
        u32& size = *reinterpret_cast<u32*>(p.slot(number));
        if (p.closes) {
            if (p.sends) size = p.pieces;
            store_release_sys(p.told(), number + 1);
        } else {
            const u32 never = 0;
            cause = await_peer(comm, p.peer, never, [&] { return load_acquire_sys(flag) >= needed; });
            if (cause == Cause::kNone && !p.sends && (theirs = size) != p.pieces) cause = Cause::kDisagreement;
        }
    }
    report(comm, p.peer, cause, kAgreedFields, p.pieces, theirs);
}

EW_DEVICE void pipe_copy(const PipeParams& p) {
    constexpr u32 kPiece = 4 * kWarpLanes;
    if (p.comm.own().failed) return fill(p.data, p.sends ? 0 : 2ull * p.pieces, ~0ull, grid_thread(), grid_threads());
    uint4* slot = reinterpret_cast<uint4*>(p.slot(load_relaxed_sys(p.told())) + kHeadBytes);
    for (u32 first = grid_warp() * kPiece; first < p.pieces; first += grid_warps() * kPiece) {
        const u32 count = min(kPiece, p.pieces - first);
        copy_values<uint4>((p.sends ? p.data : slot) + first, count, (p.sends ? slot : p.data) + first, 1);
    }
}
