//! Host memory that a rank shares with its kernels, such as its status block.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use expertway_jit::PinnedBuffer;
use memmap2::{MmapOptions, MmapRaw};

use super::window::no_memory;
use crate::base::Result;
use crate::exchange::layout::{Fault, StatusBlock};
use crate::runtime::{Device, Target};

/// Zeroed host memory, at an address that is the same for the host and the device.
pub(crate) enum HostMemory {
    Plain(MmapRaw),
    Pinned(PinnedBuffer),
}

impl HostMemory {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        Ok(match &device.0 {
            Target::Cpu => {
                Self::Plain(MmapOptions::new().len(bytes).map_anon().map_err(|e| no_memory(bytes, e))?.into())
            }
            Target::Cuda(cuda) => Self::Pinned(PinnedBuffer::zeroed(cuda.gpu(), bytes)?),
        })
    }

    pub fn address(&self) -> usize {
        match self {
            Self::Plain(memory) => memory.as_mut_ptr().expose_provenance(),
            Self::Pinned(buffer) => buffer.address(),
        }
    }
}

/// Owns a [`StatusBlock`].
pub(crate) struct StatusMemory(HostMemory);

impl StatusMemory {
    pub fn new(device: &Device, timeout: Duration) -> Result<Self> {
        let status = Self(HostMemory::new(device, size_of::<StatusBlock>())?);
        status.set_timeout(timeout);
        Ok(status)
    }

    pub fn block(&self) -> *mut StatusBlock {
        with_exposed_provenance_mut(self.0.address())
    }

    fn timeout_ns(&self) -> &AtomicU64 {
        // SAFETY: the field lives as long as `self`, and is only ever accessed atomically.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.block()).timeout_ns) }
    }

    pub fn gone(&self, rank: usize) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.block()).gone[rank]) }
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout_ns().load(Ordering::Relaxed))
    }

    pub fn set_timeout(&self, timeout: Duration) {
        self.timeout_ns().store(timeout.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn fault(&self) -> Option<Fault> {
        // SAFETY: a fault is written once, before its kind, which is only ever accessed atomically.
        unsafe {
            let faults = [&raw mut (*self.block()).network_fault, &raw mut (*self.block()).fault];
            let is_set = |&fault: &*mut Fault| AtomicU32::from_ptr(&raw mut (*fault).kind).load(Ordering::Acquire) != 0;
            faults.into_iter().find(is_set).map(|fault| *fault)
        }
    }
}
