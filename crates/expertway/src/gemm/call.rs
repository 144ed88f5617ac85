//! The arguments of a grouped GEMM, and their checks.

use super::cuda::Differentiating;
use super::{GemmDesc, Invariance, Launcher, LowRank, Projection, cpu, cuda};
use crate::base::{Activation, Matrix, Result, Scales, Tensor, TensorMut, require};
use crate::numeric::{DType, ScaleRule, greatest_finite};
use crate::quant::format::InputFormat;
use crate::quant::formats::fp8::FP8_STEP;
use crate::quant::weight::Weight;
use crate::quant::weights::Weights;
use crate::runtime::{Argument, Cuda, Device, FLOATS, INDICES, Target, compute_dtypes};

/// Rows that training multiplies.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    /// `[rows, columns]`.
    pub data: Tensor<'a>,
    /// For FP8 values, one for each 128 columns of a row. A dimension whose size is 1 is shared.
    pub scales: Option<Tensor<'a>>,
    /// `[rows]`, int32: each row's row of `data`.
    pub gather: Option<Tensor<'a>>,
}

impl<'a> From<Tensor<'a>> for Operand<'a> {
    fn from(data: Tensor<'a>) -> Self {
        Self { data, scales: None, gather: None }
    }
}

/// An [`Operand`] that has been checked.
pub(super) struct Rows<'t> {
    pub matrix: Matrix,
    pub scales: Option<Scales>,
    pub gather: Option<Matrix>,
    pub arguments: [Option<Argument<'t>>; 3],
}

impl Operand<'_> {
    /// The number of rows that a GEMM takes from it.
    pub(crate) fn rows(&self) -> usize {
        self.gather.unwrap_or(self.data).shape().first().map_or(0, |&rows| rows)
    }

    /// `fp8` lists the types that values with scales may have.
    pub(super) fn check(&self, name: &'static str, device: &Device, fp8: &[DType]) -> Result<Rows<'_>> {
        let scales = Argument::optional("scales", &self.scales, device, &[DType::F32])?;
        let gather = Argument::optional("gather", &self.gather, device, &[DType::I32])?;
        let backend = device.backend();
        require!(
            scales.is_none() || device.trains_in_fp8(),
            "`{name}` is FP8, which {backend} cannot multiply in training"
        );
        let data =
            Argument::new(name, &self.data, device, if scales.is_some() { fp8 } else { compute_dtypes(device) })?;
        let shape = data.dims(["rows", "inputs"])?;
        Ok(Rows {
            matrix: data.vector_rows()?,
            scales: scales.map(|scales| scales.scales(&shape, 1)).transpose()?,
            gather: gather.map(|gather| gather.dims(["rows"]).and_then(|_| gather.dense())).transpose()?,
            arguments: [Some(data), scales, gather],
        })
    }
}

/// A [`Linear`](crate::Linear) or [`GroupedLinear`](crate::GroupedLinear), with what training adds to them.
#[derive(Clone, Copy, Debug)]
pub struct GemmCall<'a> {
    /// FP8 rows need FP8 weights.
    pub x: Operand<'a>,
    /// `[outputs, inputs]`, or `[groups, outputs, inputs]` with `counts`.
    pub w: Weight<'a>,
    /// Each group's rows.
    pub counts: Option<Tensor<'a>>,
    /// Added before the activation.
    pub bias: Option<Tensor<'a>>,
    /// `[rows, rank]` and `[groups, outputs, rank]`, whose product is added with the bias. It needs `counts`, and a
    /// result that is not float32 on a GPU.
    pub low_rank: Option<[Tensor<'a>; 2]>,
    /// And whether its gates are interleaved. It needs gathered rows.
    pub activation: Option<(Activation, bool)>,
    /// Gets the values before the activation.
    pub pre_activation: Option<Tensor<'a>>,
    /// On Hopper, with FP8 weights: gets the scales of the activation's cast to E4M3. And whether they are powers of two.
    pub cast: Option<(Tensor<'a>, bool)>,
    /// The type that values are rounded to, where `x` is FP8.
    pub dtype: DType,
    /// What a row's bits must not depend on.
    pub invariance: Invariance,
    /// On a GPU, queues the kernel.
    pub launcher: Launcher<'a>,
}

impl<'a> GemmCall<'a> {
    /// A dense GEMM.
    pub fn new(x: Operand<'a>, w: Weight<'a>) -> Self {
        let dtype = x.data.dtype();
        Self {
            x,
            w,
            counts: None,
            bias: None,
            low_rank: None,
            activation: None,
            pre_activation: None,
            cast: None,
            dtype,
            invariance: Invariance::None,
            launcher: Launcher::default(),
        }
    }

    /// The shape of the result, if the arguments are right.
    pub(crate) fn result_shape(&self) -> [usize; 2] {
        let is_gated = self.activation.is_some_and(|(activation, _)| activation.is_gated());
        [self.x.rows(), self.w.shape().iter().rev().nth(1).map_or(0, |outputs| outputs >> u8::from(is_gated))]
    }

    pub(crate) fn check(&self, device: &Device) -> Result<(GemmDesc, impl Iterator<Item = Argument<'_>> + Clone)> {
        let fp8: &[DType] = if self.activation.is_some() { &[DType::F8E4M3] } else { &[DType::F8E4M3, DType::F8E5M2] };
        let x = self.x.check("x", device, fp8)?;
        let w = self.w.argument(["w", "w.scales"], device, self.dtype)?;
        let counts = Argument::optional("counts", &self.counts, device, INDICES)?;
        let bias = Argument::optional("bias", &self.bias, device, FLOATS)?;
        let bias_shaped = if let Some(counts) = counts {
            let [experts, outputs, _] = w.data.dims(["experts", "outputs", "inputs"])?;
            require!(experts > 0, "`w` holds 0 experts, but must hold at least 1");
            counts.shaped(&[experts], "[experts] of `w`")?;
            bias.map(|bias| bias.shaped(&[experts, outputs], "[experts, outputs] of `w`"))
        } else {
            let [outputs, _] = w.data.dims(["outputs", "inputs"])?;
            bias.map(|bias| bias.shaped(&[outputs], "[outputs] of `w`"))
        };
        InputFormat::check(self.w.input_format, "`w`", &[self.w.format()])?;
        let weights = w.weights()?;
        if let Some(data) = x.arguments[0] {
            data.shaped(&[x.matrix.rows, weights.inputs], "[rows, inputs of `w`]")?;
        }
        let fits = if x.scales.is_some() { w.scales.is_some() } else { self.dtype == x.matrix.dtype };
        require!(
            fits && compute_dtypes(device).contains(&self.dtype),
            "`x` is {} and `w` is {}, which cannot make {}",
            x.matrix.dtype,
            weights.dtype,
            self.dtype
        );
        let mut projection = Projection::plain(weights, bias_shaped.map(|bias| bias?.matrix()).transpose()?);
        projection.epilogue.low_rank = self.check_low_rank(device, &weights)?;
        let counts_shaped = counts.map(Argument::matrix).transpose()?;
        let desc = GemmDesc {
            x_scales: x.scales,
            counts: counts_shaped,
            gather: x.gather,
            invariance: self.invariance,
            ..GemmDesc::new(x.matrix, projection)
        };
        let (desc, results) = self.check_activation(device, desc)?;
        let inputs = x.arguments.into_iter().chain([Some(w.data), w.scales, w.packed, counts, bias]).flatten();
        results.into_iter().flatten().try_for_each(|result| result.apart_from(inputs.clone()).map(drop))?;
        Ok((desc, inputs.chain(results.into_iter().flatten())))
    }

    fn check_low_rank(&self, device: &Device, w: &Weights) -> Result<Option<LowRank>> {
        let Some([rows, weights]) = &self.low_rank else { return Ok(None) };
        // The CPU reads any type, which its emulation of FP8 needs.
        let dtypes = if device.gpu().is_some() { &[self.dtype] } else { FLOATS };
        let rows = Argument::new("low_rank", rows, device, dtypes)?;
        let [_, rank] = rows.dims(["rows", "rank"])?;
        let factor = Argument::new("low_rank", weights, device, dtypes)?
            .shaped(&[w.groups, w.outputs, rank], "[groups, outputs, rank]")?;
        let (_, [group_stride, line_stride, step]) = weights.in_three_dimensions();
        require!(
            self.counts.is_some() && rank.is_multiple_of(LowRank::RANK_STEP) && [line_stride, step] == [rank, 1],
            "`low_rank` has rank {rank}, but needs `counts`, and dense lines of a multiple of {}",
            LowRank::RANK_STEP
        );
        factor.require_aligned(&[group_stride])?;
        Ok(Some(LowRank {
            rows: rows.shaped(&[self.x.rows(), rank], "[rows, rank]")?.vector_rows()?,
            weights: Matrix::dense(weights.address, weights.dtype(), w.outputs, rank),
            group_stride,
        }))
    }

    /// Adds the activation, and returns the two results that can come with it.
    fn check_activation(&self, device: &Device, mut desc: GemmDesc) -> Result<(GemmDesc, [Option<Argument<'_>>; 2])> {
        let (rows, weights) = (desc.rows(), desc.weights);
        let Some((activation, interleaved)) = self.activation else {
            require!(
                self.pre_activation.is_none() && self.cast.is_none(),
                "`pre_activation` or `cast` is given, but no `activation`"
            );
            return Ok((desc, [None; 2]));
        };
        require!(desc.gather.is_some(), "`activation` is given, but no `gather`");
        desc.epilogue = desc.projection().activated(activation, interleaved)?.epilogue;
        let step = if weights.scales().is_some() { FP8_STEP } else { 8 } * if activation.is_gated() { 2 } else { 1 };
        require!(
            weights.outputs.is_multiple_of(step),
            "`w` has {} outputs, but this activation needs a multiple of {step}",
            weights.outputs
        );
        let pre_activation = Argument::optional("pre_activation", &self.pre_activation, device, &[self.dtype])?;
        desc.epilogue.pre_activation = pre_activation
            .map(|pre_activation| pre_activation.shaped(&[rows, weights.outputs], "[rows, outputs]")?.vector_rows())
            .transpose()?;
        let Some((scales, power_of_two)) = &self.cast else { return Ok((desc, [pre_activation, None])) };
        require!(
            device.trains_in_fp8() && weights.scales().is_some(),
            "`cast` is given, but needs FP8 weights on Hopper"
        );
        let scales = Argument::new("cast", scales, device, &[DType::F32])?;
        let rule =
            ScaleRule::transformer_engine(448.0, 0.0, greatest_finite(self.dtype), *power_of_two).passing_overflow();
        desc.epilogue.cast = Some((scales.scales(&[rows, desc.projection().width()], 1)?, rule));
        Ok((desc, [pre_activation, Some(scales)]))
    }

    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        Ok(scratch_bytes(&self.check(device)?.0, device))
    }

    /// The GEMM with an epilogue for the gradient of an activation, if it can have one on `gpu`.
    pub(crate) fn differentiating(&self, device: &Device, gpu: &'a Cuda) -> Result<Option<Differentiating<'a>>> {
        Ok(Differentiating::new(gpu, self.check(device)?.0, self.launcher))
    }

    /// Compiles now, in parallel, all that these weights need at any number of rows.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        let (desc, _) = self.check(device)?;
        device.gpu().map_or(Ok(()), |gpu| cuda::warm_up(gpu, &desc))
    }

    /// # Safety
    /// `pre_activation` and the scales of `cast` must be writable. On a GPU, the `gather` of each row that a group owns must name
    /// a row of `x`.
    pub unsafe fn run(&self, device: &Device, out: TensorMut<'_>, scratch: TensorMut<'_>) -> Result<()> {
        let (desc, inputs) = self.check(device)?;
        let is_bare = desc.gather.is_none() && self.low_rank.is_none() && desc.x.dtype != DType::F8E5M2;
        let is_bare = is_bare && self.dtype != DType::F32;
        let out_dtypes = [if desc.epilogue.cast.is_some() { DType::F8E4M3 } else { self.dtype }, DType::F32];
        let out = Argument::new("out", &out.0, device, &out_dtypes[..1 + usize::from(is_bare)])?
            .shaped(&[desc.rows(), desc.projection().width()], "[rows, outputs]")?
            .apart_from(inputs.clone())?;
        let scratch = Argument::new("scratch", &scratch.0, device, &[DType::U8])?
            .apart_from(inputs.chain([out]))?
            .scratch(scratch_bytes(&desc, device))?;
        let out = if desc.gather.is_some() { out.vector_rows() } else { out.distinct_rows() }?;
        require!(
            desc.gather.is_none() || out.cols.is_multiple_of(8),
            "`w` has {} outputs, but gathered rows need a multiple of 8",
            out.cols
        );
        match &device.0 {
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::run(&desc, &out) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::run(gpu, &desc, (&out, self.dtype), scratch, self.launcher) },
        }
    }
}

fn scratch_bytes(desc: &GemmDesc, device: &Device) -> usize {
    device.gpu().map_or(0, |gpu| cuda::scratch_bytes(gpu, desc))
}
