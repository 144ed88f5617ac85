//! Weights whose shape and layout have been checked.

use std::{ptr::with_exposed_provenance, slice};

use super::format::{InputFormat, WeightFormat};
use super::packed::Packing;
use super::packed::cuda::PackedParams;
use crate::base::{Matrix, Result, Scales, require};
use crate::numeric::DType;
use crate::runtime::{Argument, MAX_EXPERTS, MAX_FEATURES, require_matrices};

/// One `[outputs, inputs]` matrix for each group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Weights {
    pub address: usize,
    pub dtype: DType,
    pub groups: usize,
    pub outputs: usize,
    pub inputs: usize,
    /// Whether outputs, and not inputs, are adjacent in memory.
    pub transposed: bool,
    /// Elements from one output to the next, or from one input to the next when transposed.
    pub stride: usize,
    /// Elements from one group to the next.
    pub group_stride: usize,
    /// FP8 weights are not transposed, and their inputs are a multiple of 16. Packed ones are bytes, with no `stride`.
    pub format: WeightFormat,
    /// For FP8, the `address` and `strides` of its [`Scales`].
    pub scales_view: (usize, [usize; 3]),
    /// What the caller asks of the activations that meet packed weights.
    pub input_format: Option<InputFormat>,
    /// Whether 16-bit rows meet FP8 weights uncast, even on a device that multiplies FP8. It must not train in FP8.
    pub keeps_rows: bool,
}

impl Weights {
    /// A single matrix with no scales.
    pub fn plain(matrix: &Matrix) -> Self {
        let &Matrix { address, dtype, rows: outputs, cols: inputs, row_stride: stride } = matrix;
        let (format, scales_view) = Default::default();
        Self {
            address,
            dtype,
            groups: 1,
            outputs,
            inputs,
            transposed: false,
            stride,
            group_stride: stride,
            format,
            scales_view,
            input_format: None,
            keeps_rows: false,
        }
    }

    /// Makes them FP8 weights, if there are `scales`.
    pub fn with_scales(self, scales: Option<Scales>) -> Self {
        let Some(Scales { address, block_lines, strides }) = scales else { return self };
        Self { format: WeightFormat::Fp8 { block_rows: block_lines }, scales_view: (address, strides), ..self }
    }

    /// Those of FP8 weights.
    pub fn scales(&self) -> Option<Scales> {
        let (WeightFormat::Fp8 { block_rows }, (address, strides)) = (self.format, self.scales_view) else {
            return None;
        };
        Some(Scales { address, block_lines: block_rows, strides })
    }

    pub fn packing(&self) -> Option<Packing> {
        self.format.packing()
    }

    /// One group's packed matrix.
    ///
    /// # Safety
    /// The weights must be packed by `packing`, have this group, and be host memory that outlives the result.
    pub unsafe fn packed_bytes(&self, packing: &Packing, group: usize) -> &[u8] {
        // SAFETY: by this function's contract.
        unsafe {
            slice::from_raw_parts(with_exposed_provenance(self.address + group * self.group_stride), packing.bytes())
        }
    }
}

impl From<&Weights> for PackedParams {
    fn from(weights: &Weights) -> Self {
        let &Weights { address, groups, group_stride, .. } = weights;
        weights.packing().map_or_else(Self::default, |packing| Self::new(packing, address, groups, group_stride))
    }
}

impl Argument<'_> {
    /// `[outputs, inputs]` or `[groups, outputs, inputs]`, in either storage order.
    pub fn weights(self) -> Result<Weights> {
        let (name, tensor, strides) = (self.name, self.tensor, self.tensor.strides());
        let [groups, outputs, inputs] = require_matrices(name, tensor.shape())?;
        let [group_stride, output_stride, input_stride] =
            [0, strides.len() - 2, strides.len() - 1].map(|dim| strides[dim]);
        self.require_experts(groups)?;
        require!(
            (1..=MAX_FEATURES).contains(&outputs) && (1..=MAX_FEATURES).contains(&inputs),
            "`{name}` has shape {:?}, but its last two dimensions must be 1 to {MAX_FEATURES}",
            tensor.shape()
        );
        require!(
            inputs.is_multiple_of(8),
            "`{name}` has shape {:?}, but its last dimension must be a multiple of 8",
            tensor.shape()
        );
        let transposed = input_stride != 1;
        let (lines, line_len, stride) =
            if transposed { (inputs, outputs, input_stride) } else { (outputs, inputs, output_stride) };
        let stride = if lines > 1 { stride } else { line_len };
        let group_stride = if groups > 1 { group_stride } else { lines.saturating_mul(stride) };
        require!(
            (!transposed || output_stride == 1 || outputs == 1) && stride >= line_len && group_stride > 0,
            "`{name}` has strides {strides:?}, but must be a contiguous tensor, or a slice or transpose of one"
        );
        self.require_aligned(&[stride, group_stride])?;
        let first =
            Matrix { address: tensor.address, dtype: tensor.dtype(), rows: outputs, cols: inputs, row_stride: stride };
        Ok(Weights { groups, transposed, group_stride, ..Weights::plain(&first) })
    }

    /// `[bytes]` or `[groups, bytes]` of matrices that are packed by `packing`.
    pub fn packed_weights(self, packing: Packing) -> Result<Weights> {
        let Packing { outputs, inputs, .. } = packing;
        let Matrix { address, dtype, rows: groups, row_stride: group_stride, .. } = self.distinct_rows()?;
        self.require_experts(groups)?;
        self.require_aligned(&[group_stride])?;
        let first = Matrix { address, dtype, rows: outputs, cols: inputs, row_stride: 0 };
        Ok(Weights { groups, group_stride, format: WeightFormat::Packed(packing), ..Weights::plain(&first) })
    }

    fn require_experts(self, groups: usize) -> Result<()> {
        let name = self.name;
        require!(groups <= MAX_EXPERTS, "`{name}` holds {groups} experts, but must hold at most {MAX_EXPERTS}");
        Ok(())
    }
}
