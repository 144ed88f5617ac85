//! A process's one NVSHMEM job, and the regions of its symmetric heap that groups take in turn.
//!
//! NVSHMEM's allocations and its end are collective, and would wait for a dead rank. So the heap is allocated once, and
//! lasts as long as the process.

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
        Ok(JOB.get_or_init(|| Self { name, pe: pe as u32, gpu, kernel, heap, regions: Mutex::default() }))
    }

    fn regions(&self) -> MutexGuard<'_, [Tenant; REGIONS]> {
        self.regions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Which regions a group of `pes` may take here. All that may still write to one must be in the group, since only
    /// they can complete their operations first.
    pub fn free_regions(&self, pes: &[u32]) -> [bool; REGIONS] {
        self.regions().each_ref().map(|last| !last.is_open && last.pes.iter().all(|pe| pes.contains(pe)))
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
