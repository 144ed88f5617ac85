//! Weights whose shape and layout have been checked.

use crate::{
    base::{
        error::{Error, Result, require},
        matrix::{Matrix, Scales},
    },
    numeric::dtype::DType,
    quant::packed::Packing,
    runtime::argument::{Argument, MAX_EXPERTS, MAX_FEATURES},
};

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
    /// Present when `dtype` is FP8. Such weights are not transposed, and their inputs are a multiple of 16.
    pub scales: Option<Scales>,
    /// Present for low-bit weights, whose `dtype` is bytes and whose `stride` means nothing.
    pub packing: Option<Packing>,
}

impl Argument<'_> {
    /// `[outputs, inputs]` or `[groups, outputs, inputs]`, in either storage order.
    pub fn weights(self) -> Result<Weights> {
        let (name, tensor, strides) = (self.name, self.tensor, self.tensor.strides());
        let ([groups, outputs, inputs], [group_stride, output_stride, input_stride]) = match (tensor.shape(), strides) {
            (&[n, k], &[sn, sk]) => ([1, n, k], [0, sn, sk]),
            (&[g, n, k], &[sg, sn, sk]) => ([g, n, k], [sg, sn, sk]),
            (shape, _) => return Err(Error::Value(format!("`{name}` has shape {shape:?}, but must hold matrices"))),
        };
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
        let (address, dtype) = (tensor.address, tensor.dtype());
        Ok(Weights {
            address,
            dtype,
            groups,
            outputs,
            inputs,
            transposed,
            stride,
            group_stride,
            scales: None,
            packing: None,
        })
    }

    /// `[bytes]` or `[groups, bytes]` of matrices that are packed by `packing`.
    pub fn packed_weights(self, packing: Packing) -> Result<Weights> {
        let Packing { outputs, inputs, .. } = packing;
        let Matrix { address, dtype, rows: groups, row_stride: group_stride, .. } = self.distinct_rows()?;
        self.require_experts(groups)?;
        self.require_aligned(&[group_stride])?;
        let (transposed, packing) = (false, Some(packing));
        Ok(Weights {
            address,
            dtype,
            groups,
            outputs,
            inputs,
            transposed,
            stride: 0,
            group_stride,
            scales: None,
            packing,
        })
    }

    fn require_experts(self, groups: usize) -> Result<()> {
        let name = self.name;
        require!(groups <= MAX_EXPERTS, "`{name}` holds {groups} experts, but must hold at most {MAX_EXPERTS}");
        Ok(())
    }
}
