//! What a rank's kernels and its host share in host memory.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

pub(crate) use crate::params::{Fault, StatusBlock, Totals};

/// Across nodes, how much longer than the timeout a rank waits for one that may itself be waiting.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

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
