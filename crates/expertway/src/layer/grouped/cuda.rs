//! Grouped experts on a GPU: a kernel that reads the counts, and two GEMMs in which every row keeps its place.
//!
//! Only the GPU knows how many rows are in use. So each GEMM is launched with its plans for few and for many rows,
//! and that kernel leaves the table of the worse one empty.

use expertway_jit::Source;

use super::desc::GroupedLayer;
use crate::base::{Array, Matrix, Result, Scales, Scratch};
use crate::gemm::cuda::{Gemm, Plan, RowCastKernel, reserve_table};
use crate::groups::{ScheduleKernel, ScheduleParams, UsedRows};
use crate::layer::gemms::{Gemms, Input};
use crate::numeric::DType;
use crate::params::WeighParams;
use crate::runtime::{Cuda, Grid, Kernel, kernel};

const WEIGH_WARPS: u32 = 8;
const WEIGH_BLOCKS_PER_SM: u32 = 8;

kernel!(WeighKernel for WeighParams => ("layer/grouped/weigh.cu", "weigh_rows", 32 * WEIGH_WARPS));

struct Launches {
    schedule: ScheduleParams,
    gemms: Gemms,
    /// The same two with their plans for few rows, where those may be better.
    for_few: [Option<Gemm>; 2],
}

impl Launches {
    fn lay_out(cuda: &Cuda, layer: &GroupedLayer, plans: [Plan; 2], out: &Matrix, scratch: &mut Scratch) -> Self {
        let (rows, experts, capacity) = (layer.x.rows, layer.mlp.experts(), layer.capacity.unwrap_or(0));
        let (gather, list) =
            (scratch.matrix(DType::I32, 1, rows), scratch.take(layer.capacity.map_or(0, |_| 4 * rows)));
        let used = UsedRows { count: scratch.take(4), list, capacity: capacity as u32 };
        let mut schedule = ScheduleParams::new(&layer.counts, rows, Some(out));
        (schedule.used, schedule.own_rows) = (used, gather.address as u64);

        let problems = layer.mlp.problems(cuda, rows, false);
        let fewer = [0, 1].map(|i| plans[i].for_fewer_rows(cuda.info(), cuda.sms, &problems[i]));
        let mut table = |plan, least, most| {
            let table = reserve_table(cuda, plan, most, experts, scratch);
            schedule.add(table, least..=most);
            (plan, table)
        };
        let mut main_table = |i: usize| table(plans[i], fewer[i].map_or(0, |(_, most)| most + 1), rows);
        // GEMMs that follow each other and share a table can overlap.
        let shares = fewer == [None; 2] && plans[0].shape().cluster_m() == plans[1].shape().cluster_m();
        let first = main_table(0);
        let main = [first, if shares { (plans[1], first.1) } else { main_table(1) }];
        let fewer = fewer.map(|fewer| fewer.map(|(plan, most)| table(plan, 0, most)));

        // Kernels number the rows of all experts together, which already steps over the earlier experts' rows.
        let x_scales = layer.scales.map(|scales @ Scales { strides: [expert, row, block], .. }| Scales {
            strides: [expert.wrapping_sub(capacity * row), row, block],
            ..scales
        });
        let mut gemms = Gemms::lay_out(&layer.mlp, Input { x: layer.x, x_scales, gather }, main, *out, scratch);
        for cast in [&mut gemms.cast, &mut gemms.down.cast] {
            *cast = cast.map(|cast| cast.only(used));
        }
        gemms.gate_up.overlap(cuda, &mut gemms.down);
        let again = |gemm: &Gemm, i: usize| fewer[i].map(|(plan, table)| gemm.again(plan, table));
        Self { schedule, for_few: [again(&gemms.gate_up, 0), again(&gemms.down, 1)], gemms }
    }

    fn sources(&self) -> Vec<Source> {
        let for_few = self.for_few.iter().flatten().flat_map(Gemm::sources);
        self.gemms.sources().chain(for_few).chain([ScheduleKernel.source()]).collect()
    }
}

/// The small-M kernel reads only 16-bit rows.
fn plans(cuda: &Cuda, layer: &GroupedLayer) -> [Plan; 2] {
    layer.mlp.plans(cuda, layer.x.rows, layer.scales.is_none())
}

pub(super) fn scratch_bytes(cuda: &Cuda, layer: &GroupedLayer) -> usize {
    Scratch::measure(|scratch| Launches::lay_out(cuda, layer, plans(cuda, layer), &layer.x, scratch))
}

/// The kernels that these weights need with any rows.
pub(super) fn sources(cuda: &Cuda, layer: &GroupedLayer) -> Vec<Source> {
    let x = Matrix { dtype: layer.mlp.dtype, ..layer.x };
    let layer = GroupedLayer { x, scales: None, capacity: None, ..*layer };
    let sources = |plans| Launches::lay_out(cuda, &layer, plans, &x, &mut Scratch::at(0)).sources();
    let others = [RowCastKernel.source(), WeighKernel.source()];
    layer.mlp.all_plans(cuda).flat_map(sources).chain(others).collect()
}

/// # Safety
/// The operands, and [`scratch_bytes`] at `scratch`, must be memory of this GPU that stays valid until the stream has run
/// the call.
pub(super) unsafe fn run(cuda: &Cuda, layer: &GroupedLayer, out: &Matrix, scratch: usize) -> Result<()> {
    let _current = cuda.gpu().enter()?;
    let launches = Launches::lay_out(cuda, layer, plans(cuda, layer), out, &mut Scratch::at(scratch));
    let Launches { schedule, gemms, for_few } = &launches;
    gemms.load(cuda, || launches.sources())?;
    // SAFETY: the caller's promise. Each step reads only what earlier ones wrote on the same stream.
    unsafe {
        schedule.launch(cuda)?;
        if layer.mlp.experts() == 0 {
            return Ok(());
        }
        gemms.cast.map_or(Ok(()), |cast| cast.launch(cuda))?;
        for gemm in
            [Some(&gemms.gate_up), for_few[0].as_ref(), Some(&gemms.down), for_few[1].as_ref()].into_iter().flatten()
        {
            gemm.launch(cuda)?;
        }
    }
    if layer.row_weights.is_none() && layer.mlp.output_scale == 1.0 {
        return Ok(());
    }
    let params = WeighParams {
        rows: out.into(),
        weights: layer.row_weights.as_ref().map(Array::from).unwrap_or_default(),
        used: schedule.used,
        scale: layer.mlp.output_scale,
        row_pieces: out.cols as u32 / 8,
    };
    let warps = out.rows * params.row_pieces.div_ceil(32) as usize;
    let blocks = warps.div_ceil(WEIGH_WARPS as usize).min((WEIGH_BLOCKS_PER_SM * cuda.sms) as usize) as u32;
    // SAFETY: likewise.
    unsafe { cuda.launch(WeighKernel, Grid { blocks, smem_bytes: 0 }, &params) }
}
