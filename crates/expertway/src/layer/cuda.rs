//! The layer on a GPU: sort, two GEMMs and a sum, with no wait for the host.

use expertway_jit::Source;

use super::desc::Layer;
use super::gemms::{Gemms, Input};
use crate::base::{Matrix, Result, Scratch};
use crate::gemm::Store;
use crate::gemm::cuda::{Plan, RowCast, Slots, reserve_table};
use crate::groups::{ScheduleKernel, UsedRows, from_counts};
use crate::numeric::DType;
use crate::permute::cuda::sort::{CountKernel, Sort, SortKernel};
use crate::permute::cuda::sum;
use crate::permute::cuda::sum::SumKernel;
use crate::runtime::{Cuda, Half, Kernel};

/// Every launch before the weighted sum, with the intermediate results in scratch memory.
pub(super) struct Launches {
    sort: Option<Sort>,
    /// The sort's counts, if the down GEMM needs a tile table of its own.
    counts: Option<Matrix>,
    /// Their rows are sorted by expert.
    pub gemms: Gemms,
    pub row_of_slot: Matrix,
    has_experts: bool,
}

impl Launches {
    /// The GEMMs share one tile table if their tiles have the same height, or if one is small-M, which subdivides the
    /// other's tiles.
    fn lay_out(cuda: &Cuda, layer: &Layer, [plan, down_plan]: [Plan; 2], scratch: &mut Scratch) -> Self {
        let (mut mlp, rows, experts) = (layer.mlp, layer.most_rows, layer.mlp.experts());
        let table = reserve_table(cuda, if plan.is_small_m() { down_plan } else { plan }, rows, experts, scratch);
        let mut sort = Sort::lay_out(cuda, &layer.ids, experts, rows, table, scratch);
        let shares_table = down_plan.is_small_m() || down_plan.shape().cluster_m() == table.tile_rows;
        let counts = (!shares_table).then(|| scratch.matrix(DType::I32, 1, experts));
        let down_table = if shares_table { table } else { reserve_table(cuda, down_plan, rows, experts, scratch) };
        sort.params.counts = counts.map_or(0, |counts| counts.address as u64);
        sort.params.expert_map = layer.expert_map.into();

        let out = Matrix { rows, ..scratch.matrix(mlp.dtype, if layer.scatters { 0 } else { rows }, layer.x.cols) };
        if layer.scatters {
            mlp.down.epilogue.store = Store::Scatter(scratch.take(rows * size_of::<u64>()));
        }
        let gather = Matrix::dense(sort.params.token_of_row as usize, DType::I32, 1, rows);
        let input = Input { x: layer.x, x_scales: layer.x_scales, gather };
        let mut gemms = Gemms::lay_out(&mlp, input, [(plan, table), (down_plan, down_table)], out, scratch);
        if let Some(cast) = &mut gemms.down.cast {
            // With an expert map or worst-case sizes, most rows have no slot.
            sort.params.used_rows = scratch.take(size_of::<u32>());
            *cast = cast.only(UsedRows { count: sort.params.used_rows, ..UsedRows::default() });
        }
        gemms.gate_up.overlap(cuda, &mut gemms.down);
        let row_of_slot = Matrix { address: sort.params.row_of_slot as usize, dtype: DType::I32, ..layer.ids };
        let sorts_itself = layer.slots() <= Slots::MOST
            && [&gemms.gate_up, &gemms.down].iter().all(|gemm| gemm.plan.is_small_m() && gemm.reorder.is_none());
        if sorts_itself {
            let [count, top_k, groups] = [layer.slots(), layer.ids.cols, experts].map(|n| n as u32);
            let (ids, expert_map) = (sort.params.ids, sort.params.expert_map);
            gemms.down.slots = Slots { ids, expert_map, rows: 0, count, top_k, groups };
            gemms.gate_up.slots = Slots { rows: row_of_slot.address as u64, ..gemms.down.slots };
        }
        Self { sort: (!sorts_itself).then_some(sort), counts, gemms, row_of_slot, has_experts: experts > 0 }
    }

    /// With no memory, to see which kernels a layer gets.
    pub fn planned(cuda: &Cuda, layer: &Layer) -> Self {
        Self::lay_out(cuda, layer, plans(cuda, layer), &mut Scratch::at(0))
    }

    /// The address of each row's token.
    pub fn token_of_row(&self) -> u64 {
        self.gemms.gate_up.desc.gather.map_or(0, |gather| gather.address as u64)
    }

    fn sources(&self) -> Vec<Source> {
        let others = [CountKernel.source(), SortKernel.source(), SumKernel(Half::of(self.gemms.down.dtype)).source()];
        self.gemms.sources().chain(others).chain(self.counts.map(|_| ScheduleKernel.source())).collect()
    }

    /// Queues all that comes before the GEMMs.
    ///
    /// # Safety
    /// The operands, and the [`scratch_bytes`] of these `plans` at `scratch`, must be memory of this GPU that stays
    /// valid until the stream has run the call.
    pub unsafe fn start(cuda: &Cuda, layer: &Layer, plans: [Plan; 2], scratch: usize) -> Result<Self> {
        let launches = Self::lay_out(cuda, layer, plans, &mut Scratch::at(scratch));
        if layer.x.rows == 0 {
            return Ok(launches);
        }
        launches.gemms.load(cuda, || launches.sources())?;
        // SAFETY: the caller's promise. Each step reads only what earlier ones wrote on the same stream.
        unsafe {
            launches.sort.as_ref().map_or(Ok(()), |sort| sort.launch(cuda))?;
            let beside_sort = |cast: RowCast| if launches.sort.is_some() { cast.early() } else { cast };
            launches.gemms.cast.map_or(Ok(()), |cast| beside_sort(cast).launch(cuda))?;
            if let Some(counts) = &launches.counts {
                from_counts(cuda, counts, layer.most_rows, launches.gemms.down.table, None)?;
            }
        }
        Ok(launches)
    }

    /// # Safety
    /// As for [`Self::start`]. Any addresses of rows must be written by then.
    pub unsafe fn multiply(&self, cuda: &Cuda) -> Result<()> {
        if self.row_of_slot.rows == 0 || !self.has_experts {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.gemms.gate_up.launch(cuda).and_then(|()| self.gemms.down.launch(cuda)) }
    }
}

pub(super) fn plans(cuda: &Cuda, layer: &Layer) -> [Plan; 2] {
    layer.mlp.plans(cuda, layer.likely_rows, layer.allows_small_m)
}

pub(super) fn scratch_bytes(cuda: &Cuda, layer: &Layer, plans: [Plan; 2]) -> usize {
    Scratch::measure(|scratch| Launches::lay_out(cuda, layer, plans, scratch))
}

/// The kernels that these weights need at any number of tokens. Between two pairs of plans lies one that mixes them.
pub(super) fn sources(cuda: &Cuda, layer: &Layer) -> Vec<Source> {
    let sources = |plans| Launches::lay_out(cuda, layer, plans, &mut Scratch::at(0)).sources();
    layer.mlp.all_plans(cuda).flat_map(sources).chain([ScheduleKernel.source()]).collect()
}

/// # Safety
/// As for [`Launches::start`], and likewise for `out`.
pub(super) unsafe fn run(cuda: &Cuda, layer: &Layer, plans: [Plan; 2], out: &Matrix, scratch: usize) -> Result<()> {
    let _current = cuda.gpu().enter()?;
    // SAFETY: the caller's promise.
    unsafe {
        let launches = Launches::start(cuda, layer, plans, scratch)?;
        launches.multiply(cuda)?;
        let (weights, follows_down_gemm) = ((Some(&layer.topk_weights), layer.mlp.output_scale), launches.has_experts);
        sum::launch(cuda, &launches.gemms.down.out, &launches.row_of_slot, weights, out, follows_down_gemm)
    }
}
