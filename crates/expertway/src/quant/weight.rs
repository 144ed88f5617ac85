//! Weights as the caller gives them: a tensor, FP8 values with their scales, or packed low-bit values.

use super::format::{InputFormat, WeightFormat};
use super::formats::fp8::{FP8_STEP, check_block_rows, check_channels};
use super::packed::Packing;
use super::weights::Weights;
use crate::base::{Error, Result, Scales, Tensor, require};
use crate::numeric::{BLOCK, DType};
use crate::runtime::{Argument, Device};

/// The weights of a GEMM. A [`Tensor`] converts to one.
#[derive(Clone, Copy, Debug)]
pub struct Weight<'a> {
    /// For a packed weight, this gives only the shape.
    data: Tensor<'a>,
    scales: Option<Tensor<'a>>,
    packed: Option<Tensor<'a>>,
    format: WeightFormat,
    pub(crate) input_format: Option<InputFormat>,
    /// As in [`Weights`].
    pub(crate) keeps_rows: bool,
}

impl<'a> From<Tensor<'a>> for Weight<'a> {
    fn from(data: Tensor<'a>) -> Self {
        Self { data, scales: None, packed: None, format: WeightFormat::Plain, input_format: None, keeps_rows: false }
    }
}

impl<'a> Weight<'a> {
    /// A weight of any format. `data` and `scales` are as for [`fp8`](Self::fp8) or [`packed`](Self::packed).
    pub fn new(data: Tensor<'a>, scales: Option<Tensor<'a>>, format: WeightFormat) -> Result<Self> {
        match (format, scales) {
            (WeightFormat::Plain, None) => Ok(data.into()),
            (WeightFormat::Fp8 { .. }, Some(_)) => Ok(Self { scales, format, ..data.into() }),
            (WeightFormat::Packed(packing), None) => Self::packed(data, packing),
            (_, None) => Err(Error::Value("`scales` is missing, but an FP8 weight needs them".into())),
            (_, Some(_)) => Err(Error::Value("`scales` is given, but only an FP8 weight has them apart".into())),
        }
    }

    /// E4M3 values, `[.., outputs, inputs]` with contiguous rows, each of which is multiplied by its block's scale.
    ///
    /// `scales` is `f32`, with one for each 128 outputs by 128 inputs. A dimension whose size is 1 is shared. The
    /// inputs are a multiple of 16.
    pub fn fp8(data: Tensor<'a>, scales: Tensor<'a>) -> Self {
        Self { scales: Some(scales), format: WeightFormat::Fp8 { block_rows: BLOCK }, ..data.into() }
    }

    /// Gives each `block_rows` outputs of an FP8 weight, a multiple of 16, a row of scales. With 1, each output has
    /// a single scale.
    #[must_use]
    pub fn block_rows(self, block_rows: usize) -> Self {
        if self.scales.is_some() { Self { format: WeightFormat::Fp8 { block_rows }, ..self } } else { self }
    }

    /// Low-bit matrices that `packing` has packed: `[bytes]` for one, or `[experts, bytes]`.
    pub fn packed(data: Tensor<'a>, packing: Packing) -> Result<Self> {
        let (bytes, Packing { outputs, inputs, .. }) = (packing.bytes(), packing);
        let (found, rank) = (data.shape(), data.shape().len());
        require!(
            data.dtype() == DType::U8 && (1..=2).contains(&rank) && found[rank - 1] == bytes,
            "`data` is {} of shape {found:?}, but must be uint8 of shape [{bytes}] or [experts, {bytes}]",
            data.dtype()
        );
        let shape = &[found[0], outputs, inputs][2 - rank..];
        // SAFETY: every element is the first byte of `data`, and there are none if that has none.
        let shaped = unsafe { Tensor::from_raw(data.memory, data.address, DType::U8, shape, Some(&[0; 3][..=rank])) }?;
        Ok(Self { packed: Some(data), format: WeightFormat::Packed(packing), ..shaped.into() })
    }

    /// How it is stored.
    pub fn format(&self) -> WeightFormat {
        self.format
    }

    /// The shape of the values that it stands for, `[.., outputs, inputs]`.
    pub fn shape(&self) -> &[usize] {
        self.data.shape()
    }

    /// The tensor of a weight that is not quantised.
    pub(crate) fn plain(&self) -> Option<Tensor<'a>> {
        (self.format == WeightFormat::Plain).then_some(self.data)
    }

    /// `names` are those of the values and of their scales. Unquantised values must be of `dtype`.
    pub(crate) fn argument(
        &self,
        [name, scales_name]: [&'static str; 2],
        device: &Device,
        dtype: DType,
    ) -> Result<WeightArgument<'_>> {
        let scales = Argument::optional(scales_name, &self.scales, device, &[DType::F32])?;
        let dtype = if scales.is_some() { DType::F8E4M3 } else { self.packed.map_or(dtype, |_| DType::U8) };
        let data = Argument::new(name, &self.data, device, &[dtype])?;
        let packed = Argument::optional(name, &self.packed, device, &[dtype])?;
        let Self { format, input_format, keeps_rows, .. } = *self;
        Ok(WeightArgument { data, scales, packed, format, input_format, keeps_rows })
    }
}

/// A [`Weight`] whose place and types have been checked.
#[derive(Clone, Copy)]
pub(crate) struct WeightArgument<'t> {
    pub data: Argument<'t>,
    pub scales: Option<Argument<'t>>,
    pub packed: Option<Argument<'t>>,
    format: WeightFormat,
    input_format: Option<InputFormat>,
    keeps_rows: bool,
}

impl WeightArgument<'_> {
    /// The scales, if it is FP8. It must have two or three dimensions.
    pub fn fp8_scales(self) -> Result<Option<Scales>> {
        let (Some(scales), WeightFormat::Fp8 { block_rows }) = (self.scales, self.format) else { return Ok(None) };
        let block_rows =
            check_block_rows(block_rows).map_err(|why| Error::Value(format!("in `{}`, {why}", self.data.name)))?;
        check_channels(scales.name, scales.tensor.shape(), block_rows)?;
        scales.scales(self.data.tensor.shape(), block_rows).map(Some)
    }

    pub fn weights(self) -> Result<Weights> {
        if let Some((bytes, packing)) = self.packed.zip(self.format.packing()) {
            return Ok(Weights { input_format: self.input_format, ..bytes.packed_weights(packing)? });
        }
        let Argument { name, tensor } = self.data;
        require!(
            self.scales.is_none() || tensor.shape().last().is_none_or(|inputs| inputs.is_multiple_of(FP8_STEP)),
            "`{name}` has shape {:?}, but the last dimension of FP8 weights must be a multiple of {FP8_STEP}",
            tensor.shape()
        );
        let weights = self.data.weights()?;
        require!(
            self.scales.is_none() || !weights.transposed,
            "`{name}` has strides {:?}, but the rows of FP8 weights must be contiguous",
            tensor.strides()
        );
        Ok(Weights { keeps_rows: self.keeps_rows, ..weights.with_scales(self.fp8_scales()?) })
    }
}
