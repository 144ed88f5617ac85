//! A layer's two GEMMs on a GPU, with the casts and the intermediate result that go with them.

use expertway_jit::Source;

use super::desc::MlpDesc;
use crate::base::{Matrix, Result, Scales, Scratch};
use crate::gemm::GemmDesc;
use crate::gemm::cuda::{Gemm, Plan, Problem, ReorderParams, RowCast, RowCastKernel, fp8_rows};
use crate::groups::TileTable;
use crate::numeric::ScaleRule;
use crate::runtime::{Cuda, Kernel, MAX_ROWS};

/// What the gate/up GEMM reads.
#[derive(Clone, Copy)]
pub(super) struct Input {
    pub x: Matrix,
    pub x_scales: Option<Scales>,
    /// `[1, rows]`, int32: each row's row of `x`.
    pub gather: Matrix,
}

#[derive(Clone, Copy)]
pub(super) struct Gemms {
    /// Of the input. It does not depend on the gather, and so may run beside the kernel that makes that.
    pub cast: Option<RowCast>,
    /// Writes `[rows, intermediate]`.
    pub gate_up: Gemm,
    /// Writes `[rows, hidden]`, in the same order.
    pub down: Gemm,
}

impl MlpDesc {
    /// The gate/up and the down GEMM of `rows` rows.
    pub fn problems(&self, cuda: &Cuda, rows: usize, allows_small_m: bool) -> [Problem; 2] {
        [&self.gate_up, &self.down].map(|projection| Problem {
            allows_small_m,
            batch_invariant: self.batch_invariant,
            ..Problem::new(projection, self.dtype, rows, cuda.capabilities())
        })
    }

    pub fn plans(&self, cuda: &Cuda, rows: usize, allows_small_m: bool) -> [Plan; 2] {
        self.problems(cuda, rows, allows_small_m).map(|problem| Plan::choose(cuda.info(), cuda.sms, &problem))
    }

    /// Pairs of plans that between them have every plan that these weights can get.
    pub fn all_plans(&self, cuda: &Cuda) -> impl Iterator<Item = [Plan; 2]> {
        let smallest = [(false, 1), (true, 1), (false, Problem::most_uncast(self.experts()))]
            .map(|(batch_invariant, rows)| Self { batch_invariant, ..*self }.plans(cuda, rows, true));
        // Every plan serves some power of two of rows.
        smallest.into_iter().chain((0..=MAX_ROWS.ilog2()).map(|power| self.plans(cuda, 1 << power, false)))
    }
}

impl Gemms {
    pub fn lay_out(
        mlp: &MlpDesc,
        Input { x, x_scales, gather }: Input,
        [(plan, table), (down_plan, down_table)]: [(Plan, TileTable); 2],
        out: Matrix,
        scratch: &mut Scratch,
    ) -> Self {
        let (dtype, rows, width) = (mlp.dtype, gather.cols, mlp.gate_up.width());
        // An epilogue casts only to the order that its own GEMM reads.
        let fused = plan.cast_order().filter(|&order| down_plan.row_order() == Some(order));
        let fp8 = fused.map(|order| fp8_rows(scratch, order, rows, width, false));
        let (activated, scales) =
            fp8.map_or_else(|| (scratch.matrix(dtype, rows, width), None), |(data, scales)| (data, Some(scales)));

        let mut first = GemmDesc { x_scales, gather: Some(gather), ..GemmDesc::new(x, mlp.gate_up) };
        first.epilogue.cast = scales.map(|scales| (scales, ScaleRule::deep_ep(false)));
        let mut second = GemmDesc { x_scales: scales, ..GemmDesc::new(activated, mlp.down) };
        let cast = RowCast::insert(plan.row_order(), dtype, &mut first, scratch);
        let down_cast =
            fused.is_none().then(|| RowCast::insert(down_plan.row_order(), dtype, &mut second, scratch)).flatten();
        let reorder = ReorderParams::insert(&mut first, table, scratch);
        let gate_up = Gemm { reorder, ..Gemm::new(plan, table, first, (activated, dtype)) };
        let reorder = ReorderParams::insert(&mut second, down_table, scratch);
        let down =
            Gemm { cast: down_cast, reorder, second: true, ..Gemm::new(down_plan, down_table, second, (out, dtype)) };
        Self { cast, gate_up, down }
    }

    pub fn sources(&self) -> impl Iterator<Item = Source> + use<> {
        self.gate_up.sources().chain(self.down.sources()).chain(self.cast.map(|_| RowCastKernel.source()))
    }

    /// If either GEMM has yet to be loaded, loads all of `sources`. Left to their launches, they would be compiled one
    /// after another.
    pub fn load(&self, cuda: &Cuda, sources: impl FnOnce() -> Vec<Source>) -> Result<()> {
        let are_loaded = [self.gate_up, self.down].iter().all(|gemm| cuda.loaded(gemm.kernel()).is_some());
        if are_loaded { Ok(()) } else { cuda.load(&sources()) }
    }
}
