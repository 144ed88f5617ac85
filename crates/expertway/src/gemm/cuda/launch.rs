//! Turns a planned GEMM into a kernel launch.

use std::fmt;

use expertway_jit::Source;

use super::common::params::{
    EpilogueParams, FewRowsParams, GemmParams, OverlapParams, RowParams, Schedule, Slots, SmallMParams, WeightParams,
};
use super::common::problem::Problem;
use super::common::reorder::{ReorderKernel, ReorderParams};
use super::common::row_cast::{RowCast, RowCastKernel};
use super::common::shape::TILE_N;
use super::kernel::GemmKernel;
use super::plan::Plan;
use super::sm90::tensor_maps::{rows_map, streamed_weights_map, weights_map};
use super::{few_rows, sm90, small_m};
use crate::base::{Array, Matrix, Result, require};
use crate::gemm::desc::{Gating, GemmDesc, Projection};
use crate::groups::TileTable;
use crate::numeric::DType;
use crate::runtime::{Cuda, Grid, Kernel};

/// One launch of the grouped GEMM.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub plan: Plan,
    pub table: TileTable,
    /// The kernel that first casts the rows, if that is not done where they are made.
    pub cast: Option<RowCast>,
    /// For act-order weights: the kernel that first permutes the rows' inputs.
    pub reorder: Option<ReorderParams>,
    /// Its counts are not read: the table stands for them.
    pub desc: GemmDesc,
    pub out: Matrix,
    /// What 16-bit values are rounded to.
    pub dtype: DType,
    /// Whether the previous kernel is a GEMM with the same table. The table and the weights are then ready, so the
    /// small-M kernel may read them before its PDL wait.
    pub second: bool,
    /// If there are any, the small-M kernel sorts these itself, and ignores the table and the gather.
    pub slots: Slots,
    pub overlap: OverlapParams,
}

impl Gemm {
    pub fn new(plan: Plan, table: TileTable, desc: GemmDesc, (out, dtype): (Matrix, DType)) -> Self {
        Self {
            plan,
            table,
            cast: None,
            reorder: None,
            desc,
            out,
            dtype,
            second: false,
            slots: Slots::default(),
            overlap: OverlapParams::default(),
        }
    }

    /// A second launch of the same GEMM, after this one, for the tiles of another table.
    pub fn again(&self, plan: Plan, table: TileTable) -> Self {
        Self {
            plan,
            table,
            cast: None,
            reorder: self.reorder.map(|reorder| ReorderParams { table, ..reorder }),
            ..*self
        }
    }

    /// Lets the `next` GEMM start on the rows that this one has finished, if both can. No kernel may come between them.
    pub fn overlap(&mut self, cuda: &Cuda, next: &mut Self) {
        let follows = next.cast.is_none() && next.reorder.is_none() && next.table.counters == self.table.counters;
        let awaited = match (self.plan, next.plan) {
            (Plan::FewRows(plan), Plan::FewRows(_)) if follows => plan.tiles_across(self.desc.weights.outputs),
            (Plan::Sm90(_), Plan::Sm90(_)) if follows => self.math_warps(cuda),
            _ => return,
        };
        self.overlap = OverlapParams { finished: self.table.finished_tiles(), ..OverlapParams::default() };
        next.overlap = OverlapParams { awaited, ..self.overlap };
    }

    /// Whether it can start on gathered rows as an exchange brings them, and tell an exchange which rows it has stored.
    pub fn runs_beside_exchange(&self) -> bool {
        let reads_first = self.cast.is_some() || self.reorder.is_some();
        matches!(self.plan, Plan::Sm90(_)) && (self.desc.gather.is_none() || !reads_first)
    }

    /// Those of the sm90 kernel, as are the next.
    pub fn blocks(&self, cuda: &Cuda) -> u32 {
        blocks(cuda, self.plan, self.table.entries.saturating_mul(self.n_tiles()))
    }

    pub fn math_warps(&self, cuda: &Cuda) -> u32 {
        sm90::MATH_WARPS * self.blocks(cuda)
    }

    fn n_tiles(&self) -> u32 {
        (self.desc.weights.outputs as u32).div_ceil(self.plan.shape().tile_n)
    }

    pub fn kernel(&self) -> GemmKernel {
        GemmKernel::new(self.plan, &self.desc, self.out.dtype, self.dtype)
    }

    pub fn sources(&self) -> impl Iterator<Item = Source> + use<> {
        [self.kernel().source()]
            .into_iter()
            .chain(self.cast.map(|_| RowCastKernel.source()))
            .chain(self.reorder.map(|_| ReorderKernel.source()))
    }

    /// # Safety
    /// The operands must be memory of this GPU that stays valid until the stream has run the call, and the table and
    /// the gather must be filled by then.
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        let mut params = self.params();
        match self.plan {
            Plan::SmallM(plan) => {
                let problem = Problem::new(&self.desc.projection(), self.dtype, self.out.rows, cuda.capabilities());
                params.small_m.splits = plan.split_k(cuda.info(), &problem);
                params.schedule.n_tiles = params.n.div_ceil(small_m::SHAPE.tile_n / params.small_m.splits);
            }
            Plan::FewRows(plan) => {
                params.weights_map = streamed_weights_map(cuda, &self.desc.weights)?;
                params.few_rows = FewRowsParams {
                    inverse_group_halves: few_rows::reciprocal(params.packed.group_halves),
                    ..plan.params()
                };
            }
            Plan::Sm80(_) => {}
            Plan::Sm90(plan) => {
                params.weights_map = weights_map(cuda, &self.desc.weights, plan.operands.packed_blocks())?;
                if self.desc.gather.is_none() {
                    params.rows_map = rows_map(cuda, &self.desc.x, plan.box_rows)?;
                }
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.cast.map_or(Ok(()), |cast| cast.launch(cuda))?;
            self.reorder.map_or(Ok(()), |reorder| reorder.launch(cuda))?;
            launch(cuda, self.plan, self.kernel(), &params)
        }
    }

    /// All but the tensor maps.
    pub(super) fn params(&self) -> GemmParams {
        let Self { plan, table, desc, out, dtype, .. } = self;
        let (GemmDesc { x, weights, epilogue, .. }, projection) = (desc, desc.projection());
        let array = |matrix: Option<&Matrix>| matrix.map(Array::from).unwrap_or_default();
        GemmParams {
            weights: WeightParams {
                data: weights.address as u64,
                stride: (weights.stride * weights.dtype.bytes()) as u64,
                group_stride: (weights.group_stride * weights.dtype.bytes()) as u64,
                scales: weights.scales().into(),
            },
            packed: weights.into(),
            x: RowParams {
                data: x.address as u64,
                gather: desc.gather.map_or(0, |gather| gather.address as u64),
                scales: desc.x_scales.into(),
                stride: (x.row_stride * x.dtype.bytes()) as u32,
            },
            epilogue: EpilogueParams {
                bias: array(epilogue.bias.as_ref()),
                low_rank: epilogue.low_rank.into(),
                sums: array(epilogue.activation.map_or(Some(out), |_| epilogue.pre_activation.as_ref())),
                out: out.into(),
                row_addresses: epilogue.store.row_addresses(),
                cast_scales: epilogue.cast.map(|(scales, _)| scales).into(),
                activation: epilogue.gradient.map(|(own, _)| own).or(epilogue.activation).unwrap_or_default().into(),
                cast_rule: epilogue.cast.map(|(_, rule)| rule).unwrap_or_default(),
                width: projection.width() as u32,
                out_aligned: out.is_vector_aligned().into(),
                activates: epilogue.activation.is_some().into(),
                rounds_to_bf16: (*dtype == DType::BF16).into(),
                gating: projection.gating() as u32,
            },
            gradient: epilogue.gradient.map(|(_, params)| params).unwrap_or_default(),
            schedule: Schedule {
                table: *table,
                tile_counter: table.tile_counter(self.second),
                rows: out.rows as u32,
                n_tiles: self.n_tiles(),
                dense_groups: 1,
            },
            small_m: SmallMParams { slots: self.slots, starts_early: self.second.into(), splits: 0 },
            overlap: self.overlap,
            k: plan.row_order().map_or(weights.inputs, |order| order.padded(weights.inputs)) as u32,
            n: weights.outputs as u32,
            coarse_scales: has_coarse_scales(&projection).into(),
            channel_scales: weights
                .scales()
                .is_some_and(|scales| scales.block_lines == 1 && scales.strides[2] == 0)
                .into(),
            ..GemmParams::default()
        }
    }
}

type Launch<'a> = &'a (dyn Fn(&Cuda, Gemm) -> Result<()> + Sync);

/// What queues a GEMM on a GPU once its table is ready: by default [`Gemm::launch`]. With any other, the rows past the
/// counts are left as they are.
#[derive(Clone, Copy, Default)]
pub struct Launcher<'a>(Option<Launch<'a>>);

impl<'a> Launcher<'a> {
    pub(crate) fn new(launch: Launch<'a>) -> Self {
        Self(Some(launch))
    }

    /// As the default, for a caller that never reads the rows past the counts.
    pub(crate) fn leaving_spare() -> Self {
        // SAFETY: only `Self::launch` calls it, with the same promise.
        Self::new(&|cuda, gemm| unsafe { gemm.launch(cuda) })
    }

    pub(super) fn is_default(self) -> bool {
        self.0.is_none()
    }

    /// # Safety
    /// As for [`Gemm::launch`].
    pub(super) unsafe fn launch(self, cuda: &Cuda, gemm: Gemm) -> Result<()> {
        // SAFETY: the caller's promise.
        self.0.map_or_else(|| unsafe { gemm.launch(cuda) }, |launch| launch(cuda, gemm))
    }
}

impl fmt::Debug for Launcher<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launcher").finish_non_exhaustive()
    }
}

/// Whether every block of a tile lies under one row of scales.
fn has_coarse_scales(projection: &Projection) -> bool {
    let (weights, is_whole) = (&projection.weights, |lines: usize| lines.is_multiple_of(TILE_N as usize / 2));
    let starts_whole = projection.gating() != Gating::Halves || is_whole(projection.width());
    weights.scales().is_some_and(|scales| scales.strides[1] == 0 || (is_whole(scales.block_lines) && starts_whole))
}

/// The grid of a GEMM that has at most so many tiles.
fn blocks(cuda: &Cuda, plan: Plan, most_tiles: u32) -> u32 {
    let most = most_tiles.saturating_mul(plan.shape().cluster_blocks);
    if plan.is_small_m() { most } else { plan.resident_blocks(cuda.info(), cuda.sms).min(most) }
}

/// # Safety
/// As for [`Gemm::launch`].
pub(super) unsafe fn launch(cuda: &Cuda, plan: Plan, kernel: GemmKernel, params: &GemmParams) -> Result<()> {
    let Schedule { table, rows, n_tiles, dense_groups, .. } = params.schedule;
    let shape = plan.shape();
    let row_tiles = match params.small_m.slots.count {
        0 => u64::from(table.entries) * u64::from(table.tile_rows / shape.cluster_m()),
        slots => slots.into(),
    };
    let most_tiles = row_tiles * u64::from(n_tiles) * u64::from(dense_groups);
    require!(
        most_tiles < 1 << 31,
        "the result has {rows} rows of {} outputs, which is more than 2^31 tiles; split it",
        params.n
    );
    let grid = Grid { blocks: blocks(cuda, plan, most_tiles as u32), smem_bytes: shape.smem_bytes };
    // SAFETY: the caller's promise.
    unsafe {
        if params.overlap.pullers > 0 {
            cuda.launch_beside(kernel, grid, params)
        } else {
            cuda.launch(kernel, grid, params)
        }
    }
}
