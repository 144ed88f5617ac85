//! The gradients of one projection: of its input (dgrad), of its weight (wgrad) and of its bias.

use super::lora::Product;
use super::pointwise::WIDTH_STEP;
use super::recipe::Role;
use super::training::{Held, Training};
use crate::base::{Buffer, Error, Result, Tensor, TensorMut};
use crate::gemm::{GemmCall, Invariance, Launcher, Operand};
use crate::numeric::{BLOCK, DType};
use crate::quant::cast::{Coded, require_distinct};
use crate::quant::weight::Weight;
use crate::runtime::Argument;

const MOST_DECODED_BYTES: usize = 256 << 20;
const TILE_OUTPUTS: usize = 2 * BLOCK;

/// How the rows of a GEMM come from an operand.
#[derive(Clone, Copy)]
pub(super) struct Grouping<'a> {
    /// Each group's number of rows. Without them there is one group.
    counts: Option<Tensor<'a>>,
    gather: Option<Tensor<'a>>,
    launcher: Launcher<'a>,
}

impl<'a> Grouping<'a> {
    pub fn new(counts: Option<Tensor<'a>>) -> Self {
        Self { counts, gather: None, launcher: Launcher::default() }
    }

    /// The same, with what queues its dgrads.
    pub fn launched_by(self, launcher: Launcher<'a>) -> Self {
        Self { launcher, ..self }
    }

    /// # Safety
    /// For each row that a group owns, `gather` must name a row of every operand that this is used with.
    pub unsafe fn gathered(self, gather: Tensor<'a>) -> Self {
        Self { gather: Some(gather), ..self }
    }

    /// `rows` as a GEMM reads them.
    pub fn operand(&self, rows: Operand<'a>) -> Operand<'a> {
        Operand { gather: self.gather, ..rows }
    }

    /// The GEMM of a dgrad, whose weight `w` has been transposed.
    pub fn dgrad(
        &self,
        grads: Operand<'a>,
        (w, product): (Weight<'a>, Option<&'a Product<'a>>),
        dtype: DType,
    ) -> GemmCall<'a> {
        let (counts, low_rank) = (self.counts, product.map(Product::operands));
        GemmCall {
            counts,
            low_rank,
            dtype,
            invariance: Invariance::SpareRows,
            launcher: self.launcher,
            ..GemmCall::new(self.operand(grads), w)
        }
    }
}

/// An operand of a wgrad, which sums down its columns.
pub(super) struct Columns<'a>(Held<'a>, Grouping<'a>);

impl<'a> Columns<'a> {
    /// A cast has done any gathering.
    pub fn cast(coded: Coded<Buffer>, grouping: Grouping<'a>) -> Self {
        Self(Held::Fp8(coded.into()), Grouping::new(grouping.counts))
    }

    fn operand(&self) -> Operand<'_> {
        self.1.operand(self.0.operand())
    }
}

/// A weight whose gradient is wanted, and any `main_grad` that it is added to.
pub(super) struct Trained<'a>(Tensor<'a>, Option<TensorMut<'a>>);

impl Training<'_> {
    /// `None` unless the gradient of `w` is `wanted`.
    pub(super) fn trained<'a>(
        &self,
        [name, main_name]: [&'static str; 2],
        w: &Weight<'a>,
        wanted: bool,
        main_grad: Option<TensorMut<'a>>,
    ) -> Result<Option<Trained<'a>>> {
        let frozen = || Error::Type(format!("the gradient of `{name}` is wanted, but a quantised weight has none"));
        let Some(w) = wanted.then(|| w.plain().ok_or_else(frozen)).transpose()? else { return Ok(None) };
        if let Some(TensorMut(main_grad)) = &main_grad {
            let given = Argument::new(main_name, main_grad, self.pass.device, &[DType::F32])?;
            given.shaped(w.shape(), "the shape of its weight")?.weights()?;
            require_distinct(main_name, main_grad)?;
        }
        Ok(Some(Trained(w, main_grad)))
    }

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
        let [rows, columns] =
            self.pass.cast(recipe.cast(role, x.operand().data).of_rows(grouping.gather, grouping.counts), wanted)?;
        Ok((rows.map(|rows| Held::Fp8(rows.into())), columns.map(|columns| Columns::cast(columns, grouping))))
    }

    /// `x` as an operand of a wgrad.
    pub(super) fn cast_columnwise<'x>(&self, role: Role, x: Held<'x>, grouping: Grouping<'x>) -> Result<Columns<'x>> {
        Ok(self.cast_both_ways(role, x, grouping, [false, true])?.1.expect("the columns were wanted"))
    }

    /// For each group, the sum over its rows of the outer product of `grads` and `inputs`. It is added to any `main_grad`,
    /// and otherwise returned, stored as the weight is.
    pub(super) fn wgrad(
        &self,
        grads: &Columns<'_>,
        inputs: &Columns<'_>,
        Trained(w, main_grad): Trained<'_>,
    ) -> Result<Option<Buffer>> {
        let own = main_grad.is_none().then(|| self.pass.empty_like(w)).transpose()?;
        let out = main_grad.map(|main_grad| main_grad.0).or(own.as_ref().map(Buffer::tensor)).expect("there is one");
        let padded = padded_shape(w).map(|shape| self.pass.copy(out, out.dtype(), &shape)).transpose()?;
        let first = TensorMut(padded.as_ref().map_or(out, Buffer::tensor));
        // SAFETY: a grouping vouches for its gather.
        unsafe { self.pass.wgrad(grads.operand(), inputs.operand(), grads.1.counts, first, own.is_none()) }?;
        padded.map_or(Ok(()), |padded| self.pass.add(padded.tensor(), None, TensorMut(out)))?;
        Ok(own)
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
        let (rows, last) = (grouping.operand(grads.operand()), w.shape().len() - 1);
        let (mut shape, inputs) = (w.shape().to_vec(), w.shape()[last]);
        let result = self.pass.empty(dtype, &[rows.rows(), inputs])?;
        let multiply = |part: Tensor<'_>, first_input| {
            let out = TensorMut(result.tensor().narrow(1, first_input, part.shape()[last]));
            let padded = padded_shape(part).map(|shape| self.pass.copy(part, dtype, &shape)).transpose()?;
            self.with_weight(role, (padded.as_ref().map_or(part, Buffer::tensor).into(), true), |w| {
                let mut call = grouping.dgrad(grads.operand(), (w, product), dtype);
                call.low_rank =
                    call.low_rank.map(|[shrunk, factor]| [shrunk, factor.narrow(1, first_input, part.shape()[last])]);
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
        let (pass, dtype, rows) = (self.pass, grads.dtype(), grouping.operand(grads.into()));
        let factors = factors.map_or_else(|| pass.row_factors(rows.rows(), dtype, None), Ok)?;
        let (rank, mut out) = (bias.shape().len(), pass.empty(bias.dtype(), bias.shape())?);
        let mut sums = pass.empty(dtype, &[&bias.shape()[..rank - 1], &[grads.shape()[1], WIDTH_STEP]].concat())?;
        // SAFETY: a grouping vouches for its gather.
        unsafe { pass.wgrad(rows, factors.tensor().into(), grouping.counts, sums.tensor_mut(), false) }?;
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

/// How many of a quantised weight's inputs a dgrad decodes at a time: at most a third, within a limit in bytes. A range
/// holds whole tiles of the GEMM, and so whole blocks of FP8 scales, or lies inside one.
fn decoded_inputs(inputs: usize, input_bytes: usize) -> usize {
    let most = (inputs / 3).min(MOST_DECODED_BYTES / input_bytes.max(1)).max(WIDTH_STEP);
    if most >= TILE_OUTPUTS { most - most % TILE_OUTPUTS } else { 1 << most.ilog2() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dgrad_decodes_a_bounded_range_of_inputs() {
        let ranges = [(16, 96), (272, 96), (768, 96), (2048, 96), (7168, 2 << 20), (7168, 3 << 20), (7168, 1 << 30)];
        assert_eq!(ranges.map(|(inputs, bytes)| decoded_inputs(inputs, bytes)), [8, 64, 256, 512, 128, 64, 8]);
    }
}
