//! The layer on a GPU: sort, two GEMMs and a sum, with no wait for the host.

pub(crate) mod sort;
pub(crate) mod sum;

use expertway_jit::Source;

use self::sort::Sort;
pub(crate) use self::{sort::SortKernel, sum::SumKernel};
use super::Layer;
use crate::{
    cuda::{
        Cuda, Scratch,
        kernel::{Half, Kernel},
    },
    error::Result,
    format::scale::ScaleRule,
    gemm::{
        Product,
        cuda::{Gemm, MainLoop, Plan, RowCast, fp8_rows},
    },
    operand::Matrix,
    tensor::DType,
};

/// A call's launches but the last, with their intermediate results in scratch memory.
struct Steps {
    cast: Option<RowCast>,
    sort: Sort,
    /// Writes `[rows, intermediate]`, sorted by expert.
    gate_up: Gemm,
    /// Writes `[rows, hidden]`, in the same order.
    down: Gemm,
}

impl Steps {
    /// `dtype` is that of the layer's result.
    fn lay_out(cuda: &Cuda, layer: &Layer, plan: Plan, dtype: DType, scratch: &mut Scratch) -> Self {
        let (rows, width) = (layer.most_rows, layer.gate_up.width());
        let sort = Sort::lay_out(cuda, layer, plan, scratch);
        let (table, address) = (sort.params.table, sort.params.token_of_row as usize);
        let gather = Some(Matrix { address, dtype: DType::I32, rows: 1, cols: rows, row_stride: rows });
        let fp8 = plan.multiplies_fp8().then(|| fp8_rows(scratch, rows, width, false));
        let (activated, scales) =
            fp8.map_or_else(|| (scratch.matrix(dtype, rows, width), None), |(data, scales)| (data, Some(scales)));

        let cast = scales.map(|scales| (scales, ScaleRule::deep_ep(false)));
        let mut first = Product { x_scales: layer.x_scales, gather, cast, ..Product::new(layer.x, layer.gate_up) };
        let second = Product { x_scales: scales, ..Product::new(activated, layer.down) };
        Self {
            cast: RowCast::insert(plan, &mut first, scratch),
            sort,
            gate_up: Gemm { plan, table, product: first, out: activated, dtype },
            down: Gemm { plan, table, product: second, out: scratch.matrix(dtype, rows, layer.x.cols), dtype },
        }
    }

    fn sources(&self) -> Vec<Source> {
        let sum = SumKernel(Half::of(self.down.dtype)).source();
        let gemms = [self.gate_up, self.down].map(|gemm| gemm.kernel().source());
        let others = [SortKernel::Count.source(), SortKernel::Sort.source(), sum];
        gemms.into_iter().chain(others).chain(self.cast.map(|cast| cast.source())).collect()
    }
}

fn plan(cuda: &Cuda, layer: &Layer) -> Plan {
    let weights = &layer.down.weights;
    Plan::choose(cuda.info(), cuda.sms, MainLoop::of(weights), layer.likely_rows, weights.groups)
}

pub(super) fn scratch_bytes(cuda: &Cuda, layer: &Layer) -> usize {
    // Both 16-bit types take the same room.
    Scratch::measure(|scratch| Steps::lay_out(cuda, layer, plan(cuda, layer), DType::BF16, scratch))
}

/// The kernels that these weights need at any number of tokens.
pub(super) fn sources(cuda: &Cuda, layer: &Layer) -> Vec<Source> {
    let sources = |plan| Steps::lay_out(cuda, layer, plan, layer.x.dtype, &mut Scratch::at(0)).sources();
    Plan::candidates(cuda.info(), MainLoop::of(&layer.down.weights)).map(sources).concat()
}

/// # Safety
/// The operands, and [`scratch_bytes`] at `scratch`, must be memory of this GPU that stays valid until the stream has
/// run the call.
pub(super) unsafe fn run(cuda: &Cuda, layer: &Layer, out: &Matrix, scratch: usize) -> Result<()> {
    let steps = Steps::lay_out(cuda, layer, plan(cuda, layer), out.dtype, &mut Scratch::at(scratch));
    let Steps { cast, sort, gate_up, down } = &steps;
    if [gate_up, down].iter().any(|gemm| cuda.loaded(gemm.kernel()).is_none()) {
        // Left to the launches, they would be compiled one after another.
        cuda.load(&steps.sources())?;
    }
    let _current = cuda.gpu().enter()?;
    // SAFETY: the caller's promise. Each step reads only what earlier ones wrote on the same stream.
    unsafe {
        cast.map_or(Ok(()), |cast| cast.launch(cuda))?;
        sort.launch(cuda)?;
        gate_up.launch(cuda)?;
        down.launch(cuda)?;
        sum::launch(cuda, &down.out, sort.params.row_of_slot, &layer.topk_weights, out)
    }
}
