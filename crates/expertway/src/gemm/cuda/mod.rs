//! The grouped matrix product on a GPU.

mod common;
mod kernel;
mod launch;
mod plan;
mod small_m;
pub(super) mod wgrad;

use expertway_jit::Source;

pub(crate) use self::{
    common::reorder::{ReorderKernel, ReorderParams},
    kernel::{GemmKernel, Slots},
    launch::Gemm,
    plan::{MainLoop, Plan},
    small_m::Thin,
};
use super::desc::Product;
use crate::{
    base::{
        error::Result,
        matrix::{Matrix, Scales},
        scratch::Scratch,
    },
    groups::schedule::{BandTable, ScheduleKernel, from_counts},
    numeric::{dtype::DType, fp8::BLOCK},
    quant::cast,
    runtime::{cuda::Cuda, kernel::Kernel},
};

/// A cast of 16-bit rows, for a Hopper plan that multiplies FP8.
#[derive(Clone, Copy)]
pub(crate) struct RowCast {
    source: Matrix,
    data: Matrix,
    scales: Scales,
}

impl RowCast {
    /// If `product` needs one, takes its memory and makes its result the product's rows.
    pub fn insert(plan: Plan, product: &mut Product, scratch: &mut Scratch) -> Option<Self> {
        let source = product.x;
        if !plan.multiplies_fp8() || product.x_scales.is_some() {
            return None;
        }
        let (data, scales) = fp8_rows(scratch, source.rows, source.cols, product.gather.is_some());
        (product.x, product.x_scales) = (data, Some(scales));
        Some(Self { source, data, scales })
    }

    pub fn source(&self) -> Source {
        cast::cuda::source(self.source.dtype)
    }

    /// # Safety
    /// The rows and the scratch must be memory of this GPU that stays valid until the stream has run the call.
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { cast::cuda::cast_rows(cuda, &self.source, &self.data, &self.scales) }
    }
}

/// Room for E4M3 rows and their scales. Those that the GEMM reads one after another lie side by side: a row's own if
/// it is `gathered`, and otherwise a block's of all rows.
pub(crate) fn fp8_rows(scratch: &mut Scratch, rows: usize, cols: usize, gathered: bool) -> (Matrix, Scales) {
    let (data, blocks) = (scratch.matrix(DType::F8E4M3, rows, cols), cols.div_ceil(BLOCK));
    let strides = if gathered { [0, blocks, 1] } else { [0, 1, rows] };
    (data, Scales { address: scratch.matrix(DType::F32, rows, blocks).address, block_lines: 1, strides })
}

pub(super) fn warm_up(cuda: &Cuda, product: &Product) -> Result<()> {
    let mut sources = Vec::from_iter(product.counts.map(|_| ScheduleKernel.source()));
    let weights = &product.projection.weights;
    sources.extend(weights.packing.filter(|packing| packing.reordered).map(|_| ReorderKernel.source()));
    let (main_loop, dtype) = (MainLoop::of(weights, product.x.dtype), product.x.dtype);
    for plan in Plan::candidates(cuda.info(), main_loop).into_iter().chain(thin_plan(cuda, product, 1)) {
        let mut product = *product;
        sources.extend(RowCast::insert(plan, &mut product, &mut Scratch::at(0)).map(|cast| cast.source()));
        sources.extend([dtype, DType::F32].map(|out| GemmKernel::new(plan, &product, out, dtype).source()));
    }
    cuda.load(&sources)
}

/// FP8 training's products, which alone come with cast rows or want a cast result, are never thin.
fn thin_plan(cuda: &Cuda, product: &Product, rows: usize) -> Option<Plan> {
    let plan = Thin::of(&product.projection, product.x.dtype, rows).plan(cuda.info(), cuda.sms);
    plan.filter(|_| !product.steady && product.x_scales.is_none() && product.cast.is_none())
}

/// Room for the table by which `plan` finds the tiles of `rows` rows in `groups` groups.
pub(crate) fn reserve_table(cuda: &Cuda, plan: Plan, rows: usize, groups: usize, scratch: &mut Scratch) -> BandTable {
    let clusters = plan.resident_blocks(cuda.info(), cuda.sms) / plan.cluster_blocks();
    BandTable::reserve(scratch, plan.row_span(), rows, groups).banded_for(clusters, plan.output_span())
}

fn lay_out(
    cuda: &Cuda,
    product: &mut Product,
    scratch: &mut Scratch,
) -> (Plan, BandTable, Option<RowCast>, Option<ReorderParams>) {
    let (rows, weights) = (product.rows(), &product.projection.weights);
    let staged = || Plan::choose(cuda.info(), cuda.sms, MainLoop::of(weights, product.x.dtype), rows, weights.groups);
    let plan = thin_plan(cuda, product, rows).unwrap_or_else(staged);
    let table = match product.counts {
        Some(_) => reserve_table(cuda, plan, rows, weights.groups, scratch),
        None => BandTable::dense(plan.row_span(), rows),
    };
    (plan, table, RowCast::insert(plan, product, scratch), ReorderParams::insert(product, table, scratch))
}

pub(super) fn scratch_bytes(cuda: &Cuda, product: &Product) -> usize {
    Scratch::measure(|scratch| lay_out(cuda, &mut { *product }, scratch))
}

/// `dtype` is what 16-bit values are rounded to.
///
/// # Safety
/// The operands, and [`scratch_bytes`] at `scratch`, must be memory of this GPU that stays valid until the stream has
/// run the call.
pub(super) unsafe fn run(cuda: &Cuda, product: &Product, (out, dtype): (&Matrix, DType), scratch: usize) -> Result<()> {
    if out.rows == 0 || product.x.rows == 0 {
        return Ok(());
    }
    let mut product = *product;
    let (plan, table, cast, reorder) = lay_out(cuda, &mut product, &mut Scratch::at(scratch));
    // SAFETY: the caller's promise. Each step reads only what earlier ones wrote on the same stream.
    unsafe {
        cast.map_or(Ok(()), |cast| cast.launch(cuda))?;
        if let Some(counts) = &product.counts {
            from_counts(cuda, counts, out.rows, table, product.gather.is_none().then_some(out))?;
        }
        Gemm { reorder, ..Gemm::new(plan, table, product, (*out, dtype)) }.launch(cuda)
    }
}
