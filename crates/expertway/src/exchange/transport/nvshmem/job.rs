//! A process's one NVSHMEM job, and the regions of its symmetric heap that groups take in turn.
//!
//! NVSHMEM's allocations and its end are collective, and would wait for a dead rank. So the heap is allocated once, and
//! lasts as long as the process.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use expertway_jit::{Gpu, Kernel, Nvshmem, NvshmemId};

use crate::base::{Result, require};
use crate::params::MailboxParams;
use crate::runtime::{Kernel as _, kernel};

pub(super) const THREADS: u32 = 256;
pub(super) const REGION_BYTES: usize = 15 << 20;
pub(crate) const REGIONS: usize = 16;

kernel!(MailboxKernel for MailboxParams => ("exchange/transport/mailbox/mailbox.cu", "serve_mailboxes", THREADS), pdl: false);

static JOB: OnceLock<Job> = OnceLock::new();

pub(crate) struct Job {
    /// The same in all its processes.
    pub name: u64,
    pub pe: u32,
    pub gpu: Arc<Gpu>,
    pub(super) kernel: Kernel,
    heap: u64,
    regions: Mutex<[Tenant; REGIONS]>,
    /// Whether any group has failed. A quiet covers every PE, and never ends if that group has put to a dead one.
    pub(super) has_failed: AtomicBool,
}

/// For each region, whether a rank can give it to a new group, and whether the quiet that comes first might never end.
type Offer = [(bool, bool); REGIONS];

/// The first region that every rank offers, and if possible one that is no risk to any.
pub(crate) fn choose_region(offers: &[Offer]) -> Option<usize> {
    let free = (0..REGIONS).filter(|&region| offers.iter().all(|offer| offer[region].0));
    free.min_by_key(|&region| offers.iter().any(|offer| offer[region].1))
}

/// The group that has a region, or that had it last.
#[derive(Default)]
struct Tenant {
    is_open: bool,
    pes: Vec<u32>,
}

/// A group's region. Dropping it frees that for a later group.
pub(crate) struct Lease {
    pub(super) job: &'static Job,
    index: usize,
    /// Whether an earlier group's operations may still be under way.
    pub was_used: bool,
}

impl Job {
    pub fn current() -> Option<&'static Self> {
        JOB.get()
    }

    /// Finds NVSHMEM and links the kernel, without waiting for any rank.
    pub fn prepare(gpu: &Gpu) -> Result<&'static Nvshmem> {
        let nvshmem = Nvshmem::get()?;
        Ok(nvshmem.prepare(gpu, &MailboxKernel.source()).map(|()| nvshmem)?)
    }

    /// Blocks until every rank has called it.
    pub fn start(gpu: Arc<Gpu>, id: NvshmemId, name: u64, (pe, pes): (usize, usize)) -> Result<&'static Self> {
        let job = Nvshmem::get()?.start(&gpu, id, pe, pes, REGIONS * REGION_BYTES)?;
        let (kernel, heap) = (job.load(&MailboxKernel.source())?, job.heap());
        let (regions, has_failed) = Default::default();
        Ok(JOB.get_or_init(|| Self { name, pe: pe as u32, gpu, kernel, heap, regions, has_failed }))
    }

    fn regions(&self) -> MutexGuard<'_, [Tenant; REGIONS]> {
        self.regions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Which regions a group of `pes` may take here. All that may still write to one must be in the group, since only
    /// they can complete their operations first.
    pub fn offer(&self, pes: &[u32]) -> Offer {
        let has_failed = self.has_failed.load(SeqCst);
        let is_free = |last: &Tenant| !last.is_open && last.pes.iter().all(|pe| pes.contains(pe));
        self.regions().each_ref().map(|last| (is_free(last), has_failed && !last.pes.is_empty()))
    }

    pub fn lease(&'static self, index: usize, pes: &[u32]) -> Result<Lease> {
        let tenant = &mut self.regions()[index];
        require!(!tenant.is_open, "two threads are making groups with NVSHMEM at once; make one after the other");
        let last = std::mem::replace(tenant, Tenant { is_open: true, pes: pes.to_vec() });
        Ok(Lease { job: self, index, was_used: !last.pes.is_empty() })
    }
}

impl Lease {
    pub(super) fn address(&self) -> u64 {
        self.job.heap + (self.index * REGION_BYTES) as u64
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.job.regions()[self.index].is_open = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_failure_a_used_region_is_the_last_choice() {
        let (taken, safe, risky) = ((false, false), (true, false), (true, true));
        let offer = |first: &[(bool, bool)]| std::array::from_fn(|region| *first.get(region).unwrap_or(&taken));
        assert_eq!(choose_region(&[offer(&[taken, safe, safe]), offer(&[safe; 3])]), Some(1));
        assert_eq!(choose_region(&[offer(&[safe; 3]), offer(&[risky, risky, safe])]), Some(2));
        assert_eq!(choose_region(&[offer(&[safe; 2]), offer(&[taken, risky, safe])]), Some(1));
        assert_eq!(choose_region(&[offer(&[safe]), offer(&[taken, safe])]), None);
    }
}
