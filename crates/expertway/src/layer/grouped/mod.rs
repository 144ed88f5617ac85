//! The experts of one layer, on rows that are already grouped by expert.

mod cpu;
pub(crate) mod cuda;
mod desc;

use self::desc::GroupedLayer;
use super::mlp::{Mlp, mlp_setters};
use crate::base::{Error, Matrix, Result, Tensor, TensorMut, require, setters};
use crate::numeric::{BLOCK, DType};
use crate::quant::formats::fp8::FP8_STEP;
use crate::quant::weight::Weight;
use crate::runtime::{Argument, Device, FLOATS, INDICES, Target, compute_dtypes};

/// Sends each row through its expert, and leaves the result in the same place of `out`.
///
/// Sorted rows, `[M, H]`, come out as zeros beyond the sum of the counts. Of padded rows, `[E, capacity, H]`, those
/// beyond an expert's count are neither read nor written, and cost no time. Counts that do not fit the rows are an error
/// on the CPU; a GPU cannot report that without a wait, and fills `out` with NaN.
#[derive(Clone, Copy, Debug)]
pub struct GroupedExperts<'a> {
    rows: Tensor<'a>,
    counts: Tensor<'a>,
    scales: Option<Tensor<'a>>,
    dtype: DType,
    row_weights: Option<Tensor<'a>>,
    mlp: Mlp<'a>,
}

impl<'a> GroupedExperts<'a> {
    /// `counts`, `[E]`, gives each expert's rows. The weights are as for [`Experts`](super::Experts).
    pub fn new(
        rows: Tensor<'a>,
        counts: Tensor<'a>,
        gate_up: impl Into<Weight<'a>>,
        down: impl Into<Weight<'a>>,
    ) -> Self {
        let mlp = Mlp::new(gate_up.into(), down.into());
        Self { rows, counts, scales: None, dtype: rows.dtype(), row_weights: None, mlp }
    }

    mlp_setters!();

    setters! {
        /// Says that the rows are E4M3, with an `f32` scale for each 128 values of a row. The result is of `dtype`.
        pub fn scales(scales: Tensor<'a>, dtype: DType);
        /// Multiplies each row's result by its routing weight. They are `[M]` or `[E, capacity]`.
        pub fn row_weights(row_weights: impl Into<Option<Tensor<'a>>>);
    }

    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        Ok(scratch_bytes(&self.check(device)?.0, device))
    }

    /// Compiles now, in parallel, all that these weights need with any rows.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        let (layer, _) = self.check(device)?;
        device.gpu().map_or(Ok(()), |gpu| gpu.load(&cuda::sources(gpu, &layer)))
    }

    /// Writes `out`, of the shape of the rows. `scratch` is bytes whose contents do not matter.
    pub fn run(&self, device: &Device, out: TensorMut<'_>, scratch: TensorMut<'_>) -> Result<()> {
        let (layer, inputs) = self.check(device)?;
        let out = Argument::new("out", &out.0, device, &[self.dtype])?
            .shaped(self.rows.shape(), "the shape of `rows`")?
            .apart_from(inputs.clone())?;
        let scratch = Argument::new("scratch", &scratch.0, device, &[DType::U8])?
            .apart_from(inputs.chain([out]))?
            .scratch(scratch_bytes(&layer, device))?;
        let out = all_rows(out)?;
        match &device.0 {
            _ if out.rows == 0 && device.gpu().is_some() => Ok(()),
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::run(&layer, &out, scratch) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::run(gpu, &layer, &out, scratch) },
        }
    }

    fn check(&self, device: &Device) -> Result<(GroupedLayer, impl Iterator<Item = Argument<'_>> + Clone)> {
        let scales = Argument::optional("scales", &self.scales, device, &[DType::F32])?;
        if scales.is_none() && self.rows.dtype() == DType::F8E4M3 {
            return Err(Error::Type(format!("`rows` is {}, which needs `scales`", self.rows.dtype())));
        }
        let dtypes = compute_dtypes(device);
        let rows = Argument::new("rows", &self.rows, device, if scales.is_some() { &[DType::F8E4M3] } else { dtypes })?;
        if !dtypes.contains(&self.dtype) {
            let allowed = Vec::from_iter(dtypes.iter().map(DType::to_string)).join(" or ");
            return Err(Error::Type(format!(
                "the result of FP8 `rows` is to be {}, but must be {allowed}",
                self.dtype
            )));
        }
        let counts = Argument::new("counts", &self.counts, device, INDICES)?;
        let row_weights = Argument::optional("row_weights", &self.row_weights, device, FLOATS)?;

        let shape = self.rows.shape();
        let (hidden, capacity) = match *shape {
            [_, hidden] => (hidden, None),
            [_, capacity, hidden] => (hidden, Some(capacity)),
            _ => Err(Error::Value(format!(
                "`rows` has shape {shape:?}, but must be [rows, hidden] or [experts, capacity, hidden]"
            )))?,
        };
        let (mlp, weights) = self.mlp.check(device, self.dtype, hidden)?;
        if let Some(capacity) = capacity {
            rows.shaped(&[mlp.experts(), capacity, hidden], "[experts of `down`, capacity, hidden]")?;
        }
        require!(
            scales.is_none() || hidden.is_multiple_of(FP8_STEP),
            "`rows` has shape {shape:?}, but the last dimension of FP8 rows must be a multiple of {FP8_STEP}"
        );
        let (x, leading) = (all_rows(rows)?, &shape[..shape.len() - 1]);
        let blocks = [leading, &[hidden.div_ceil(BLOCK)]].concat();
        let layer = GroupedLayer {
            x,
            scales: scales
                .map(|scales| scales.shaped(&blocks, "one for each 128 values of a row")?.scales(shape, 1))
                .transpose()?,
            counts: counts.shaped(&[mlp.experts()], "[experts] of `down`")?.dense()?,
            capacity,
            row_weights: row_weights
                .map(|weights| weights.shaped(leading, "one for each row")?.dense())
                .transpose()?
                .map(|weights| Matrix::dense(weights.address, weights.dtype, 1, x.rows)),
            mlp,
        };
        Ok((layer, [rows, counts].into_iter().chain(scales).chain(row_weights).chain(weights)))
    }
}

/// Sorted or padded rows, as one matrix.
fn all_rows(rows: Argument<'_>) -> Result<Matrix> {
    let Some(flat) = rows.tensor.flattened() else {
        let (name, strides) = (rows.name, rows.tensor.strides());
        return Err(Error::Value(format!(
            "`{name}` has strides {strides:?}, but each expert's rows must follow those of the one before; make it contiguous"
        )));
    };
    Argument { name: rows.name, tensor: &flat }.vector_rows()
}

fn scratch_bytes(layer: &GroupedLayer, device: &Device) -> usize {
    device.gpu().map_or_else(|| cpu::scratch_bytes(layer), |gpu| cuda::scratch_bytes(gpu, layer))
}
