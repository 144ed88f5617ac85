//! What DeepEP offers beside dispatch and combine. All of it is internal.

mod barrier;
mod dispatch_layout;
mod engram;
mod options;
mod pipeline;

use expertway_jit::Source;

pub use self::{
    barrier::Signal,
    dispatch_layout::Census,
    engram::{Fetch, Table},
    options::{ReceivedExtras, Room, Watch},
    pipeline::Pipe,
};
pub(crate) use self::{dispatch_layout::CensusKernel, engram::FetchKernel, pipeline::PipeKernel};
use super::config::{GroupConfig, Sizes};
use crate::runtime::{argument::MAX_EXPERTS, kernel::Kernel};

/// The settings of a group whose calls each bring their own shape, in `DispatchExtras`. A call
/// whose arguments are refused leaves it sound. With `within_node`, each node forms a group of its own.
pub fn config_in_bytes(bytes: usize, within_node: bool) -> GroupConfig {
    GroupConfig {
        bytes: Some(bytes),
        within_node,
        more_kernels: Some(sources),
        ..GroupConfig::new(MAX_EXPERTS, 1, 8, 1).sizes(Sizes::Exact)
    }
}

fn sources() -> Vec<Source> {
    vec![CensusKernel.source(), FetchKernel.source(), PipeKernel::Gate.source(), PipeKernel::Copy.source()]
}
