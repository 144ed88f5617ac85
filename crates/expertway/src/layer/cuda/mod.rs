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
        cuda::{Gemm, MainLoop, Plan, ReorderParams, RowCast, fp8_rows},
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
    /// `dtype` is that of the layer's result. The two plans have the same row span.
    fn lay_out(cuda: &Cuda, layer: &Layer, [plan, down_plan]: [Plan; 2], dtype: DType, scratch: &mut Scratch) -> Self {
        let (rows, width) = (layer.most_rows, layer.gate_up.width());
        let sort = Sort::lay_out(cuda, layer, plan, scratch);
        let (table, address) = (sort.params.table, sort.params.token_of_row as usize);
        let gather = Some(Matrix { address, dtype: DType::I32, rows: 1, cols: rows, row_stride: rows });
        let fp8 = plan.multiplies_fp8().then(|| fp8_rows(scratch, rows, width, false));
        let (activated, scales) =
            fp8.map_or_else(|| (scratch.matrix(dtype, rows, width), None), |(data, scales)| (data, Some(scales)));

        let cast = scales.map(|scales| (scales, ScaleRule::deep_ep(false)));
        let mut first = Product { x_scales: layer.x_scales, gather, cast, ..Product::new(layer.x, layer.gate_up) };
        let mut second = Product { x_scales: scales, ..Product::new(activated, layer.down) };
        let (cast, out) = (RowCast::insert(plan, &mut first, scratch), scratch.matrix(dtype, rows, layer.x.cols));
        let reorder = [&mut first, &mut second].map(|product| ReorderParams::insert(product, table, scratch));
        Self {
            cast,
            sort,
            gate_up: Gemm { plan, table, reorder: reorder[0], product: first, out: activated, dtype },
            down: Gemm { plan: down_plan, table, reorder: reorder[1], product: second, out, dtype },
        }
    }

    fn sources(&self) -> Vec<Source> {
        let sum = SumKernel(Half::of(self.down.dtype)).source();
        let gemms = [self.gate_up, self.down].into_iter().flat_map(|gemm| gemm.sources());
        let others = [SortKernel::Count.source(), SortKernel::Sort.source(), sum];
        gemms.chain(others).chain(self.cast.map(|cast| cast.source())).collect()
    }
}

fn main_loops(layer: &Layer) -> [MainLoop; 2] {
    [&layer.gate_up, &layer.down].map(|projection| MainLoop::of(&projection.weights, layer.x.dtype))
}

fn plan(cuda: &Cuda, layer: &Layer) -> [Plan; 2] {
    let choose =
        |main_loop| Plan::choose(cuda.info(), cuda.sms, main_loop, layer.likely_rows, layer.down.weights.groups);
    let [first, second] = main_loops(layer);
    let plan = choose(first);
    [plan, if first == second { plan } else { choose(second) }]
}

pub(super) fn scratch_bytes(cuda: &Cuda, layer: &Layer) -> usize {
    // Both 16-bit types take the same room.
    Scratch::measure(|scratch| Steps::lay_out(cuda, layer, plan(cuda, layer), DType::BF16, scratch))
}

/// The kernels that these weights need at any number of tokens.
pub(super) fn sources(cuda: &Cuda, layer: &Layer) -> Vec<Source> {
    let [first, second] = main_loops(layer).map(|main_loop| Plan::candidates(cuda.info(), main_loop));
    let sources =
        |i: usize| Steps::lay_out(cuda, layer, [first[i], second[i]], layer.x.dtype, &mut Scratch::at(0)).sources();
    [0, 1].map(sources).concat()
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
