//! Memory that other ranks map.
//!
//! Windows have no name: they are reached only through a file descriptor or a fabric handle, and vanish with their last
//! user.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, ptr, slice};

use expertway_jit::{FabricHandle, SharedBuffer};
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
    /// At least `bytes`, of which the first `zeroed` are zeros. Only a GPU's can be `on_fabric`.
    pub fn new(device: &Device, bytes: usize, zeroed: usize, on_fabric: bool) -> Result<Self> {
        if let Target::Cuda(cuda) = &device.0 {
            let alloc = if on_fabric { SharedBuffer::alloc_on_fabric } else { SharedBuffer::alloc };
            let window = Self::Cuda(alloc(cuda.gpu(), bytes)?);
            // SAFETY: the range is within the window, which nothing else knows yet.
            return unsafe { window.clear(device, zeroed.min(bytes)) }.map(|()| window);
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

    /// Maps the window that a process of another machine made with the same `bytes`.
    pub fn open_on_fabric(device: &Device, handle: &FabricHandle, bytes: usize) -> Result<Self> {
        let cuda = device.gpu().ok_or_else(|| Error::Group("only a GPU can map a fabric handle".into()))?;
        Ok(Self::Cuda(SharedBuffer::import_from_fabric(cuda.gpu(), handle, bytes)?))
    }

    /// Lets `device` reach a window that another thread of this process made.
    pub fn admit(&self, device: &Device) -> Result<()> {
        match (self, &device.0) {
            (Self::Cuda(buffer), Target::Cuda(cuda)) => Ok(buffer.admit(cuda.gpu())?),
            _ => Ok(()),
        }
    }

    pub fn file(&self) -> io::Result<BorrowedFd<'_>> {
        match self {
            Self::Host(_, file) => Ok(file.as_fd()),
            Self::Cuda(buffer) => buffer.file().ok_or_else(|| io::Error::other("the window is on another machine")),
        }
    }

    /// Empty if it has none.
    pub fn fabric_handle(&self) -> &[u8] {
        match self {
            Self::Cuda(buffer) => buffer.fabric_handle().map_or(&[], |handle| handle),
            Self::Host(..) => &[],
        }
    }

    pub fn address(&self) -> u64 {
        match self {
            Self::Host(memory, _) => memory.as_mut_ptr().expose_provenance() as u64,
            Self::Cuda(buffer) => buffer.address(),
        }
    }

    /// Zeroes the first `bytes`, after the work that is queued on `device`, and waits for that.
    ///
    /// # Safety
    /// They are within the window, and nothing else is using them.
    pub unsafe fn clear(&self, device: &Device, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise, and a device's stream is live whenever it is used.
        unsafe {
            match (self, &device.0) {
                (Self::Cuda(buffer), Target::Cuda(cuda)) => buffer.clear(bytes, cuda.stream)?,
                _ => ptr::with_exposed_provenance_mut::<u8>(self.address() as usize).write_bytes(0, bytes),
            }
        }
        Ok(())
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
