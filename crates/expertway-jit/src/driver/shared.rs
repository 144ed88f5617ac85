//! Memory that more than one party reaches: the GPUs of several processes, or a GPU and its host.

use std::ffi::c_uint;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::Arc;

use super::api::{Access, Allocation, Driver, Location};
use super::owned::Owned;
use crate::{Error, Gpu, Result, Stream};

const ALLOCATION_PINNED: c_uint = 1;
const HANDLE_FILE_DESCRIPTOR: c_uint = 1;
const HANDLE_FABRIC: c_uint = 8;
const LOCATION_DEVICE: c_uint = 1;
const ACCESS_READ_WRITE: c_uint = 3;
const GRANULARITY_MINIMUM: c_uint = 0;
const HOST_PORTABLE_AND_MAPPED: c_uint = 1 | 2;

impl Location {
    /// The device of the current context.
    fn current(driver: &Driver) -> Result<Self> {
        Ok(Self { kind: LOCATION_DEVICE, device: driver.current_device()? })
    }
}

impl Allocation {
    /// An allocation on the current device, and the size that holds `bytes` there.
    fn for_bytes(driver: &Driver, bytes: usize, on_fabric: bool) -> Result<(Self, usize)> {
        let location = Location::current(driver)?;
        let handle_kinds = HANDLE_FILE_DESCRIPTOR | if on_fabric { HANDLE_FABRIC } else { 0 };
        let allocation = Self { kind: ALLOCATION_PINNED, handle_kinds, location, unused: [0; 2] };
        let mut step = 0;
        // SAFETY: writes one size.
        unsafe { driver.cuMemGetAllocationGranularity(&mut step, &allocation, GRANULARITY_MINIMUM) }?;
        Ok((allocation, bytes.next_multiple_of(step.max(1))))
    }
}

/// What a process on any machine of an NVLink domain needs to import a buffer, `CUmemFabricHandle`.
pub type FabricHandle = [u8; 64];

/// Device memory that another process can map, through a file descriptor or a fabric handle. It lives until all have
/// let go of it.
///
/// Dropping one does not wait for the kernels that use it.
#[derive(Debug)]
pub struct SharedBuffer {
    gpu: Arc<Gpu>,
    handle: u64,
    file: Option<OwnedFd>,
    fabric: Option<FabricHandle>,
    address: u64,
    bytes: usize,
}

impl SharedBuffer {
    /// At least `bytes` on `gpu`, with arbitrary contents.
    pub fn alloc(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Self::create(gpu, bytes, false)
    }

    /// The same, with a fabric handle as well as a file descriptor.
    pub fn alloc_on_fabric(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Self::create(gpu, bytes, true)
    }

    fn create(gpu: &Arc<Gpu>, bytes: usize, on_fabric: bool) -> Result<Self> {
        let create = |driver: &Driver| {
            let (allocation, bytes) = Allocation::for_bytes(driver, bytes, on_fabric)?;
            let (mut handle, mut file, mut fabric) = (0, -1, [0; _]);
            // SAFETY: each call writes one value, of the kind that it is asked for. The exported file is ours.
            unsafe {
                driver.cuMemCreate(&mut handle, bytes, &allocation, 0)?;
                let mut buffer = Self::map(gpu, handle, bytes)?;
                driver.cuMemExportToShareableHandle((&raw mut file).cast(), handle, HANDLE_FILE_DESCRIPTOR, 0)?;
                // Unlike the original, the copy is sure to be closed by `exec`.
                let file = OwnedFd::from_raw_fd(file).try_clone();
                buffer.file = Some(file.map_err(|error| Error::system("open a file", error))?);
                if on_fabric {
                    driver.cuMemExportToShareableHandle((&raw mut fabric).cast(), handle, HANDLE_FABRIC, 0)?;
                    buffer.fabric = Some(fabric);
                }
                Ok(buffer)
            }
        };
        let action = || format!("allocate {bytes} shareable bytes on {}", gpu.info().name);
        gpu.with_context(create).map_err(|cause| Error::system(action(), cause))
    }

    /// Maps, for `gpu`, the buffer that another process allocated with the same `bytes`.
    pub fn import(gpu: &Arc<Gpu>, file: OwnedFd, bytes: usize) -> Result<Self> {
        // SAFETY: the file is open.
        let mut buffer = unsafe { Self::import_as(gpu, HANDLE_FILE_DESCRIPTOR, file.as_raw_fd() as usize, bytes) }?;
        buffer.file = Some(file);
        Ok(buffer)
    }

    /// The same, for a process that may be on another machine.
    pub fn import_from_fabric(gpu: &Arc<Gpu>, fabric: &FabricHandle, bytes: usize) -> Result<Self> {
        // SAFETY: this kind is passed by its address.
        unsafe { Self::import_as(gpu, HANDLE_FABRIC, fabric.as_ptr().expose_provenance(), bytes) }
    }

    /// # Safety
    /// `shared` is what the driver takes for that kind of handle.
    unsafe fn import_as(gpu: &Arc<Gpu>, kind: c_uint, shared: usize, bytes: usize) -> Result<Self> {
        gpu.with_context(|driver| {
            let ((_, bytes), mut handle) = (Allocation::for_bytes(driver, bytes, kind == HANDLE_FABRIC)?, 0);
            // SAFETY: the caller's promise; it writes one handle.
            unsafe {
                driver.cuMemImportFromShareableHandle(&mut handle, shared, kind)?;
                Self::map(gpu, handle, bytes)
            }
        })
    }

    /// # Safety
    /// `gpu`'s context is current, and `handle` is live. This takes it over, even if it fails.
    unsafe fn map(gpu: &Arc<Gpu>, handle: u64, bytes: usize) -> Result<Self> {
        let mut buffer = Self { gpu: gpu.clone(), handle, file: None, fabric: None, address: 0, bytes };
        // SAFETY: the first writes one address, and the second maps the range that the first has reserved.
        unsafe {
            gpu.driver.cuMemAddressReserve(&mut buffer.address, bytes, 0, 0, 0)?;
            gpu.driver.cuMemMap(buffer.address, bytes, 0, handle, 0)?;
        }
        buffer.admit(gpu).map(|()| buffer)
    }

    /// Lets `gpu` read and write the buffer at its address in this process.
    pub fn admit(&self, gpu: &Gpu) -> Result<()> {
        gpu.with_context(|driver| {
            let access = Access { location: Location::current(driver)?, flags: ACCESS_READ_WRITE };
            // SAFETY: the range is mapped.
            unsafe { driver.cuMemSetAccess(self.address, self.bytes, &access, 1) }
        })
    }

    /// What another process of this machine needs to import the buffer. One that came from the fabric has none.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// The handle of a buffer that was allocated on the fabric.
    pub fn fabric_handle(&self) -> Option<&FabricHandle> {
        self.fabric.as_ref()
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size, as the driver has rounded it up.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Zeroes the first `bytes` after the stream's earlier work, and waits for that.
    ///
    /// # Safety
    /// The range is within the buffer, and `stream` is live.
    pub unsafe fn clear(&self, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.gpu.with_context(|driver| unsafe {
            driver.cuMemsetD8Async(self.address, 0, bytes, stream.0)?;
            driver.cuStreamSynchronize(stream.0)
        })
    }

    /// Fills `bytes` from `offset` after the stream's earlier work, and waits for the copy.
    ///
    /// # Safety
    /// The range is within the buffer, and `stream` is live.
    pub unsafe fn download(&self, offset: usize, bytes: &mut [u8], stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and `bytes` is borrowed until the copy is done.
        self.gpu.with_context(|driver| unsafe {
            driver.cuMemcpyDtoHAsync(bytes.as_mut_ptr().cast(), self.address + offset as u64, bytes.len(), stream.0)?;
            driver.cuStreamSynchronize(stream.0)
        })
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        // SAFETY: the range and the handle are ours, and are freed once. Freeing what was never made only fails.
        let _ = self.gpu.with_context(|driver| unsafe {
            let _ = driver.cuMemUnmap(self.address, self.bytes);
            let _ = driver.cuMemAddressFree(self.address, self.bytes);
            driver.cuMemRelease(self.handle)
        });
    }
}

/// Host memory that kernels reach at the same address.
#[derive(Debug)]
pub struct PinnedBuffer(Owned);

impl PinnedBuffer {
    /// Allocates `bytes` zeros.
    pub fn zeroed(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        // SAFETY: the two calls are a pair, and the allocation has that size.
        unsafe {
            let alloc = |driver: &Driver, new: &mut _| driver.cuMemHostAlloc(new, bytes, HOST_PORTABLE_AND_MAPPED);
            let memory = Owned::new(gpu, Driver::cuMemFreeHost, alloc)?;
            memory.handle.cast::<u8>().write_bytes(0, bytes);
            Ok(Self(memory))
        }
    }

    /// The address of the first byte.
    pub fn address(&self) -> usize {
        self.0.handle.expose_provenance()
    }
}

/// Lets kernels reach host memory that has another owner. Dropping it waits for them.
#[derive(Debug)]
pub struct PinnedRange {
    gpu: Arc<Gpu>,
    host: usize,
    address: u64,
}

impl PinnedRange {
    /// # Safety
    /// The `bytes` from `host` on are whole pages that stay mapped until this is dropped.
    pub unsafe fn new(gpu: &Arc<Gpu>, host: usize, bytes: usize) -> Result<Self> {
        let memory = ptr::with_exposed_provenance_mut(host);
        // SAFETY: the caller's promise.
        gpu.with_context(|driver| unsafe { driver.cuMemHostRegister(memory, bytes, HOST_PORTABLE_AND_MAPPED) })
            .map_err(|cause| Error::system(format!("pin {bytes} bytes of host memory"), cause))?;
        let mut range = Self { gpu: gpu.clone(), host, address: 0 };
        // SAFETY: writes one address.
        gpu.with_context(|driver| unsafe { driver.cuMemHostGetDevicePointer(&mut range.address, memory, 0) })?;
        Ok(range)
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        // SAFETY: the range is registered, and is released once.
        let _ = self.gpu.with_context(|driver| unsafe {
            let _ = driver.cuCtxSynchronize();
            driver.cuMemHostUnregister(ptr::with_exposed_provenance_mut(self.host))
        });
    }
}
