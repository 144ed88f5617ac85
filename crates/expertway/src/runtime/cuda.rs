//! What all GPU code shares: a stream to launch on, and the kernels loaded for it.

use std::any::{Any, TypeId};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use expertway_jit::{self as jit, Gpu, GpuInfo, Launch, Source, Stream};
use rustc_hash::FxHashMap;

use super::capabilities::Capabilities;
use super::kernel::Kernel;
use crate::base::{Error, Result};

impl From<jit::Error> for Error {
    fn from(error: jit::Error) -> Self {
        match error {
            jit::Error::Invalid { .. } | jit::Error::NoSuchGpu { .. } => Self::Value(error.to_string()),
            _ => Self::Gpu(error.to_string()),
        }
    }
}

/// A CUDA context and its kernels: for each type `K` of [`Kernel`], an `FxHashMap<K, jit::Kernel>`. Every launch looks
/// one up, and the standard hasher is slow on keys of many small fields.
struct Context {
    gpu: Arc<Gpu>,
    kernels: RwLock<FxHashMap<TypeId, Box<dyn Any + Send + Sync>>>,
}

/// A stream, and how much of its GPU to use.
#[derive(Clone)]
pub(crate) struct Cuda {
    context: Arc<Context>,
    pub stream: Stream,
    /// The SM budget that grids are sized for.
    pub sms: u32,
}

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub smem_bytes: u32,
}

impl Cuda {
    pub fn new(gpu: Arc<Gpu>) -> Self {
        static CONTEXTS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());
        let sms = gpu.info().sms;
        let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        let known = contexts.iter().find(|context| Arc::ptr_eq(&context.gpu, &gpu)).cloned();
        let context = known.unwrap_or_else(|| {
            let context = Arc::new(Context { gpu, kernels: RwLock::default() });
            contexts.push(context.clone());
            context
        });
        Self { context, stream: Stream::DEFAULT, sms }
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.context.gpu
    }

    pub fn info(&self) -> &GpuInfo {
        self.gpu().info()
    }

    /// The same, with so many SMs left to another kernel.
    pub fn sparing(&self, sms: u32) -> Self {
        Self { sms: self.sms - sms, ..self.clone() }
    }

    pub fn capabilities(&self) -> Capabilities {
        Capabilities::of(self.info())
    }

    /// Compiles, or fetches from the cache, all of `sources` at once.
    pub fn load(&self, sources: &[Source]) -> Result<()> {
        self.gpu().load(sources)?;
        Ok(())
    }

    /// The kernel, if it has been launched in this context before.
    pub fn loaded<K: Kernel>(&self, kernel: K) -> Option<jit::Kernel> {
        let kernels = self.context.kernels.read().unwrap_or_else(PoisonError::into_inner);
        kernels.get(&TypeId::of::<K>())?.downcast_ref::<FxHashMap<K, jit::Kernel>>()?.get(&kernel).cloned()
    }

    #[cold]
    fn first_use<K: Kernel>(&self, kernel: K) -> Result<jit::Kernel> {
        let source = kernel.source();
        // What is not in the catalogue cannot run, so no kernel escapes `expertway check`.
        if !K::all(self.info()).contains(&kernel) {
            return Err(Error::Gpu(format!("kernel `{}` is missing from Expertway's catalogue", source.name)));
        }
        let loaded = self.gpu().load(&[source])?.remove(0);
        let mut kernels = self.context.kernels.write().unwrap_or_else(PoisonError::into_inner);
        let of_type =
            kernels.entry(TypeId::of::<K>()).or_insert_with(|| Box::new(FxHashMap::<K, jit::Kernel>::default()));
        if let Some(of_type) = of_type.downcast_mut::<FxHashMap<K, jit::Kernel>>() {
            of_type.insert(kernel, loaded.clone());
        }
        Ok(loaded)
    }

    /// Queues `kernel` on the stream.
    ///
    /// # Safety
    /// `params` must describe memory of this GPU that stays valid until the kernel has finished.
    pub unsafe fn launch<K: Kernel>(&self, kernel: K, grid: Grid, params: &K::Params) -> Result<()> {
        // A kernel that starts early waits on whichever SM is free, which a budget promises to others.
        // SAFETY: the caller's promise.
        unsafe { self.start(kernel, grid, params, K::USES_PDL && self.sms == self.info().sms) }
    }

    /// The same for a kernel that is to run beside the one before it, which has left it room.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    pub unsafe fn launch_beside<K: Kernel>(&self, kernel: K, grid: Grid, params: &K::Params) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(kernel, grid, params, true) }
    }

    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn start<K: Kernel>(&self, kernel: K, grid: Grid, params: &K::Params, overlap: bool) -> Result<()> {
        let loaded = self.loaded(kernel).map_or_else(|| self.first_use(kernel), Ok)?;
        let launch = Launch {
            blocks: grid.blocks,
            threads: kernel.threads(),
            smem_bytes: grid.smem_bytes,
            cluster: kernel.cluster(),
            overlap,
        };
        let _current = self.gpu().enter()?;
        // SAFETY: the context is current, the compiler has checked the layout of `K::Params`, and the rest is the
        // caller's promise.
        Ok(unsafe { loaded.launch(&launch, self.stream, params) }?)
    }
}
