//! Device memory, for callers that have no allocator of their own.

use std::sync::Arc;

use crate::{Error, Gpu, OwnedStream, Result};

/// Bytes of device memory, aligned to 256 and freed on drop.
#[derive(Debug)]
pub struct DeviceBuffer {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
}

impl DeviceBuffer {
    /// Allocates `len` bytes with arbitrary contents. Even an empty buffer has an address.
    pub fn alloc(gpu: &Arc<Gpu>, len: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: writes one address.
        gpu.with_context(|driver| unsafe { driver.cuMemAlloc(&mut address, len.max(1)) })
            .map_err(|cause| Error::system(format!("allocate {len} bytes on {}", gpu.info().name), cause))?;
        Ok(Self { gpu: gpu.clone(), address, len })
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies `bytes` to `offset` after the stream's earlier work, and waits for the copy.
    pub fn upload(&self, offset: usize, bytes: &[u8], stream: &OwnedStream) -> Result<()> {
        let to = self.range(offset, bytes.len())?;
        // SAFETY: both ranges are in bounds, and `bytes` is borrowed until the copy is done.
        self.gpu.with_context(|driver| unsafe {
            driver.cuMemcpyHtoDAsync(to, bytes.as_ptr().cast(), bytes.len(), stream.stream().0)
        })?;
        stream.synchronize()
    }

    /// Fills `bytes` from `offset` after the stream's earlier work, and waits for the copy.
    pub fn download(&self, offset: usize, bytes: &mut [u8], stream: &OwnedStream) -> Result<()> {
        let from = self.range(offset, bytes.len())?;
        // SAFETY: both ranges are in bounds, and `bytes` is borrowed until the copy is done.
        self.gpu.with_context(|driver| unsafe {
            driver.cuMemcpyDtoHAsync(bytes.as_mut_ptr().cast(), from, bytes.len(), stream.stream().0)
        })?;
        stream.synchronize()
    }

    /// Queues copying `len` bytes at `from` in `source` to `to`.
    pub fn copy_from(&self, to: usize, source: &Self, from: usize, len: usize, stream: &OwnedStream) -> Result<()> {
        let (to, from) = (self.range(to, len)?, source.range(from, len)?);
        // SAFETY: both ranges are in bounds, and freeing either buffer waits for work in flight.
        self.gpu.with_context(|driver| unsafe { driver.cuMemcpyDtoDAsync(to, from, len, stream.stream().0) })
    }

    /// Queues setting every byte to `byte`.
    pub fn fill(&self, byte: u8, stream: &OwnedStream) -> Result<()> {
        // SAFETY: the range is the allocation, and freeing it waits for work in flight.
        self.gpu
            .with_context(|driver| unsafe { driver.cuMemsetD8Async(self.address, byte, self.len, stream.stream().0) })
    }

    fn range(&self, offset: usize, len: usize) -> Result<u64> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len => Ok(self.address + offset as u64),
            _ => Err(Error::invalid("bytes", format!("{len} long at {offset}"), format!("within {} bytes", self.len))),
        }
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and is freed once.
        let _ = self.gpu.with_context(|driver| unsafe { driver.cuMemFree(self.address) });
    }
}
