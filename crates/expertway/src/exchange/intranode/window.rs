//! Memory that other ranks map.
//!
//! Windows have no name: they are reached only through a file descriptor, and vanish with the last one.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, ptr, slice};

use expertway_jit::SharedBuffer;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, Mode, fchmod, memfd_create};

use crate::base::{Error, Result};
use crate::runtime::{Device, Target};

pub(crate) enum Window {
    Host(MmapRaw, OwnedFd),
    Cuda(SharedBuffer),
}

pub(crate) fn no_memory(bytes: usize, error: impl Into<io::Error>) -> Error {
    Error::Group(
        format!("cannot map {bytes} bytes for the exchange ({}); try a lower `max_tokens`", error.into()).into(),
    )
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
    /// `value` is plain numbers. On the CPU, nothing may be writing to those bytes.
    pub unsafe fn read<T: Copy>(&self, device: &Device, offset: usize, value: &mut T) -> Result<()> {
        // SAFETY: the caller's promise, and a device's stream is live whenever it is used.
        unsafe {
            let bytes = slice::from_raw_parts_mut(ptr::from_mut(value).cast(), size_of::<T>());
            match (self, &device.0) {
                (Self::Cuda(buffer), Target::Cuda(cuda)) => buffer.download(offset, bytes, cuda.stream)?,
                _ => *value = *ptr::with_exposed_provenance(self.address() as usize + offset),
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
