//! Weights as the caller gives them: a tensor, FP8 values with their scales, or packed low-bit values.

use crate::{
    base::{
        error::{Error, Result, require},
        matrix::Matrix,
        tensor::{Tensor, TensorMut},
    },
    numeric::{dtype::DType, fp8::BLOCK},
    quant::{
        packed::{self, Packing},
        weights::Weights,
    },
    runtime::{
        argument::{Argument, FLOATS},
        device::{Device, Target},
    },
};

/// An FP8 row starts on a 16-byte boundary, and the 16 outputs of a warp share a scale.
pub(crate) const FP8_STEP: usize = 16;

/// The weights of a product. A [`Tensor`] converts to one.
#[derive(Clone, Copy, Debug)]
pub struct Weight<'a> {
    /// For a packed weight, this gives only the shape.
    data: Tensor<'a>,
    scales: Option<Tensor<'a>>,
    block_rows: usize,
    packed: Option<(Tensor<'a>, Packing)>,
}

impl<'a> From<Tensor<'a>> for Weight<'a> {
    fn from(data: Tensor<'a>) -> Self {
        Self { data, scales: None, block_rows: BLOCK, packed: None }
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
        Ok(Self { packed: Some((data, packing)), ..shaped.into() })
    }

    /// Writes the values of a low-bit weight's inputs from `first_input` on to `out`, which is `[.., outputs, count]`,
    /// contiguous and of any float type. `first_input` and `count` are multiples of 8.
    ///
    /// Each value is one fused multiply-add in FP32, rounded to `out`'s type.
    pub fn dequantize(&self, device: &Device, first_input: usize, out: TensorMut<'_>) -> Result<()> {
        let weight = self.argument(["weight", "weight.scales"], device, self.data.dtype())?;
        let Some((_, packing)) = self.packed else {
            return Err(Error::Type(format!("`weight` is {}, but must be low-bit", weight.kind())));
        };
        let (weights, out, inputs) = (weight.weights()?, &out.0, packing.inputs);
        let (mut shape, count) = (self.data.shape().to_vec(), out.shape().last().copied().unwrap_or(0));
        shape.pop();
        shape.push(count);
        Argument::new("out", out, device, FLOATS)?.shaped(&shape, "[.., outputs, count]")?.apart_from(weight.packed)?;
        require!(
            (first_input | count).is_multiple_of(8) && first_input <= inputs && count <= inputs - first_input,
            "`first_input` is {first_input} and `out` has {count} columns, but both must be multiples of 8, with a sum \
             of at most the weight's {inputs} inputs"
        );
        if count == 0 || weights.groups == 0 {
            return Ok(());
        }
        let (rows, dense) = (weights.groups * weights.outputs, &[weights.outputs * count, count, 1][3 - shape.len()..]);
        require!(
            shape.iter().zip(dense).zip(out.strides()).all(|((&size, dense), stride)| size == 1 || dense == stride),
            "`out` has strides {:?}, but must be contiguous",
            out.strides()
        );
        let out = Matrix { address: out.address, dtype: out.dtype(), rows, cols: count, row_stride: count };
        match &device.0 {
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { packed::cpu::dequantize(&weights, packing, first_input, &out) },
            Target::Cuda(cuda) => {
                require!(
                    out.is_vector_aligned(),
                    "`out` starts at {:#x}, but on a GPU it must start on a 16-byte boundary",
                    out.address
                );
                // SAFETY: the operands were checked against views, which must outlive the stream's work.
                unsafe { packed::cuda::dequantize(cuda, &weights, first_input, &out) }
            }
        }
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
        let packed = self.packed.as_ref().map(|(bytes, _)| Argument::new(name, bytes, device, &[dtype])).transpose()?;
        Ok(WeightArgument { name, data, scales, packed, weight: self })
    }
}

/// A [`Weight`] whose place and types have been checked.
#[derive(Clone, Copy)]
pub(crate) struct WeightArgument<'t> {
    name: &'static str,
    pub data: Argument<'t>,
    pub scales: Option<Argument<'t>>,
    pub packed: Option<Argument<'t>>,
    weight: &'t Weight<'t>,
}

impl WeightArgument<'_> {
    /// How errors name the way it is stored.
    pub fn kind(&self) -> &'static str {
        self.scales.map(|_| "FP8").or(self.packed.map(|_| "low-bit")).unwrap_or("a plain tensor")
    }

    pub fn weights(self) -> Result<Weights> {
        let (name, &Weight { data, block_rows, packed, .. }) = (self.name, self.weight);
        if let Some((bytes, (_, packing))) = self.packed.zip(packed) {
            return bytes.packed_weights(packing);
        }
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
