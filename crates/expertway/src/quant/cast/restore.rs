//! The inverse of a cast.

use super::format::{Block, Format};
use super::operands::{Coded, Orientation, Stack, require_distinct};
use super::{cpu, cuda};
use crate::base::{Result, Scales, Tensor, TensorMut, require};
use crate::numeric::BLOCK;
use crate::runtime::{Argument, Device, FLOATS, Kernel, Target};

/// Restores the values of a [`Cast`](super::Cast): each element times its scale, and then the tensor's, in FP32.
#[derive(Clone, Copy, Debug)]
pub struct Dequantize<'a> {
    coded: Coded<Tensor<'a>>,
    format: Format,
}

impl<'a> Dequantize<'a> {
    /// `coded` holds one orientation of a cast to `format`.
    pub fn new(coded: Coded<Tensor<'a>>, format: Format) -> Self {
        Self { coded, format }
    }

    /// Compiles now what [`run`](Self::run) would compile on its first call.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        device.gpu().map_or(Ok(()), |gpu| gpu.load(&[cuda::RestoreKernel.source()]))
    }

    /// Writes `out`, of the values' shape and any float type.
    pub fn run(&self, device: &Device, out: TensorMut<'_>) -> Result<()> {
        let (argument, values) = (Argument::new("out", &out.0, device, FLOATS)?, Stack::new("out", &out.0)?);
        let mut inputs = Vec::new();
        let copy = Orientation::check(&self.coded, self.format, out.0.shape(), device, &mut inputs, false)?;
        argument.apart_from(inputs)?;
        require_distinct("out", &out.0)?;
        // SAFETY: the operands were checked against views, which must outlive the device's work.
        if out.0.span().is_empty() { Ok(()) } else { unsafe { restore(device, &copy, self.format, &values) } }
    }
}

/// Decodes the columns of an FP8 weight from `first_input` on, as the inverse of a cast whose blocks have any height.
///
/// # Safety
/// `scales` must be those of `data`. `out` must be writable and not empty, with the shape of `data` but for its
/// columns, which must be in range.
pub(crate) unsafe fn restore_weight(
    device: &Device,
    data: &Tensor<'_>,
    scales: Scales,
    first_input: usize,
    out: &Tensor<'_>,
) -> Result<()> {
    let out = Stack::new("out", out)?;
    let count = out.first.cols;
    require!(
        first_input.is_multiple_of(BLOCK) || first_input % BLOCK + count <= BLOCK,
        "`first_input` is {first_input} and `out` has {count} columns, but a range of FP8 inputs must start on a \
         multiple of {BLOCK}, or lie between two"
    );
    let data = Stack::new("weight", &data.narrow(data.shape().len() - 1, first_input, count))?;
    let address = scales.address + first_input / BLOCK * scales.strides[2] * size_of::<f32>();
    let copy = Orientation { data, scales: Scales { address, ..scales }, tensor_scale: None };
    // SAFETY: by this function's contract.
    unsafe { restore(device, &copy, Format::E4M3(Block::Square), &out) }
}

/// # Safety
/// The operands must be memory of `device`, of matching shapes and not empty, that stays valid until it has run the call.
unsafe fn restore(device: &Device, copy: &Orientation, format: Format, out: &Stack) -> Result<()> {
    match &device.0 {
        // SAFETY: the caller's promise.
        Target::Cpu => unsafe { cpu::restore(copy, format, out) },
        // SAFETY: likewise.
        Target::Cuda(gpu) => unsafe { cuda::restore(gpu, copy, format, out) }?,
    }
    Ok(())
}
