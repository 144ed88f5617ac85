//! Memory that other ranks map, and the panel that a rank's host shares with its gates.
//!
//! Windows have no name: they are reached only through a file descriptor, and vanish with the last one.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::with_exposed_provenance_mut,
    sync::atomic::{AtomicU32, AtomicU64, Ordering},
    time::Duration,
};

use expertway_jit::{PinnedBuffer, SharedBuffer};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};

use super::layout::{Fault, Panel, Totals};
use crate::{
    device::{Device, Target},
    error::{Error, Result},
};

pub(super) enum Window {
    Host(MmapRaw, OwnedFd),
    Cuda(SharedBuffer),
}

fn no_memory(bytes: usize, error: impl Into<io::Error>) -> Error {
    Error::Group(format!("cannot map {bytes} bytes for the exchange ({}); try a lower `max_tokens`", error.into()))
}

impl Window {
    /// At least `bytes`, of which the first `zeroed` are zeros.
    pub fn new(device: &Device, bytes: usize, zeroed: usize) -> Result<Self> {
        if let Target::Cuda(cuda) = &device.0 {
            let buffer = SharedBuffer::alloc(cuda.gpu(), bytes)?;
            // SAFETY: the range is within the buffer, and a device's stream is live whenever it is used.
            unsafe { buffer.clear(zeroed.min(bytes), cuda.stream) }?;
            return Ok(Self::Cuda(buffer));
        }
        let create = || -> io::Result<File> {
            let file = File::from(memfd_create("expertway-window", MemfdFlags::CLOEXEC)?);
            fchmod(&file, Mode::RUSR | Mode::WUSR)?;
            file.set_len(bytes as u64)?;
            Ok(file)
        };
        Self::open(device, create().map_err(|error| no_memory(bytes, error))?.into(), bytes)
    }

    /// Maps the window that another process made with the same `bytes`.
    pub fn open(device: &Device, file: OwnedFd, bytes: usize) -> Result<Self> {
        if let Target::Cuda(cuda) = &device.0 {
            return Ok(Self::Cuda(SharedBuffer::import(cuda.gpu(), file, bytes)?));
        }
        Ok(Self::Host(MmapOptions::new().len(bytes).map_raw(&file).map_err(|error| no_memory(bytes, error))?, file))
    }

    /// Lets `device` reach a window that another thread of this process made.
    pub fn admit(&self, device: &Device) -> Result<()> {
        match (self, &device.0) {
            (Self::Cuda(buffer), Target::Cuda(cuda)) => Ok(buffer.admit(cuda.gpu())?),
            _ => Ok(()),
        }
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        match self {
            Self::Host(_, file) => file.as_fd(),
            Self::Cuda(buffer) => buffer.file(),
        }
    }

    pub fn address(&self) -> u64 {
        match self {
            Self::Host(memory, _) => memory.as_mut_ptr().expose_provenance() as u64,
            Self::Cuda(buffer) => buffer.address(),
        }
    }

    /// Copies part of the control block, after the work that is queued on `device`.
    ///
    /// # Safety
    /// On the CPU, nothing may be writing to those bytes.
    pub unsafe fn read(&self, device: &Device, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and a device's stream is live whenever it is used.
        unsafe {
            match (self, &device.0) {
                (Self::Cuda(buffer), Target::Cuda(cuda)) => buffer.download(offset, bytes, cuda.stream)?,
                _ => bytes
                    .as_mut_ptr()
                    .copy_from(with_exposed_provenance_mut(self.address() as usize + offset), bytes.len()),
            }
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Host(memory, _) => memory.len(),
            Self::Cuda(buffer) => buffer.bytes(),
        }
    }
}

/// Zeroed host memory, at an address that is the same for the host and the device.
pub(super) enum HostMemory {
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

/// Owns a [`Panel`].
pub(super) struct PanelMemory(HostMemory);

impl PanelMemory {
    pub fn new(device: &Device, timeout: Duration) -> Result<Self> {
        let panel = Self(HostMemory::new(device, size_of::<Panel>())?);
        panel.set_timeout(timeout);
        Ok(panel)
    }

    pub fn address(&self) -> usize {
        self.0.address()
    }

    fn panel(&self) -> *mut Panel {
        with_exposed_provenance_mut(self.address())
    }

    fn timeout_ns(&self) -> &AtomicU64 {
        // SAFETY: the field lives as long as `self`, and is only ever accessed atomically.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.panel()).timeout_ns) }
    }

    pub fn gone(&self, rank: usize) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.panel()).gone[rank]) }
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
            let faults = [&raw mut (*self.panel()).far_fault, &raw mut (*self.panel()).fault];
            let is_set = |&fault: &*mut Fault| AtomicU32::from_ptr(&raw mut (*fault).kind).load(Ordering::Acquire) != 0;
            faults.into_iter().find(is_set).map(|fault| *fault)
        }
    }

    /// Where a dispatch's gate leaves its totals.
    pub fn totals(&self) -> *mut Totals {
        // SAFETY: the field is inside the allocation.
        unsafe { &raw mut (*self.panel()).totals }
    }

    /// Where it leaves each local expert's count.
    pub fn counts(&self) -> *mut u32 {
        // SAFETY: as above.
        unsafe { (&raw mut (*self.panel()).counts).cast() }
    }
}
