//! What DeepEP offers beside dispatch and combine. All of it is internal.

mod census;
mod pipe;
mod table;

use expertway_jit::Source;

pub use self::{
    census::Census,
    pipe::Pipe,
    table::{Fetch, Table},
};
pub(crate) use self::{census::CensusKernel, pipe::PipeKernel, table::FetchKernel};
use crate::runtime::kernel::Kernel;

pub(super) fn sources() -> Vec<Source> {
    vec![CensusKernel.source(), FetchKernel.source(), PipeKernel::Gate.source(), PipeKernel::Copy.source()]
}
