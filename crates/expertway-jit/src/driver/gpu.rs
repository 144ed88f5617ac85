//! A context, and the kernels loaded into it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{c_uint, c_void};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::{fmt, ptr};

use super::api::{Driver, Handle};
use crate::cache::key::Key;
use crate::source::Digest256;
use crate::system::lock;
use crate::{Error, GpuInfo, Kernel, Result, Source, Version, build};

const CAPTURE_MODE_RELAXED: c_uint = 2;

/// One CUDA context. There is one `Gpu` for each, and it keeps its kernels loaded until the process ends.
pub struct Gpu {
    pub(super) driver: &'static Driver,
    context: Handle,
    info: GpuInfo,
    kernels: Mutex<HashMap<Digest256, Kernel>>,
}

// SAFETY: a context may be used from any thread, and from several at once.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    /// How many GPUs the driver sees. With no driver, the error is [`Error::NoDriver`].
    pub fn count() -> Result<usize> {
        Driver::get()?.device_count()
    }

    /// The primary context of a device, which is the one PyTorch uses. Cheap after the first call.
    pub fn primary(ordinal: usize) -> Result<Arc<Self>> {
        static BY_ORDINAL: Mutex<BTreeMap<usize, Arc<Gpu>>> = Mutex::new(BTreeMap::new());
        if let Some(gpu) = lock(&BY_ORDINAL).get(&ordinal) {
            return Ok(gpu.clone());
        }
        let driver = Driver::get()?;
        let device = driver.device(ordinal)?;
        // Refuse an old GPU before a context takes up its memory.
        driver.device_info(device)?.for_kernels()?;
        let _relaxed = RelaxedCapture::begin(driver)?;
        let mut context = ptr::null_mut();
        // SAFETY: the context is retained and never released, so it outlives the `Gpu`.
        let gpu = unsafe {
            driver.cuDevicePrimaryCtxRetain(&mut context, device)?;
            Self::from_context(context)?
        };
        lock(&BY_ORDINAL).insert(ordinal, gpu.clone());
        Ok(gpu)
    }

    /// The caller's own `CUcontext`.
    ///
    /// # Safety
    /// `context` must be live for as long as the result, or anything made from it, is used.
    pub unsafe fn from_context(context: *mut c_void) -> Result<Arc<Self>> {
        // The driver reuses the addresses of destroyed contexts, but never their ids.
        static BY_ID: Mutex<BTreeMap<u64, Arc<Gpu>>> = Mutex::new(BTreeMap::new());
        if context.is_null() {
            return Err(Error::invalid("context", "null", "a live CUcontext"));
        }
        let driver = Driver::get()?;
        let (mut id, mut device) = (0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            let _current = ContextGuard::enter(driver, context)?;
            driver.cuCtxGetId(context, &mut id)?;
            driver.cuCtxGetDevice(&mut device)?;
        }
        let mut known = lock(&BY_ID);
        if let Some(gpu) = known.get(&id) {
            return Ok(gpu.clone());
        }
        let info = driver.device_info(device)?.for_kernels()?;
        let gpu = Arc::new(Self { driver, context, info, kernels: Mutex::default() });
        known.insert(id, gpu.clone());
        Ok(gpu)
    }

    /// What plans need to know.
    pub fn info(&self) -> &GpuInfo {
        &self.info
    }

    /// The `CUcontext`.
    pub fn context(&self) -> *mut c_void {
        self.context
    }

    /// Makes the context current on this thread until the guard is dropped.
    #[inline]
    pub fn enter(&self) -> Result<ContextGuard> {
        // SAFETY: the context outlives `self`.
        unsafe { ContextGuard::enter(self.driver, self.context) }
    }

    /// One kernel for each source, from the cache or compiled in parallel. Legal while a stream is being captured.
    ///
    /// Each is loaded at once, and may launch with all the dynamic shared memory that [`GpuInfo`] allows.
    pub fn load(&self, sources: &[Source]) -> Result<Vec<Kernel>> {
        let keys: Vec<_> = sources.iter().map(|source| Key::new(source, self.info.source_arch)).collect();
        let mut seen: HashSet<_> = lock(&self.kernels).keys().copied().collect();
        let missing: Vec<_> = keys.iter().copied().filter(|key| seen.insert(key.fingerprint)).collect();
        let images = build::images(&missing, &self.info, self.driver.version)?;

        let _current = self.enter()?;
        let _relaxed = RelaxedCapture::begin(self.driver)?;
        let mut kernels = lock(&self.kernels);
        for (key, image) in missing.iter().zip(images) {
            if let Entry::Vacant(slot) = kernels.entry(key.fingerprint) {
                // SAFETY: the context is current, and the image is NVRTC's output, checksummed if it was stored.
                slot.insert(unsafe { Kernel::load(self.driver, &self.info, &key.source.name, &image) }?);
            }
        }
        Ok(keys.iter().map(|key| kernels[&key.fingerprint].clone()).collect())
    }

    /// Loads a kernel that [`Gpu::load`] does not make, and does not keep track of.
    ///
    /// # Safety
    /// `image` is a whole cubin.
    pub(crate) unsafe fn load_image(&self, name: &str, image: &[u8]) -> Result<Kernel> {
        // SAFETY: the caller's promise, with the context current.
        self.with_context(|_| unsafe { Kernel::load(self.driver, &self.info, name, image) })
    }

    /// The newest CUDA version that the driver supports.
    pub(crate) fn driver_version(&self) -> Version {
        self.driver.version
    }

    /// How many distinct kernels are loaded. While it stays the same, nothing is being compiled for this GPU.
    pub fn loaded_kernels(&self) -> usize {
        lock(&self.kernels).len()
    }

    /// Runs driver calls with the context current.
    pub(super) fn with_context<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let _current = self.enter()?;
        calls(self.driver)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("context", &self.context).field("info", &self.info).finish_non_exhaustive()
    }
}

/// Keeps a context current on this thread, and restores the previous one when dropped.
#[must_use = "the context is current only while the guard lives"]
pub struct ContextGuard {
    /// `None` if the context was current already.
    pushed: Option<&'static Driver>,
    stays_on_its_thread: PhantomData<Handle>,
}

impl ContextGuard {
    /// # Safety
    /// `context` is live.
    #[inline]
    unsafe fn enter(driver: &'static Driver, context: Handle) -> Result<Self> {
        let mut current = ptr::null_mut();
        // SAFETY: the caller's promise.
        unsafe {
            driver.cuCtxGetCurrent(&mut current)?;
            if current != context {
                driver.cuCtxPushCurrent(context)?;
            }
        }
        Ok(Self { pushed: (current != context).then_some(driver), stays_on_its_thread: PhantomData })
    }
}

impl Drop for ContextGuard {
    #[inline]
    fn drop(&mut self) {
        if let Some(driver) = self.pushed {
            // SAFETY: pops what `enter` pushed on this thread.
            let _ = unsafe { driver.cuCtxPopCurrent(&mut ptr::null_mut()) };
        }
    }
}

/// Lets this thread make calls that a stream capture in progress would otherwise forbid.
struct RelaxedCapture {
    driver: &'static Driver,
    previous: c_uint,
}

impl RelaxedCapture {
    fn begin(driver: &'static Driver) -> Result<Self> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: swaps one integer with the thread's mode.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        Ok(Self { driver, previous: mode })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: swaps one integer with the thread's mode.
        let _ = unsafe { self.driver.cuThreadExchangeStreamCaptureMode(&mut self.previous) };
    }
}
