//! The gradients of one projection: of its input (dgrad), of its weight (wgrad) and of its bias.

use super::lora::Product;
use super::pointwise::WIDTH_STEP;
use super::recipe::Role;
use super::training::{Held, Training};
use crate::base::{Buffer, Error, Result, Tensor, TensorMut};
use crate::gemm::{GemmCall, Invariance, Operand};
use crate::numeric::{BLOCK, DType};
use crate::quant::weight::Weight;

const MOST_DECODED_BYTES: usize = 256 << 20;

/// How the rows of a GEMM come from an operand.
#[derive(Clone, Copy)]
pub(super) struct Grouping<'a> {
    /// Each group's number of rows. Without them there is one group.
    counts: Option<Tensor<'a>>,
    gather: Option<Tensor<'a>>,
}

impl<'a> Grouping<'a> {
    pub fn new(counts: Option<Tensor<'a>>) -> Self {
        Self { counts, gather: None }
    }

    /// # Safety
    /// For each row that a group owns, `gather` must name a row of every operand that this is used with.
    pub unsafe fn gathered(self, gather: Tensor<'a>) -> Self {
        Self { gather: Some(gather), ..self }
    }
}

/// An operand of a wgrad, which sums down its columns.
pub(super) struct Columns<'a>(Held<'a>, Grouping<'a>);

impl Columns<'_> {
    fn operand(&self) -> Operand<'_> {
        Operand { gather: self.1.gather, ..self.0.operand() }
    }
}

/// The weight `w`, if its gradient is `wanted`.
pub(super) fn trained<'a>(name: &str, w: &Weight<'a>, wanted: bool) -> Result<Option<Tensor<'a>>> {
    let frozen = || Error::Type(format!("the gradient of `{name}` is wanted, but a quantised weight has none"));
    wanted.then(|| w.plain().ok_or_else(frozen)).transpose()
}

impl Training<'_> {
    /// `x` as the rows of a dgrad and as an operand of a wgrad, as far as each is `wanted`. A cast makes both in one read.
    pub(super) fn cast_both_ways<'x>(
        &self,
        role: Role,
        x: Held<'x>,
        grouping: Grouping<'x>,
        wanted: [bool; 2],
    ) -> Result<(Option<Held<'x>>, Option<Columns<'x>>)> {
        let Some(recipe) = self.activation_recipe() else {
            return Ok((wanted[0].then(|| x.clone()), wanted[1].then_some(Columns(x, grouping))));
        };
        let casts =
            self.pass.cast(recipe.cast(role, x.operand().data).of_rows(grouping.gather, grouping.counts), wanted)?;
        let [rows, columns] = casts.map(|coded| coded.map(|coded| Held::Fp8(coded.into())));
        // The cast has done any gathering.
        Ok((rows, columns.map(|columns| Columns(columns, Grouping::new(grouping.counts)))))
    }

    /// `x` as an operand of a wgrad.
    pub(super) fn cast_columnwise<'x>(&self, role: Role, x: Held<'x>, grouping: Grouping<'x>) -> Result<Columns<'x>> {
        Ok(self.cast_both_ways(role, x, grouping, [false, true])?.1.expect("the columns were wanted"))
    }

    /// For each group, the sum over its rows of the outer product of `grads` and `inputs`, stored as `w` is.
    pub(super) fn wgrad(&self, grads: &Columns<'_>, inputs: &Columns<'_>, w: Tensor<'_>) -> Result<Buffer> {
        let (mut out, counts) = (self.pass.empty_like(w)?, grads.1.counts);
        let mut padded = padded_shape(w).map(|shape| self.pass.empty(w.dtype(), &shape)).transpose()?;
        let first = padded.as_mut().unwrap_or(&mut out).tensor_mut();
        // SAFETY: a grouping vouches for its gather.
        unsafe { self.pass.wgrad(grads.operand(), inputs.operand(), counts, first) }?;
        padded.map_or(Ok(()), |padded| self.pass.add(padded.tensor(), None, out.tensor_mut()))?;
        Ok(out)
    }

    /// `grads * w`, plus any low-rank `product`. The columns of `grads` are padded with zeros to a multiple of 8.
    pub(super) fn dgrad(
        &self,
        role: Role,
        grads: Held<'_>,
        grouping: Grouping<'_>,
        (w, product): (Weight<'_>, Option<&Product<'_>>),
        dtype: DType,
    ) -> Result<Buffer> {
        let (rows, last) = (Operand { gather: grouping.gather, ..grads.operand() }, w.shape().len() - 1);
        let (mut shape, inputs) = (w.shape().to_vec(), w.shape()[last]);
        let result = self.pass.empty(dtype, &[rows.rows(), inputs])?;
        let multiply = |part: Tensor<'_>, first_input| {
            let out = TensorMut(result.tensor().narrow(1, first_input, part.shape()[last]));
            let low_rank = product.map(Product::operands);
            let low_rank = low_rank.map(|[shrunk, factor]| [shrunk, factor.narrow(1, first_input, part.shape()[last])]);
            let padded = padded_shape(part).map(|shape| self.pass.copy(part, dtype, &shape)).transpose()?;
            self.with_weight(role, padded.as_ref().map_or(part, Buffer::tensor).transposed().into(), |w| {
                let call = GemmCall {
                    counts: grouping.counts,
                    low_rank,
                    dtype,
                    invariance: Invariance::SpareRows,
                    ..GemmCall::new(rows, w)
                };
                // SAFETY: a grouping vouches for its gather, and nothing but the result is written.
                unsafe { self.pass.gemm_into(call, out) }
            })
        };
        if let Some(plain) = w.plain() {
            multiply(plain, 0)?;
            return Ok(result);
        }
        let step = decoded_inputs(inputs, shape[..last].iter().product::<usize>() * dtype.bytes());
        for first_input in (0..inputs).step_by(step) {
            shape[last] = step.min(inputs - first_input);
            let mut part = self.pass.empty(dtype, &shape)?;
            w.dequantize(self.pass.device, first_input, part.tensor_mut())?;
            multiply(part.tensor(), first_input)?;
        }
        Ok(result)
    }

    /// The sum of each group's rows of `grads`, each times the sum of its `factors`, which are by default ones.
    pub(super) fn bias_gradient(
        &self,
        grads: Tensor<'_>,
        grouping: Grouping<'_>,
        factors: Option<Buffer>,
        bias: Tensor<'_>,
    ) -> Result<Buffer> {
        let (pass, dtype, rows) = (self.pass, grads.dtype(), Operand { gather: grouping.gather, ..grads.into() });
        let factors = factors.map_or_else(|| pass.row_factors(rows.rows(), dtype, None), Ok)?;
        let (rank, mut out) = (bias.shape().len(), pass.empty(bias.dtype(), bias.shape())?);
        let mut sums = pass.empty(dtype, &[&bias.shape()[..rank - 1], &[grads.shape()[1], WIDTH_STEP]].concat())?;
        // SAFETY: a grouping vouches for its gather.
        unsafe { pass.wgrad(rows, factors.tensor().into(), grouping.counts, sums.tensor_mut()) }?;
        pass.add(sums.tensor().select(rank, 0), Some(sums.tensor().select(rank, 1)), out.tensor_mut())?;
        Ok(out)
    }
}

/// The shape of `w` with its outputs raised to a multiple of 8, unless they are one.
fn padded_shape(w: Tensor<'_>) -> Option<Vec<usize>> {
    let (mut shape, outputs) = (w.shape().to_vec(), w.shape().len() - 2);
    shape[outputs] = shape[outputs].next_multiple_of(WIDTH_STEP);
    (shape != w.shape()).then_some(shape)
}

/// How many of a quantised weight's inputs a dgrad decodes at a time: at most a quarter, within a limit in bytes. A range
/// holds whole blocks of FP8 scales, or lies inside one.
fn decoded_inputs(inputs: usize, input_bytes: usize) -> usize {
    let most = (inputs / 4).min(MOST_DECODED_BYTES / input_bytes.max(1)).max(WIDTH_STEP);
    if most >= BLOCK { most - most % BLOCK } else { 1 << most.ilog2() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dgrad_decodes_a_bounded_range_of_inputs() {
        let ranges = [(16, 96), (272, 96), (1096, 96), (7168, 2 << 20), (7168, 3 << 20), (7168, 1 << 30)];
        assert_eq!(ranges.map(|(inputs, bytes)| decoded_inputs(inputs, bytes)), [8, 64, 256, 128, 64, 8]);
    }
}
