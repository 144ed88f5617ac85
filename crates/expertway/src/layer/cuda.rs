//! The layer on a GPU: sort, two GEMMs and a sum, with no wait for the host.

use expertway_jit::Source;

use super::desc::Layer;
use crate::base::{Matrix, Result, Scratch};
use crate::gemm::cuda::{Gemm, Plan, Problem, ReorderParams, RowCast, Slots, fp8_rows, reserve_table};
use crate::gemm::{GemmDesc, Store};
use crate::groups::{ScheduleKernel, from_counts};
use crate::numeric::{DType, ScaleRule};
use crate::permute::cuda::sort::{CountKernel, Sort, SortKernel};
use crate::permute::cuda::sum;
use crate::permute::cuda::sum::SumKernel;
use crate::runtime::{Cuda, Half, Kernel, MAX_ROWS};

/// Every launch before the weighted sum, with the intermediate results in scratch memory.
pub(super) struct Launches {
    cast: Option<RowCast>,
    sort: Option<Sort>,
    /// The sort's counts, if the down GEMM needs a tile table of its own.
    counts: Option<Matrix>,
    /// Writes `[rows, intermediate]`, sorted by expert.
    gate_up: Gemm,
    /// Writes `[rows, hidden]`, in the same order.
    pub down: Gemm,
    pub row_of_slot: Matrix,
    has_experts: bool,
}

impl Launches {
    /// The GEMMs share one tile table if their tiles have the same height, or if one is small-M, which subdivides the
    /// other's tiles.
    fn lay_out(cuda: &Cuda, layer: &Layer, [plan, down_plan]: [Plan; 2], scratch: &mut Scratch) -> Self {
        let (dtype, rows, width) = (layer.dtype, layer.most_rows, layer.gate_up.width());
        let experts = layer.down.weights.groups;
        let table = reserve_table(cuda, if plan.is_small_m() { down_plan } else { plan }, rows, experts, scratch);
        let mut sort = Sort::lay_out(cuda, &layer.ids, experts, rows, table, scratch);
        let shares_table = down_plan.is_small_m() || down_plan.shape().cluster_m() == table.tile_rows;
        let counts = (!shares_table).then(|| scratch.matrix(DType::I32, 1, experts));
        let down_table = if shares_table { table } else { reserve_table(cuda, down_plan, rows, experts, scratch) };
        sort.params.counts = counts.map_or(0, |counts| counts.address as u64);
        let gather = Some(Matrix::dense(sort.params.token_of_row as usize, DType::I32, 1, rows));
        // An epilogue casts only to the order that its own GEMM reads.
        let fused = plan.row_order().filter(|&order| down_plan.row_order() == Some(order));
        let fp8 = fused.map(|order| fp8_rows(scratch, order, rows, width, false));
        let (activated, scales) =
            fp8.map_or_else(|| (scratch.matrix(dtype, rows, width), None), |(data, scales)| (data, Some(scales)));

        let mut first = GemmDesc { x_scales: layer.x_scales, gather, ..GemmDesc::new(layer.x, layer.gate_up) };
        first.epilogue.cast = scales.map(|scales| (scales, ScaleRule::deep_ep(false)));
        let mut second = GemmDesc { x_scales: scales, ..GemmDesc::new(activated, layer.down) };
        let cast = RowCast::insert(plan.row_order(), &mut first, scratch);
        let down_cast = RowCast::insert(down_plan.row_order().filter(|_| fused.is_none()), &mut second, scratch);
        let out = Matrix { rows, ..scratch.matrix(dtype, if layer.scatters { 0 } else { rows }, layer.x.cols) };
        if layer.scatters {
            second.epilogue.store = Store::Scatter(scratch.take(rows * size_of::<u64>()));
        }
        let reorder = [&mut first, &mut second].map(|desc| ReorderParams::insert(desc, table, scratch));
        let mut gate_up = Gemm { reorder: reorder[0], ..Gemm::new(plan, table, first, (activated, dtype)) };
        let mut down = Gemm {
            cast: down_cast,
            reorder: reorder[1],
            second: true,
            ..Gemm::new(down_plan, down_table, second, (out, dtype))
        };
        let row_of_slot = Matrix { address: sort.params.row_of_slot as usize, dtype: DType::I32, ..layer.ids };
        let sorts_itself = [gate_up, down].iter().all(|gemm| gemm.plan.is_small_m() && gemm.reorder.is_none())
            && layer.slots() <= Slots::MOST;
        if sorts_itself {
            let [count, top_k, groups] = [layer.slots(), layer.ids.cols, experts].map(|n| n as u32);
            down.slots = Slots { ids: (&layer.ids).into(), rows: 0, count, top_k, groups };
            gate_up.slots = Slots { rows: row_of_slot.address as u64, ..down.slots };
        }
        Self {
            cast,
            sort: (!sorts_itself).then_some(sort),
            counts,
            gate_up,
            down,
            row_of_slot,
            has_experts: experts > 0,
        }
    }

    fn sources(&self) -> Vec<Source> {
        let sum = SumKernel(Half::of(self.down.dtype)).source();
        let gemms = [self.gate_up, self.down].into_iter().flat_map(|gemm| gemm.sources());
        let others = [CountKernel.source(), SortKernel.source(), sum];
        gemms
            .chain(others)
            .chain(self.cast.map(|cast| cast.source()))
            .chain(self.counts.map(|_| ScheduleKernel.source()))
            .collect()
    }

    /// Queues all that comes before the GEMMs.
    ///
    /// # Safety
    /// The operands, and [`scratch_bytes`] at `scratch`, must be memory of this GPU that stays valid until the stream
    /// has run the call.
    pub unsafe fn start(cuda: &Cuda, layer: &Layer, scratch: usize) -> Result<Self> {
        let launches = Self::lay_out(cuda, layer, plan(cuda, layer), &mut Scratch::at(scratch));
        if layer.x.rows == 0 {
            return Ok(launches);
        }
        if [launches.gate_up, launches.down].iter().any(|gemm| cuda.loaded(gemm.kernel()).is_none()) {
            // Left to the launches, they would be compiled one after another.
            cuda.load(&launches.sources())?;
        }
        // SAFETY: the caller's promise. Each step reads only what earlier ones wrote on the same stream.
        unsafe {
            launches.cast.map_or(Ok(()), |cast| cast.launch(cuda))?;
            launches.sort.as_ref().map_or(Ok(()), |sort| sort.launch(cuda))?;
            if let Some(counts) = &launches.counts {
                from_counts(cuda, counts, layer.most_rows, launches.down.table, None)?;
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
        unsafe { self.gate_up.launch(cuda).and_then(|()| self.down.launch(cuda)) }
    }
}

fn plan(cuda: &Cuda, layer: &Layer) -> [Plan; 2] {
    [&layer.gate_up, &layer.down].map(|projection| {
        let problem = Problem::new(projection, layer.dtype, layer.likely_rows, cuda.capabilities());
        Plan::choose(cuda.info(), cuda.sms, &Problem { allows_small_m: !layer.batch_invariant, ..problem })
    })
}

pub(super) fn scratch_bytes(cuda: &Cuda, layer: &Layer) -> usize {
    Scratch::measure(|scratch| Launches::lay_out(cuda, layer, plan(cuda, layer), scratch))
}

/// The kernels that these weights need at any number of tokens.
pub(super) fn sources(cuda: &Cuda, layer: &Layer) -> Vec<Source> {
    let sources = |(likely_rows, batch_invariant)| {
        let plans = plan(cuda, &Layer { likely_rows, batch_invariant, ..*layer });
        Launches::lay_out(cuda, layer, plans, &mut Scratch::at(0)).sources()
    };
    [(1, false), (1, true), (MAX_ROWS, true)].map(sources).concat()
}

/// # Safety
/// As for [`Launches::start`], and likewise for `out`.
pub(super) unsafe fn run(cuda: &Cuda, layer: &Layer, out: &Matrix, scratch: usize) -> Result<()> {
    let _current = cuda.gpu().enter()?;
    // SAFETY: the caller's promise.
    unsafe {
        let launches = Launches::start(cuda, layer, scratch)?;
        launches.multiply(cuda)?;
        let follows_down_gemm = launches.has_experts;
        sum::launch(cuda, &launches.down.out, &launches.row_of_slot, Some(&layer.topk_weights), out, follows_down_gemm)
    }
}
