//! The gradient of a grouped GEMM's weights, and its checks.

use super::{Operand, WgradDesc, cpu, cuda};
use crate::base::{Result, Tensor, TensorMut, require};
use crate::numeric::DType;
use crate::runtime::{Argument, Device, INDICES, Target, compute_dtypes};

/// For each group, `out[i][j]` is the sum over its rows of `a[row][i] * b[row][j]`.
///
/// FP8 operands are transposed, with each group's rows padded with zeros to a multiple of 128.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WgradCall<'a> {
    /// Never gathered, and E4M3 if it is FP8.
    pub b: Operand<'a>,
    /// Gathered only if it is not FP8.
    pub a: Operand<'a>,
    /// Each group's rows. Without them there is one group, and `out` is a matrix.
    pub counts: Option<Tensor<'a>>,
    /// In either storage order.
    pub out: Tensor<'a>,
    /// Whether the sums are added to `out`, which is then float32.
    pub adds: bool,
}

impl WgradCall<'_> {
    fn check(&self, device: &Device) -> Result<(WgradDesc, impl Iterator<Item = Argument<'_>>)> {
        let b = self.b.check("b", device, &[DType::F8E4M3])?;
        let a = self.a.check("a", device, &[DType::F8E4M3, DType::F8E5M2])?;
        let counts = Argument::optional("counts", &self.counts, device, INDICES)?;
        let (left, right, scales) = (a.matrix, b.matrix, b.scales.zip(a.scales));
        require!(
            b.gather.is_none() && if scales.is_some() { a.gather.is_none() } else { left.dtype == right.dtype },
            "the operands are {} and {}, but must both be FP8, or be of one type with at most `a` gathered",
            right.dtype,
            left.dtype
        );
        let (widths, rows) = match scales {
            Some(_) => ([left.rows, right.rows], [left.cols, right.cols]),
            None => ([left.cols, right.cols], [a.gather.map_or(left.rows, |gather| gather.cols), right.rows]),
        };
        require!(rows[0] == rows[1], "the operands have {rows:?} rows, but must have as many as each other");
        require!(
            widths.iter().all(|width| width.is_multiple_of(8)),
            "the operands are {widths:?} wide, but both widths must be multiples of 8"
        );
        let inputs = b.arguments.into_iter().chain(a.arguments).chain([counts]).flatten();
        let own = [if self.adds { DType::F32 } else { right.dtype }];
        let dtypes = if scales.is_some() && !self.adds { compute_dtypes(device) } else { &own };
        let out = Argument::new("out", &self.out, device, dtypes)?;
        let groups = counts.map(|counts| counts.dims(["experts"])).transpose()?;
        require!(groups != Some([0]), "`counts` has 0 experts, but must have at least 1");
        let shape: Vec<usize> = groups.into_iter().flatten().chain(widths).collect();
        let gradient = WgradDesc {
            b: right,
            a: left,
            gather: a.gather,
            scales: scales.map(Into::into),
            counts: counts.map(Argument::matrix).transpose()?,
            out: out.shaped(&shape, "the shape of the weights")?.apart_from(inputs.clone())?.weights()?,
            adds: self.adds,
        };
        Ok((gradient, inputs.chain([out])))
    }

    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        Ok(scratch_bytes(&self.check(device)?.0, device))
    }

    /// # Safety
    /// `out` must be writable. On a GPU, the `gather` of each row that a group owns must name a row of `a`.
    pub unsafe fn run(&self, device: &Device, scratch: TensorMut<'_>) -> Result<()> {
        let (gradient, arguments) = self.check(device)?;
        let scratch = Argument::new("scratch", &scratch.0, device, &[DType::U8])?
            .apart_from(arguments)?
            .scratch(scratch_bytes(&gradient, device))?;
        match &device.0 {
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::wgrad::run(&gradient) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::wgrad::run(gpu, &gradient, scratch) },
        }
    }
}

fn scratch_bytes(gradient: &WgradDesc, device: &Device) -> usize {
    device.gpu().map_or(0, |_| cuda::wgrad::scratch_bytes(gradient))
}
