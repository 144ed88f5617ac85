//! The activation's gradient as a part of another kernel, on Hopper. Both have the bits of the separate steps.
//!
//! They trust the types and shapes of their arguments, which the layer has checked.

use crate::base::{Activation, Buffer, Matrix, Result, Scratch, Tensor};
use crate::gemm::GemmCall;
use crate::groups::{TileTable, from_counts};
use crate::numeric::{BLOCK, DType};
use crate::params::{CastingGradientParams, RowGradientParams};
use crate::quant::cast::{Cast, Coded};
use crate::runtime::{Cuda, Grid, Half, Pass, half_kernel};

half_kernel!(
    CastingGradientKernel for CastingGradientParams
        => ("layer/activation_gradient/casting.cu", "casting_activation_gradient", 256), least_blocks: 2
);

/// As an [`ActivationGradient`](super::ActivationGradient), without its `grads`.
#[derive(Clone, Copy)]
pub(in crate::layer) struct Fused<'a> {
    pub pass: Pass<'a>,
    pub pre_activation: Tensor<'a>,
    pub row_of_slot: Tensor<'a>,
    pub topk_weights: Tensor<'a>,
    pub activation: Activation,
    pub interleaved: bool,
}

/// The gradient of the pre-activation by rows and by columns, and the weighted activation by columns.
pub(in crate::layer) type Casts = [Option<Coded<Buffer>>; 3];

impl Fused<'_> {
    /// The rows, and the activations in one.
    fn sizes(&self) -> [usize; 2] {
        [self.pre_activation.shape()[0], self.pre_activation.shape()[1] / 2]
    }

    fn gpu(&self) -> Option<&Cuda> {
        let has_code = self.activation.is_gated() && self.activation.is_common();
        self.pass.device.gpu().filter(|_| has_code && self.sizes()[0] > 0)
    }

    /// Runs a kernel that takes rows, and returns the gradient of the routing weights.
    fn by_rows(&self, run: impl FnOnce(RowGradientParams) -> Result<()>) -> Result<Buffer> {
        let (pass, [rows, width]) = (self.pass, self.sizes());
        let row_weights = pass.row_weights(rows, self.topk_weights, self.row_of_slot)?;
        let partial_sums = pass.empty(DType::F32, &[rows, width.div_ceil(BLOCK)])?;
        run(RowGradientParams {
            pre_activation: self.pre_activation.address as u64,
            pre_activation_grads: 0,
            row_weights: row_weights.tensor().address as u64,
            partial_sums: partial_sums.tensor().address as u64,
            interleaved: self.interleaved.into(),
        })?;
        pass.slot_sums(partial_sums.tensor(), self.row_of_slot)
    }

    /// The results of [`Pass::activation_gradient`] from the epilogue of `dgrad`, if its kernel can give them.
    ///
    /// # Safety
    /// As for [`GemmCall::run`].
    pub unsafe fn in_dgrad(&self, dgrad: GemmCall<'_>) -> Result<Option<[Buffer; 3]>> {
        let (pass, dtype) = (self.pass, self.pre_activation.dtype());
        let Some(gpu) = self.gpu() else { return Ok(None) };
        let Some(gemm) = dgrad.differentiating(pass.device, gpu)? else { return Ok(None) };
        let (grads, weighted) = (pass.empty(dtype, self.pre_activation.shape())?, pass.empty(dtype, &self.sizes())?);
        let topk_weight_grads = self.by_rows(|params| {
            let params = RowGradientParams { pre_activation_grads: grads.tensor().address as u64, ..params };
            // SAFETY: the caller's promise, and all that is written is this step's own.
            pass.with_scratch(gemm.scratch_bytes(), |scratch| unsafe {
                gemm.run((self.activation, params), &weighted.matrix(), scratch.0.address)
            })
        })?;
        Ok(Some([grads, weighted, topk_weight_grads]))
    }

    /// Whether [`with_casts`](Self::with_casts) has a kernel for this activation.
    pub fn can_cast(&self) -> bool {
        self.gpu().is_some() && !self.interleaved && self.sizes()[1].is_multiple_of(BLOCK)
    }

    /// The casts that are `wanted`, and the gradient of the routing weights. `wide` is the block recipe's cast of the
    /// pre-activation's gradient, but reads the pre-activation. `narrow` is that of the weighted activation, but reads
    /// the activation's gradient.
    pub fn with_casts(
        &self,
        [wide, narrow]: [Cast<'_>; 2],
        counts: Tensor<'_>,
        wanted: [bool; 3],
    ) -> Result<(Casts, Buffer)> {
        let (pass, gpu, [rows, _]) = (self.pass, self.gpu().expect("it can cast"), self.sizes());
        let counts = Matrix::dense(counts.address, counts.dtype(), 1, counts.shape()[0]);
        let reserve = |scratch: &mut Scratch| TileTable::reserve(scratch, BLOCK as u32, rows, counts.cols);
        let scratch = pass.empty(DType::U8, &[Scratch::measure(reserve)])?;
        let table = reserve(&mut Scratch::at(scratch.tensor().address));
        let ([by_rows, by_columns], wide) = pass.cast_elsewhere(wide, [wanted[0], wanted[1]], table)?;
        let ([_, weighted], narrow) = pass.cast_elsewhere(narrow, [false, wanted[2]], table)?;
        let topk_weight_grads = self.by_rows(|gradient| {
            let params = CastingGradientParams { wide, narrow, gradient, activation: self.activation.into() };
            let kernel = CastingGradientKernel(Half::of(self.pre_activation.dtype()));
            // SAFETY: GPU memory that was given or allocated stays valid until the stream is done with it.
            unsafe {
                from_counts(gpu, &counts, rows, table, None)?;
                gpu.launch(kernel, Grid { blocks: narrow.tiles, smem_bytes: 0 }, &params)
            }
        })?;
        Ok(([by_rows, by_columns, weighted], topk_weight_grads))
    }
}
