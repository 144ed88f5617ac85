//! The inverse of a cast.

use super::format::Format;
use super::operands::{Coded, Orientation, Stack, require_distinct};
use super::{cpu, cuda};
use crate::base::{Result, Tensor, TensorMut};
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
        match &device.0 {
            _ if out.0.span().is_empty() => {}
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::restore(&copy, self.format, &values) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::restore(gpu, &copy, self.format, &values) }?,
        }
        Ok(())
    }
}
