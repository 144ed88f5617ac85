//! What a rank's kernels and its host share in host memory.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use expertway_jit::params;

use super::window::MAX_NODE_RANKS;
use crate::runtime::MAX_EXPERTS;

/// Across nodes, how much longer than the timeout a rank waits for one that may itself be waiting.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

params! {
    /// Why a wait or a check has failed. `kind` is written last, and is 0 until then.
    pub(crate) struct Fault {
        pub kind: u32,
        pub field: u32,
        pub mine: u32,
        pub theirs: u32,
        // Unless 0, 1 more than the rank of another node that is blamed.
        pub remote: u32,
        pub blamed: [u32; MAX_NODE_RANKS],
    }
}

params! {
    /// What a dispatch brings to a rank.
    pub(crate) struct Totals {
        pub tokens: u32,
        // Those that name one of this rank's experts.
        pub slots: u32,
        // The rows of the result, padding included.
        pub rows: u32,
        // The largest batch of any rank.
        pub most_tokens: u32,
    }
}

params! {
    /// Host-mapped memory, through which a rank's kernels report faults and totals, and its host ends their waits.
    pub(crate) struct StatusBlock {
        pub timeout_ns: u64,
        // Set by the host once a rank will send nothing more.
        pub gone: [u32; MAX_NODE_RANKS],
        pub fault: Fault,
        // The fault of the inter-node kernels, which run beside the wait kernels.
        pub network_fault: Fault,
        pub totals: Totals,
        // Each local expert's slots, for a step that `tells_counts`.
        pub counts: [u32; MAX_EXPERTS],
    }
    nests Fault, Totals
}

impl StatusBlock {
    /// # Safety
    /// A status block in host memory is at `address`, and no other thread is reporting to it.
    pub unsafe fn report_network_fault(address: u64, fault: &Fault) {
        // SAFETY: the caller's promise. Readers look at the rest only once they have seen the kind.
        unsafe {
            let to = &raw mut (*with_exposed_provenance_mut::<Self>(address as usize)).network_fault;
            ((*to).field, (*to).mine, (*to).theirs, (*to).remote) =
                (fault.field, fault.mine, fault.theirs, fault.remote);
            AtomicU32::from_ptr(&raw mut (*to).kind).store(fault.kind, Ordering::Release);
        }
    }
}
