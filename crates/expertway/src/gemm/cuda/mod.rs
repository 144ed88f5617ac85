//! The grouped GEMM on a GPU.

mod common;
pub(crate) mod few_rows;
mod kernel;
mod launch;
mod narrow;
mod plan;
mod sm80;
mod sm90;
mod small_m;
pub(super) mod wgrad;

pub(crate) use self::common::operands::{Operands, RowOrder};
pub(crate) use self::common::params::{OverlapParams, Slots};
pub(crate) use self::common::problem::Problem;
pub(crate) use self::common::reorder::{ReorderKernel, ReorderParams};
pub(crate) use self::common::row_cast::{RowCast, RowCastKernel, fp8_rows};
pub(crate) use self::kernel::GemmKernel;
pub(crate) use self::launch::Gemm;
pub use self::launch::Launcher;
pub(crate) use self::narrow::NarrowKernel;
pub(crate) use self::plan::Plan;
use super::desc::{Epilogue, GemmDesc, Invariance};
use crate::base::{Activation, Matrix, Result, Scratch};
use crate::groups::{ScheduleKernel, TileTable, from_counts};
use crate::numeric::DType;
use crate::params::RowGradientParams;
use crate::runtime::{Cuda, Kernel};

pub(super) fn warm_up(cuda: &Cuda, desc: &GemmDesc) -> Result<()> {
    let mut sources = Vec::from_iter(desc.counts.map(|_| ScheduleKernel.source()));
    sources.extend(desc.weights.packing().filter(|packing| packing.reordered).map(|_| ReorderKernel.source()));
    sources.extend(NarrowKernel::choose(cuda, desc, 1).map(|kernel| kernel.source()));
    // The smallest batches may keep their activations, and then have kernels of other operands.
    let smallest = [1, Problem::most_uncast(desc.weights.groups)].map(|rows| choose_plan(cuda, desc, rows));
    let dtype = desc.x.dtype;
    let others = Plan::candidates(cuda.info(), Operands::of(&desc.weights, dtype, cuda.capabilities()));
    for plan in others.into_iter().chain(smallest) {
        let mut desc = *desc;
        sources.extend(
            RowCast::insert(plan.row_order(), dtype, &mut desc, &mut Scratch::at(0)).map(|_| RowCastKernel.source()),
        );
        sources.extend([dtype, DType::F32].map(|out| GemmKernel::new(plan, &desc, out, dtype).source()));
    }
    cuda.load(&sources)
}

fn choose_plan(cuda: &Cuda, desc: &GemmDesc, rows: usize) -> Plan {
    let problem = Problem::new(&desc.projection(), desc.x.dtype, rows, cuda.capabilities());
    // The small-M kernel cannot read FP8 rows, cast its result or add a low-rank product.
    let is_basic = desc.x_scales.is_none() && desc.epilogue.cast.is_none() && desc.epilogue.low_rank.is_none();
    let allows_small_m = desc.invariance == Invariance::None && is_basic;
    Plan::choose(cuda.info(), cuda.sms, &Problem { allows_small_m, ..problem })
}

/// Room for the table by which `plan` finds the tiles of `rows` rows in `groups` groups.
pub(crate) fn reserve_table(cuda: &Cuda, plan: Plan, rows: usize, groups: usize, scratch: &mut Scratch) -> TileTable {
    let shape = plan.shape();
    let clusters = plan.resident_blocks(cuda.info(), cuda.sms) / shape.cluster_blocks;
    TileTable::reserve(scratch, shape.cluster_m(), rows, groups).swizzled_for(clusters, shape.tile_n)
}

fn lay_out(
    cuda: &Cuda,
    desc: &mut GemmDesc,
    scratch: &mut Scratch,
) -> (Plan, TileTable, Option<RowCast>, Option<ReorderParams>) {
    let (rows, plan) = (desc.rows(), choose_plan(cuda, desc, desc.rows()));
    let table = match desc.counts {
        Some(_) => reserve_table(cuda, plan, rows, desc.weights.groups, scratch),
        None => TileTable::dense(plan.shape().cluster_m(), rows),
    };
    let cast = RowCast::insert(plan.row_order(), desc.x.dtype, desc, scratch);
    (plan, table, cast, ReorderParams::insert(desc, table, scratch))
}

pub(super) fn scratch_bytes(cuda: &Cuda, desc: &GemmDesc) -> usize {
    Scratch::measure(|scratch| lay_out(cuda, &mut { *desc }, scratch))
}

/// `dtype` is what 16-bit values are rounded to.
///
/// # Safety
/// The operands, and [`scratch_bytes`] at `scratch`, must be memory of this GPU that stays valid until the stream has
/// run the call.
pub(super) unsafe fn run(
    cuda: &Cuda,
    desc: &GemmDesc,
    (out, dtype): (&Matrix, DType),
    scratch: usize,
    launcher: Launcher<'_>,
) -> Result<()> {
    if out.rows == 0 || desc.x.rows == 0 {
        return Ok(());
    }
    if let Some(kernel) = NarrowKernel::choose(cuda, desc, out.rows) {
        // SAFETY: the caller's promise.
        return unsafe { kernel.launch(cuda, desc, out) };
    }
    let mut desc = *desc;
    let (plan, table, cast, reorder) = lay_out(cuda, &mut desc, &mut Scratch::at(scratch));
    // SAFETY: the caller's promise. Each step reads only what earlier ones wrote on the same stream.
    unsafe {
        if let Some(counts) = &desc.counts {
            let spare = (desc.gather.is_none() && launcher.is_default()).then_some(out);
            from_counts(cuda, counts, out.rows, table, spare)?;
        }
        launcher.launch(cuda, Gemm { cast, reorder, ..Gemm::new(plan, table, desc, (*out, dtype)) })
    }
}

/// A GEMM of gathered rows, whose epilogue goes on through the gradient of a gated, common activation.
pub(crate) struct Differentiating<'a>(&'a Cuda, GemmDesc, Launcher<'a>);

impl<'a> Differentiating<'a> {
    /// `None` if its plan has no such epilogue.
    pub(super) fn new(cuda: &'a Cuda, desc: GemmDesc, launcher: Launcher<'a>) -> Option<Self> {
        (desc.gather.is_some() && choose_plan(cuda, &desc, desc.rows()).differentiates())
            .then_some(Self(cuda, desc, launcher))
    }

    pub fn scratch_bytes(&self) -> usize {
        scratch_bytes(self.0, &self.1)
    }

    /// # Safety
    /// As for [`run`]. `out` and the arrays of `gradient` must be dense, with the rows of the GEMM.
    pub unsafe fn run(&self, gradient: (Activation, RowGradientParams), out: &Matrix, scratch: usize) -> Result<()> {
        let desc = GemmDesc { epilogue: Epilogue { gradient: Some(gradient), ..self.1.epilogue }, ..self.1 };
        // SAFETY: the caller's promise.
        unsafe { run(self.0, &desc, (out, out.dtype), scratch, self.2) }
    }
}
