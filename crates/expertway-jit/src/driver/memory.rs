//! Device memory, for callers that have no allocator of their own.

use std::sync::Arc;

use super::api::Driver;
use super::owned::Owned;
use crate::{Error, Gpu, OwnedStream, Result};

/// Bytes of device memory, aligned to 256 and freed on drop.
#[derive(Debug)]
pub struct DeviceBuffer {
    memory: Owned,
    len: usize,
}

impl DeviceBuffer {
    /// Allocates `len` bytes with arbitrary contents. Even an empty buffer has an address.
    pub fn alloc(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        // SAFETY: the two calls are a pair.
        let memory = unsafe { Owned::new(gpu, Driver::cuMemFree, |driver, new| driver.cuMemAlloc(new, len.max(1))) }
            .map_err(|cause| Error::system(format!("allocate {len} bytes on {}", gpu.info().name), cause))?;
        Ok(Self { memory, len })
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.memory.handle.addr() as u64
    }

    /// Copies `bytes` to `offset` after the stream's earlier work, and waits for the copy.
    pub fn upload(&self, offset: usize, bytes: &[u8], stream: &OwnedStream) -> Result<()> {
        let to = self.range(offset, bytes.len())?;
        // SAFETY: both ranges are in bounds, and `bytes` is borrowed until the copy is done.
        self.memory.gpu.with_context(|driver| unsafe {
            driver.cuMemcpyHtoDAsync(to, bytes.as_ptr().cast(), bytes.len(), stream.stream().0)
        })?;
        stream.synchronize()
    }

    /// Fills `bytes` from `offset` after the stream's earlier work, and waits for the copy.
    pub fn download(&self, offset: usize, bytes: &mut [u8], stream: &OwnedStream) -> Result<()> {
        let from = self.range(offset, bytes.len())?;
        // SAFETY: both ranges are in bounds, and `bytes` is borrowed until the copy is done.
        self.memory.gpu.with_context(|driver| unsafe {
            driver.cuMemcpyDtoHAsync(bytes.as_mut_ptr().cast(), from, bytes.len(), stream.stream().0)
        })?;
        stream.synchronize()
    }

    /// Queues copying `len` bytes at `from` in `source` to `to`.
    pub fn copy_from(&self, to: usize, source: &Self, from: usize, len: usize, stream: &OwnedStream) -> Result<()> {
        let (to, from) = (self.range(to, len)?, source.range(from, len)?);
        // SAFETY: both ranges are in bounds, and freeing either buffer waits for work in flight.
        unsafe { self.memory.gpu.copy(to, from, len, stream.stream()) }
    }

    /// Queues setting every byte to `byte`.
    pub fn fill(&self, byte: u8, stream: &OwnedStream) -> Result<()> {
        // SAFETY: the range is the allocation, and freeing it waits for work in flight.
        self.memory
            .gpu
            .with_context(|driver| unsafe { driver.cuMemsetD8Async(self.address(), byte, self.len, stream.stream().0) })
    }

    fn range(&self, offset: usize, len: usize) -> Result<u64> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(self.address() + offset as u64),
            _ => Err(Error::invalid("bytes", format!("{len} long at {offset}"), format!("within {} bytes", self.len))),
        }
    }
}
