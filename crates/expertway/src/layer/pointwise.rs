//! The small steps of training that take a thread for each element. `pointwise.cu` is the same on a GPU.
//!
//! They trust the types and shapes of their arguments, which the layer has checked.

use crate::base::{Buffer, Result, Strided, Tensor, TensorMut};
use crate::numeric::{DTYPE_CODES, DType, narrow, widen};
use crate::params::{PointwiseParams, PointwiseStep};
use crate::runtime::{Grid, Pass, Target, kernel};

/// GEMMs take widths in steps of this many elements.
pub(super) const WIDTH_STEP: usize = 8;
const THREADS: u32 = 256;
const BLOCKS_PER_SM: u32 = 32;

impl Pass<'_> {
    /// `a + b`, rounded to `out`. Elements beyond an operand's shape count as zeros, and those beyond `out`'s are dropped.
    pub(super) fn add(self, a: Tensor<'_>, b: Option<Tensor<'_>>, out: TensorMut<'_>) -> Result<()> {
        self.pointwise(PointwiseStep::Add, out.0, [Some(a), b, None], out)
    }

    /// A row-major copy of `x`, padded with zeros or cut to `shape`.
    pub(super) fn copy(self, x: Tensor<'_>, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        let mut out = self.empty(dtype, shape)?;
        self.add(x, None, out.tensor_mut()).map(|()| out)
    }

    /// For each slot, its element of `values`, plus the column of its token's row of `table` that its id names, if any.
    pub(super) fn add_gathered(
        self,
        values: Tensor<'_>,
        table: Tensor<'_>,
        ids: Tensor<'_>,
        dtype: DType,
    ) -> Result<Buffer> {
        let mut out = self.empty(dtype, values.shape())?;
        self.pointwise(PointwiseStep::AddGathered, values, [Some(values), Some(table), Some(ids)], out.tensor_mut())
            .map(|()| out)
    }

    /// `[rows, 8]`: each used row's routing weight rounded to `dtype`, then what that rounding lost, then zeros.
    /// `slots` is the routing weights and `row_of_slot`. Without it, every row's weight is 1.
    pub(super) fn row_factors(self, rows: usize, dtype: DType, slots: Option<[Tensor<'_>; 2]>) -> Result<Buffer> {
        let out = self.empty(dtype, &[rows, WIDTH_STEP])?;
        let domain = slots.map_or(out.tensor().narrow(1, 0, 1), |[weights, _]| weights);
        let inputs = [slots.map(|[weights, _]| weights), None, slots.map(|[_, row_of_slot]| row_of_slot)];
        self.pointwise(PointwiseStep::RowFactors, domain, inputs, TensorMut(out.tensor()))?;
        Ok(out)
    }

    /// `[rows]`, float32: each used row's routing weight.
    pub(super) fn row_weights(self, rows: usize, topk_weights: Tensor<'_>, row_of_slot: Tensor<'_>) -> Result<Buffer> {
        let mut out = self.empty(DType::F32, &[rows])?;
        let inputs = [Some(topk_weights), None, Some(row_of_slot)];
        self.pointwise(PointwiseStep::RowWeights, topk_weights, inputs, out.tensor_mut()).map(|()| out)
    }

    /// For each slot, the sum of its row of `values`, in float32. An unused slot gets 0.
    pub(super) fn slot_sums(self, values: Tensor<'_>, row_of_slot: Tensor<'_>) -> Result<Buffer> {
        let mut out = self.empty(DType::F32, row_of_slot.shape())?;
        let inputs = [Some(values), None, Some(row_of_slot)];
        self.pointwise(PointwiseStep::SlotSums, row_of_slot, inputs, out.tensor_mut()).map(|()| out)
    }

    /// `[tokens]`: each token's own index, or -1 if none of its slots is used.
    pub(super) fn used_tokens(self, row_of_slot: Tensor<'_>) -> Result<Buffer> {
        let mut out = self.empty(DType::I32, &row_of_slot.shape()[..1])?;
        let view = out.tensor_mut();
        self.pointwise(PointwiseStep::UsedTokens, view.0, [None, None, Some(row_of_slot)], view)?;
        Ok(out)
    }

    /// Runs `step` once for each element of `domain`, of which only the shape matters.
    fn pointwise(
        self,
        step: PointwiseStep,
        domain: Tensor<'_>,
        inputs: [Option<Tensor<'_>>; 3],
        out: TensorMut<'_>,
    ) -> Result<()> {
        let ([a, b, indices], domain) =
            (inputs.map(|input| input.map(Strided::from).unwrap_or_default()), Strided::from(domain).shape);
        let params = PointwiseParams { a, b, indices, out: out.0.into(), domain, step: step as u32 };
        let elements: u64 = domain.iter().copied().map(u64::from).product();
        match &self.device.0 {
            _ if elements == 0 => Ok(()),
            Target::Cpu => {
                let [matrices, rows, cols] = domain.map(i64::from);
                for (i, j) in (0..matrices).flat_map(|i| (0..rows).map(move |j| (i, j))) {
                    // SAFETY: the operands are views of host memory that are borrowed for this call.
                    (0..cols).for_each(|k| unsafe { params.compute_element(step, [i, j, k]) });
                }
                Ok(())
            }
            Target::Cuda(cuda) => {
                let blocks = elements.div_ceil(THREADS.into()).min((cuda.sms * BLOCKS_PER_SM).into()) as u32;
                // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
                unsafe { cuda.launch(PointwiseKernel, Grid { blocks, smem_bytes: 0 }, &params) }
            }
        }
    }
}

impl PointwiseParams {
    /// # Safety
    /// The operands must be valid host memory, of the types that `step` takes.
    unsafe fn compute_element(&self, step: PointwiseStep, at @ [_, j, k]: [i64; 3]) {
        let Self { a, b, indices, out, .. } = self;
        // SAFETY: by this function's contract, and `element` gives only what lies within an operand.
        unsafe {
            let real = |operand: &Strided, at| {
                let mut value = [0.0];
                operand.element(at).inspect(|element| element.read_floats(0, 0, &mut value)).map(|_| value[0])
            };
            let index = |at| indices.element(at).map(|element| element.index(0, 0));
            let store = |at, value: f32| out.element(at).into_iter().for_each(|out| out.write_floats(0, 0, &[value]));
            match step {
                PointwiseStep::Add => store(at, real(a, at).unwrap_or(0.0) + real(b, at).unwrap_or(-0.0)),
                PointwiseStep::AddGathered => {
                    store(at, real(a, at).unwrap_or(0.0) + index(at).and_then(|id| real(b, [0, j, id])).unwrap_or(0.0));
                }
                PointwiseStep::RowFactors => {
                    let (weight, row, dtype) =
                        (real(a, at).unwrap_or(1.0), index(at).unwrap_or(j), DTYPE_CODES[out.dtype as usize]);
                    let factors =
                        [weight, weight - widen(narrow(weight, dtype), dtype)].into_iter().chain([0.0; WIDTH_STEP - 2]);
                    (0..).zip(factors).for_each(|(col, factor)| store([0, row, col], factor));
                }
                PointwiseStep::RowWeights => store([0, 0, index(at).unwrap_or(-1)], real(a, at).unwrap_or(0.0)),
                PointwiseStep::SlotSums => {
                    let row = index(at).unwrap_or(-1);
                    store(at, (0..).map_while(|col| real(a, [0, row, col])).fold(0.0, |sum, value| sum + value));
                }
                PointwiseStep::UsedTokens => {
                    let used = (0..).map_while(|slot| index([0, k, slot])).any(|row| row >= 0);
                    out.element(at).into_iter().for_each(|out| out.set_index(0, 0, if used { k as i32 } else { -1 }));
                }
            }
        }
    }
}

kernel!(PointwiseKernel for PointwiseParams => ("layer/pointwise.cu", "pointwise", THREADS), pdl: false);
