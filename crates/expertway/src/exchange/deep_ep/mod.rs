//! What only the drop-in for DeepEP needs. All of it is internal.

mod barrier;
mod dispatch_layout;
mod engram;
mod options;
mod pipeline;
mod signals;

use expertway_jit::Source;

use super::config::{GroupConfig, Sizes};
use super::intranode::cuda::LateKernel;
use crate::runtime::{Kernel, MAX_EXPERTS};

pub use self::barrier::Barrier;
pub use self::dispatch_layout::DispatchLayout;
pub(crate) use self::dispatch_layout::LayoutKernel;
pub(crate) use self::engram::EngramKernel;
pub use self::engram::Table;
pub use self::options::{Capacity, ReceivedExtras, StepOptions};
pub use self::pipeline::Pipe;
pub(crate) use self::pipeline::PipeKernel;
pub(crate) use self::signals::SignalKernel;
pub use self::signals::Signals;

/// The settings of a group that is sized in bytes, like DeepEP's buffers. Each call gives its own shape, and a refused
/// call does not end the group. With `within_node`, each node forms a group of its own.
pub fn config_in_bytes(bytes: usize, within_node: bool) -> GroupConfig {
    GroupConfig {
        bytes: Some(bytes),
        within_node,
        more_kernels: Some(sources),
        ..GroupConfig::new(MAX_EXPERTS, 1, 8, 1).sizes(Sizes::Exact)
    }
}

/// Only a group that is sized in bytes has late rounds.
fn sources() -> Vec<Source> {
    let others = [LateKernel.source(), LayoutKernel.source(), EngramKernel.source(), SignalKernel.source()];
    others.into_iter().chain([PipeKernel::Wait, PipeKernel::Copy].map(|kernel| kernel.source())).collect()
}
