//! Decodes a range of a quantised weight's inputs to floats.

pub(crate) mod cpu;
pub(crate) mod cuda;

use super::cast::restore_weight;
use super::format::WeightFormat;
use super::weight::Weight;
use crate::base::{Error, Matrix, Result, TensorMut, require};
use crate::runtime::{Argument, Device, FLOATS, Target, require_matrices};

impl Weight<'_> {
    /// Writes the values of a quantised weight's inputs from `first_input` on to `out`, which is `[.., outputs,
    /// count]`, contiguous and of any float type.
    ///
    /// For a low-bit weight, `first_input` and `count` are multiples of 8. For FP8, the range starts on a multiple of
    /// 128 or lies between two. Each value is one multiplication or fused multiply-add in FP32, rounded to `out`'s
    /// type.
    pub fn dequantize(&self, device: &Device, first_input: usize, out: TensorMut<'_>) -> Result<()> {
        let not_quantised = || Error::Type("`weight` is a plain tensor, but must be low-bit or FP8".into());
        if self.format() == WeightFormat::Plain {
            return Err(not_quantised());
        }
        let (weight, out) = (self.argument(["weight", "weight.scales"], device, out.0.dtype())?, &out.0);
        let ([groups, outputs, inputs], rank) = (require_matrices("weight", self.shape())?, self.shape().len());
        let count = out.shape().last().copied().unwrap_or(0);
        let shape = &[groups, outputs, count][3 - rank..];
        let stored = [weight.packed.or(Some(weight.data)), weight.scales].into_iter().flatten();
        Argument::new("out", out, device, FLOATS)?.shaped(shape, "[.., outputs, count]")?.apart_from(stored)?;
        require!(
            first_input <= inputs && count <= inputs - first_input,
            "`first_input` is {first_input} and `out` has {count} columns, but their sum must be at most the weight's \
             {inputs} inputs"
        );
        if shape.contains(&0) {
            return Ok(());
        }
        require!(out.is_contiguous(), "`out` has strides {:?}, but must be contiguous", out.strides());
        let Some(packing) = self.format().packing() else {
            let scales = weight.fp8_scales()?.ok_or_else(not_quantised)?;
            // SAFETY: the operands were checked against views, which must outlive the device's work.
            return unsafe { restore_weight(device, weight.data.tensor, scales, first_input, out) };
        };
        require!(
            (first_input | count).is_multiple_of(8),
            "`first_input` is {first_input} and `out` has {count} columns, but both must be multiples of 8"
        );
        let (weights, out) = (weight.weights()?, Matrix::dense(out.address, out.dtype(), groups * outputs, count));
        match &device.0 {
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::dequantize(&weights, packing, first_input, &out) },
            Target::Cuda(cuda) => {
                require!(
                    out.is_vector_aligned(),
                    "`out` starts at {:#x}, but on a GPU it must start on a 16-byte boundary",
                    out.address
                );
                // SAFETY: the operands were checked against views, which must outlive the stream's work.
                unsafe { cuda::dequantize(cuda, &weights, first_input, &out) }
            }
        }
    }
}
