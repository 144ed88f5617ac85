//! The layer on a GPU: sort, two GEMMs and a sum, with no wait for the host.

pub(crate) mod sort;
pub(crate) mod sum;

use expertway_jit::{GpuInfo, Source};

use self::sort::Sort;
pub(crate) use self::{sort::SortKernel, sum::SumKernel};
use super::Layer;
use crate::{
    cuda::{
        Cuda, Scratch,
        kernel::{Half, Kernel},
    },
    error::Result,
    gemm::{
        Projection,
        cuda::{Gemm, Plan, projection_sources},
    },
    operand::Matrix,
};

/// Where a call keeps its intermediate results.
struct Workspace {
    plan: Plan,
    sort: Sort,
    /// `[rows, intermediate]`, sorted by expert.
    activated: Matrix,
    /// `[rows, hidden]`, in the same order.
    projected: Matrix,
}

impl Workspace {
    fn lay_out(cuda: &Cuda, layer: &Layer, scratch: &mut Scratch) -> Self {
        let (rows, dtype) = (layer.most_rows, layer.x.dtype);
        let plan = Plan::choose(cuda.info(), cuda.sms, layer.likely_rows, layer.down.weights.groups);
        let sort = Sort::lay_out(cuda, layer, plan, scratch);
        let mut results = |projection: &Projection| {
            let cols = projection.width();
            Matrix { address: scratch.take(rows * cols * dtype.bytes()) as usize, dtype, rows, cols, row_stride: cols }
        };
        Self { plan, sort, activated: results(&layer.gate_up), projected: results(&layer.down) }
    }
}

pub(super) fn scratch_bytes(cuda: &Cuda, layer: &Layer) -> usize {
    Scratch::measure(|scratch| Workspace::lay_out(cuda, layer, scratch))
}

/// The kernels before and after the GEMMs.
fn outer_sources(layer: &Layer) -> [Source; 3] {
    [SortKernel::Count.source(), SortKernel::Sort.source(), SumKernel(Half::of(layer.x.dtype)).source()]
}

/// The kernels that these weights need at any number of tokens.
pub(super) fn sources(gpu: &GpuInfo, layer: &Layer) -> Vec<Source> {
    let gemms = [&layer.gate_up, &layer.down].map(|projection| projection_sources(gpu, projection, layer.x.dtype));
    gemms.into_iter().flatten().chain(outer_sources(layer)).collect()
}

/// # Safety
/// The operands, and [`scratch_bytes`] at `scratch`, must be memory of this GPU that stays valid until the stream has
/// run the call.
pub(super) unsafe fn run(cuda: &Cuda, layer: &Layer, out: &Matrix, scratch: usize) -> Result<()> {
    let Workspace { plan, sort, activated, projected } = Workspace::lay_out(cuda, layer, &mut Scratch::at(scratch));
    let (table, token_of_row) = (sort.params.table, sort.params.token_of_row);
    let gate_up = Gemm { plan, table, projection: &layer.gate_up, x: &layer.x, token_of_row, out: &activated };
    let down = Gemm { plan, table, projection: &layer.down, x: &activated, token_of_row: 0, out: &projected };
    let kernels = [gate_up.kernel(), down.kernel()];
    if kernels.iter().any(|&kernel| cuda.loaded(kernel).is_none()) {
        // Left to the launches, they would be compiled one after another.
        cuda.load(&[&kernels.map(|kernel| kernel.source())[..], &outer_sources(layer)].concat())?;
    }
    let _current = cuda.gpu().enter()?;
    // SAFETY: the caller's promise. Each step reads only what earlier ones wrote on the same stream.
    unsafe {
        sort.launch(cuda)?;
        gate_up.launch(cuda)?;
        down.launch(cuda)?;
        sum::launch(cuda, &projected, sort.params.row_of_slot, &layer.topk_weights, out)
    }
}
