//! Starts NVSHMEM in this process, as one PE of a job.
//!
//! It is never finalised, since that waits for every PE. Its handler at exit only closes the bootstrap's sockets.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use super::isolate;
use super::settings::with_defaults;
use super::structs::{InitAttributes, UniqueId, version_of};
use crate::source::Digest256;
use crate::system::lock;
use crate::{Error, Gpu, Kernel, Nvshmem, Result, Source};

const INIT_WITH_UNIQUE_ID: c_uint = 1 << 3;
const STATUS_NOT_INITIALIZED: c_int = 0;
const STATUS_BOOTSTRAPPED: c_int = 1;
const SEE_ITS_LOG: &str = "NVSHMEM has written why to stderr, and says more with NVSHMEM_DEBUG=INFO";

/// What the PEs of one job have in common, `nvshmemx_uniqueid_t`.
#[derive(Clone, Copy, Debug)]
pub struct NvshmemId(pub [u8; 128]);

/// Whether this process has called the library's init. Even one that fails leaves state behind.
static STARTED: AtomicBool = AtomicBool::new(false);
/// The library takes one call at a time.
static TURN: Mutex<()> = Mutex::new(());

/// This process's part in a running job.
#[derive(Debug)]
pub struct NvshmemJob {
    nvshmem: &'static Nvshmem,
    gpu: Arc<Gpu>,
    heap: u64,
    kernels: Mutex<HashMap<Digest256, Kernel>>,
}

impl Nvshmem {
    /// Made by one PE, and given to all. That PE listens on a socket until they have all called [`Nvshmem::start`].
    pub fn new_id(&self) -> Result<NvshmemId> {
        let failure = |reason| Error::system("make an id for an NVSHMEM job", reason);
        let _turn = self.before_start().map_err(failure)?;
        let mut id = UniqueId([0; 128]);
        id.0[..4].copy_from_slice(&version_of::<UniqueId>(1).to_ne_bytes());
        // SAFETY: writes one id.
        let call = || unsafe { (self.calls.get_unique_id)(&mut id) };
        match isolate::with_own_plugin(self.folder(), || with_defaults(call)).map_err(failure)? {
            0 => Ok(NvshmemId(id.0)),
            status => Err(failure(format!("nvshmemx_get_uniqueid returned {status}; {SEE_ITS_LOG}"))),
        }
    }

    /// Joins the job as PE `pe` of `pes`, and allocates a symmetric heap. Once in a process, on any thread.
    ///
    /// It waits, with no deadline, for every PE to call it with the same `heap_bytes`, and for the GPU to be idle.
    pub fn start(
        &'static self,
        gpu: &Arc<Gpu>,
        id: NvshmemId,
        pe: usize,
        pes: usize,
        heap_bytes: usize,
    ) -> Result<NvshmemJob> {
        let count = c_int::try_from(pes).map_err(|_| Error::invalid("pes", pes, "below 2^31"))?;
        if pe >= pes {
            return Err(Error::invalid("pe", pe, format!("below `pes`, which is {pes}")));
        }
        if heap_bytes == 0 {
            return Err(Error::invalid("heap_bytes", 0, "positive"));
        }
        let failure = |reason| Error::system(format!("start NVSHMEM {} as PE {pe} of {pes}", self.version()), reason);
        let _turn = self.before_start().map_err(failure)?;
        // NVSHMEM, and the CUDA runtime inside it, take the device from the thread's current context.
        let _current = gpu.enter()?;
        STARTED.store(true, Ordering::Relaxed);
        // The library may keep these addresses.
        let (id, attributes) = (Box::leak(Box::new(UniqueId(id.0))), Box::leak(Box::new(InitAttributes::INITIAL)));
        // SAFETY: both have the layout of the headers, and are never freed.
        let init = || unsafe {
            match (self.calls.set_unique_id_args)(pe as c_int, count, id, attributes) {
                0 => (self.calls.init)(INIT_WITH_UNIQUE_ID, attributes),
                status => status,
            }
        };
        let status = isolate::with_own_plugin(self.folder(), || with_defaults(init)).map_err(failure)?;
        if status != 0 {
            return Err(failure(format!("nvshmemx_hostlib_init_attr returned {status}; {SEE_ITS_LOG}")));
        }
        // It reports success once the PEs have met, whatever follows. The next call would try again, and then exit.
        if self.status() <= STATUS_BOOTSTRAPPED {
            return Err(failure(format!("the PEs met, but their GPUs or network were not set up; {SEE_ITS_LOG}")));
        }
        // SAFETY: the library is initialised.
        let heap = unsafe { (self.calls.malloc)(heap_bytes) };
        if heap.is_null() {
            return Err(failure(format!(
                "there is no room for {heap_bytes} bytes of symmetric memory; free some GPU memory or, with \
                 NVSHMEM_DISABLE_CUDA_VMM set, raise NVSHMEM_SYMMETRIC_SIZE"
            )));
        }
        Ok(NvshmemJob { nvshmem: self, gpu: gpu.clone(), heap: heap as u64, kernels: Mutex::default() })
    }

    /// The right to call a library that nobody has started. A second start would succeed, and keep the first's PEs.
    fn before_start(&self) -> Result<MutexGuard<'static, ()>, String> {
        let unstarted = || match STARTED.load(Ordering::Relaxed) {
            true => Err("a process can start NVSHMEM only once, and this one has already tried".to_owned()),
            false => Ok(()),
        };
        // Asked before the wait as well: a start that waits for a dead PE never ends its turn.
        unstarted()?;
        let turn = lock(&TURN);
        unstarted()?;
        if self.status() != STATUS_NOT_INITIALIZED {
            return Err(format!(
                "another library in this process has started {}; name a second copy with EXPERTWAY_NVSHMEM",
                self.path().display()
            ));
        }
        Ok(turn)
    }

    fn status(&self) -> c_int {
        // SAFETY: has no preconditions.
        unsafe { (self.calls.init_status)() }
    }
}

impl NvshmemJob {
    /// The address of this PE's part of the symmetric heap. Its contents are undefined at first.
    pub fn heap(&self) -> u64 {
        self.heap
    }

    /// A kernel that may call NVSHMEM. The first call for a source links it unless [`Nvshmem::prepare`] has, and waits
    /// for the GPU to be idle, so it is not legal during a capture. Not collective.
    pub fn load(&self, source: &Source) -> Result<Kernel> {
        let fingerprint = source.fingerprint(self.gpu.info().source_arch);
        // The lock also keeps the library's calls to one at a time.
        let mut kernels = lock(&self.kernels);
        if let Some(kernel) = kernels.get(&fingerprint) {
            return Ok(kernel.clone());
        }
        let image = self.nvshmem.image(&self.gpu, source)?;
        let _current = self.gpu.enter()?;
        // SAFETY: the image is nvJitLink's output, checksummed if it was stored. Its module is never unloaded.
        let (kernel, status) = unsafe {
            let kernel = self.gpu.load_image(&source.name, &image)?;
            let status = (self.nvshmem.calls.module_init)(kernel.module);
            (kernel, status)
        };
        if status != 0 {
            let reason = format!("nvshmemx_cumodule_init returned {status}; {SEE_ITS_LOG}");
            return Err(Error::system(format!("connect kernel `{}` to NVSHMEM", source.name), reason));
        }
        kernels.insert(fingerprint, kernel.clone());
        Ok(kernel)
    }
}
