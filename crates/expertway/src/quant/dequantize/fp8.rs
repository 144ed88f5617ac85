//! Decodes FP8 weights as the inverse of a cast, with the same kernel on a GPU.

use crate::base::{Result, Scales, Tensor, TensorMut, require};
use crate::numeric::{BLOCK, DType};
use crate::quant::cast::{Block, Coded, Dequantize, Format};
use crate::runtime::Device;

/// # Safety
/// `scales` must be those of `data`. `out` must be writable and not empty, with the shape of `data` but for its
/// columns, which must be in range from `first_input` on.
pub(super) unsafe fn dequantize(
    device: &Device,
    data: &Tensor<'_>,
    scales: Scales,
    first_input: usize,
    out: &Tensor<'_>,
) -> Result<()> {
    let (rows, cols) = (data.shape().len() - 2, data.shape().len() - 1);
    let (outputs, count) = (out.shape()[rows], out.shape()[cols]);
    require!(
        first_input.is_multiple_of(BLOCK) || first_input % BLOCK + count <= BLOCK,
        "`first_input` is {first_input} and `out` has {count} columns, but a range of FP8 inputs must start on a \
         multiple of {BLOCK}, or lie between two"
    );
    let Scales { address, block_lines, strides: [next, down, along] } = scales;
    // A cast's blocks have 128 rows. A block of another height is decoded alone, with scales that all its rows share.
    let (slice_rows, slice_down) = if block_lines == BLOCK || down == 0 { (outputs, down) } else { (block_lines, 0) };
    let format = Format::E4M3(Block::Square);
    for (slice, first) in (0..outputs).step_by(slice_rows).enumerate() {
        let slice_of = |whole| Tensor::narrow(whole, rows, first, slice_rows.min(outputs - first));
        let (data, out) = (slice_of(*data).narrow(cols, first_input, count), TensorMut(slice_of(*out)));
        let start = address + (slice * down + first_input / BLOCK * along) * DType::F32.bytes();
        let (shape, strides) = (format.scales_shape(data.shape()), &[next, slice_down, along][1 - rows..]);
        // SAFETY: these are the slice's own scales, by this function's contract.
        let scales = unsafe { Tensor::from_raw(data.memory, start, DType::F32, &shape, Some(strides)) }?;
        Dequantize::new(Coded { data, scales, tensor_scale: None }, format).run(device, out)?;
    }
    Ok(())
}
