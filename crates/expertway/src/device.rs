//! Where operations run.

use std::fmt;

use crate::tensor::Memory;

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
pub struct Device(pub(crate) Target);

#[derive(Clone)]
pub(crate) enum Target {
    Cpu,
}

impl Device {
    /// The processor. Operations return when they have finished.
    pub fn cpu() -> Self {
        Self(Target::Cpu)
    }

    /// The kernels this device runs.
    pub fn backend(&self) -> Backend {
        match &self.0 {
            Target::Cpu => Backend::Cpu,
        }
    }

    pub(crate) fn memory(&self) -> Memory {
        match &self.0 {
            Target::Cpu => Memory::Host,
        }
    }
}
