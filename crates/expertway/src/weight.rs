//! Weights as the caller gives them: a tensor, or FP8 values with their scales.

use crate::{
    device::Device,
    error::{Result, require},
    format::fp8::BLOCK,
    operand::{Argument, Weights},
    tensor::{DType, Tensor},
};

/// An FP8 row starts on a 16-byte boundary, and the 16 outputs of a warp share a scale.
pub(crate) const FP8_STEP: usize = 16;

/// The weights of a product. A [`Tensor`] converts to one.
#[derive(Clone, Copy, Debug)]
pub struct Weight<'a> {
    data: Tensor<'a>,
    scales: Option<Tensor<'a>>,
    block_rows: usize,
}

impl<'a> From<Tensor<'a>> for Weight<'a> {
    fn from(data: Tensor<'a>) -> Self {
        Self { data, scales: None, block_rows: BLOCK }
    }
}

impl<'a> Weight<'a> {
    /// E4M3 values, `[.., outputs, inputs]` with contiguous rows, each of which is multiplied by its block's scale.
    ///
    /// `scales` is `f32`, with one for each 128 outputs by 128 inputs. A dimension whose size is 1 is shared. The inputs
    /// are a multiple of 16.
    pub fn fp8(data: Tensor<'a>, scales: Tensor<'a>) -> Self {
        Self { scales: Some(scales), ..data.into() }
    }

    /// Gives each `block_rows` outputs, a multiple of 16, a row of scales.
    #[must_use]
    pub fn block_rows(self, block_rows: usize) -> Self {
        Self { block_rows, ..self }
    }

    /// `names` are those of the values and of their scales. Unquantised values must be of `dtype`.
    pub(crate) fn argument(
        &self,
        [name, scales_name]: [&'static str; 2],
        device: &Device,
        dtype: DType,
    ) -> Result<WeightArgument<'_>> {
        let scales = Argument::optional(scales_name, &self.scales, device, &[DType::F32])?;
        let data = Argument::new(name, &self.data, device, &[if scales.is_some() { DType::F8E4M3 } else { dtype }])?;
        Ok(WeightArgument { name, data, scales, weight: self })
    }
}

/// A [`Weight`] whose place and types have been checked.
#[derive(Clone, Copy)]
pub(crate) struct WeightArgument<'t> {
    name: &'static str,
    pub data: Argument<'t>,
    pub scales: Option<Argument<'t>>,
    weight: &'t Weight<'t>,
}

impl WeightArgument<'_> {
    pub fn weights(self) -> Result<Weights> {
        let (name, &Weight { data, block_rows, .. }) = (self.name, self.weight);
        let Some(scales) = self.scales else { return self.data.weights() };
        require!(
            data.shape().last().is_none_or(|inputs| inputs.is_multiple_of(FP8_STEP)),
            "`{name}` has shape {:?}, but the last dimension of FP8 weights must be a multiple of {FP8_STEP}",
            data.shape()
        );
        let weights = self.data.weights()?;
        require!(
            !weights.transposed,
            "`{name}` has strides {:?}, but the rows of FP8 weights must be contiguous",
            data.strides()
        );
        require!(
            block_rows > 0 && (block_rows.is_multiple_of(FP8_STEP) || block_rows >= weights.outputs),
            "`block_rows` of `{name}` is {block_rows}, but must be a multiple of {FP8_STEP}"
        );
        Ok(Weights { scales: Some(scales.scales(data.shape(), block_rows)?), ..weights })
    }
}
