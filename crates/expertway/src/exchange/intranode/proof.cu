// Moves a value each way through the mappings of other ranks' windows. It waits for nothing. See `proof.rs`.
#include "exchange/layout/layout.cuh"
#include "ptx/system.cuh"

// One value twice: moved as rows are, and as the protocol's counters are.
struct EW_REPR_C Probe {
    u64 plain, ordered;
};

// Lies at the start of a window while its group forms, in place of the control block.
struct EW_REPR_C Proof {
    Probe stored[kMaxRanks];  // by each rank, the owner included
    Probe loaded[kMaxRanks];  // by the owner, from each rank's window
};

struct EW_REPR_C ProofParams {
    Proof* own;
    Proof* windows[kMaxRanks];  // null for those that are left out
    u64 secret;
    u32 rank;
};

EW_DEVICE void probe_windows(const ProofParams& p) {
    const u32 peer = threadIdx.x;
    Proof* theirs = p.windows[peer];
    if (!theirs) return;
    p.own->loaded[peer] = {theirs->stored[peer].plain, load_acquire_sys(&theirs->stored[peer].ordered)};
    theirs->stored[p.rank].plain = p.secret;
    store_release_sys(&theirs->stored[p.rank].ordered, p.secret);
}
