//! Where operations run.

use std::{ffi::c_void, fmt, sync::Arc};

use expertway_jit::{Gpu, Stream};

use super::capabilities::Capabilities;
use super::cuda::Cuda;
use crate::base::{Error, Memory, Result, require};

/// The family of kernels that a [`Device`] uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Threads and SIMD.
    Cpu,
    /// `mma.sync` tensor-core kernels, for every GPU from sm_75 on.
    Portable,
    /// TMA and WGMMA kernels, for sm_90.
    Hopper,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cpu => "cpu",
            Self::Portable => "portable",
            Self::Hopper => "hopper",
        })
    }
}

/// The CPU, or a stream of one GPU. Cheap to clone.
#[derive(Clone)]
pub struct Device(pub(crate) Target, Option<Arc<NetworkAllocate>>);

/// Keeps memory alive.
pub(crate) type Owner = Box<dyn Send + Sync>;
type NetworkAllocate = dyn Fn(usize, bool) -> Result<(usize, Owner)> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Target {
    Cpu,
    Cuda(Cuda),
}

impl Device {
    /// The processor. Operations return when they have finished.
    pub fn cpu() -> Self {
        Self(Target::Cpu, None)
    }

    /// The default stream of a GPU's primary context, which is the context that PyTorch and the CUDA runtime use.
    /// Operations return once they are queued.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self(Target::Cuda(Cuda::new(Gpu::primary(ordinal)?)), None))
    }

    /// The default stream of the caller's `CUcontext`.
    ///
    /// # Safety
    /// `context` must be live whenever the device, or one made from it, is used.
    pub unsafe fn from_cuda_context(context: *mut c_void) -> Result<Self> {
        // SAFETY: the caller's promise.
        Ok(Self(Target::Cuda(Cuda::new(unsafe { Gpu::from_context(context) }?)), None))
    }

    /// The same GPU, queueing on the caller's `CUstream`. The CPU has no streams, and is returned as it is.
    ///
    /// # Safety
    /// `stream` must belong to this device's context, and be live whenever the result is used.
    #[must_use]
    pub unsafe fn on_stream(mut self, stream: *mut c_void) -> Self {
        if let Target::Cuda(cuda) = &mut self.0 {
            cuda.stream = Stream(stream);
        }
        self
    }

    /// The same GPU, with its GEMMs and exchanges kept to at most `sms` multiprocessors. The CPU is returned as it is.
    pub fn limit_sms(mut self, sms: usize) -> Result<Self> {
        require!(sms > 0, "`sms` is 0, but must be at least 1");
        if let Target::Cuda(cuda) = &mut self.0 {
            cuda.sms = sms.min(cuda.info().sms as usize) as u32;
        }
        Ok(self)
    }

    /// The same device, with a source of the memory that exchanges between nodes need.
    ///
    /// `allocate` is given a number of bytes, and whether they belong to a route. It returns their address and their
    /// owner, which is dropped with the route, or once the exchange's last kernel has been queued.
    ///
    /// # Safety
    /// The memory must be the device's and otherwise unused, and be reused only after the work that is queued on the
    /// device's stream when its owner is dropped.
    #[must_use]
    pub unsafe fn with_allocator(
        self,
        allocate: impl Fn(usize, bool) -> Result<(usize, Box<dyn Send + Sync>)> + Send + Sync + 'static,
    ) -> Self {
        Self(self.0, Some(Arc::new(allocate)))
    }

    pub(crate) fn allocate(&self, bytes: usize, for_route: bool) -> Result<(usize, Owner)> {
        let missing = || Error::Group("an exchange between nodes needs a device with `with_allocator`".into());
        self.1.as_ref().ok_or_else(missing)?(bytes, for_route)
    }

    /// The kernels this device runs.
    pub fn backend(&self) -> Backend {
        match &self.0 {
            Target::Cpu => Backend::Cpu,
            Target::Cuda(cuda) if cuda.capabilities().has_wgmma => Backend::Hopper,
            Target::Cuda(_) => Backend::Portable,
        }
    }

    /// Whether it multiplies FP8 weights in FP8. Then the rows that meet them are cast too.
    pub fn multiplies_fp8(&self) -> bool {
        self.capabilities().multiplies_fp8
    }

    /// Whether it does so with 4-bit weights, if their `input_format` asks for that.
    pub fn multiplies_4_bit_in_fp8(&self) -> bool {
        self.capabilities().multiplies_4_bit_in_fp8
    }

    /// Whether a recipe casts activations and gradients on it, and not only weights.
    pub fn trains_in_fp8(&self) -> bool {
        self.capabilities().trains_in_fp8
    }

    /// `None` for the CPU.
    pub(crate) fn gpu(&self) -> Option<&Cuda> {
        if let Target::Cuda(cuda) = &self.0 { Some(cuda) } else { None }
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        self.gpu().map(Cuda::capabilities).unwrap_or_default()
    }

    /// Whether both are the CPU, or streams of one context.
    pub(crate) fn is_on(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Target::Cuda(mine), Target::Cuda(theirs)) => Arc::ptr_eq(mine.gpu(), theirs.gpu()),
            _ => self.memory() == other.memory(),
        }
    }

    pub(crate) fn memory(&self) -> Memory {
        if self.gpu().is_some() { Memory::Cuda } else { Memory::Host }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.backend()).finish()
    }
}
