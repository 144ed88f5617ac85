//! Decodes FP8 weights as the inverse of a cast, with the same kernel on a GPU.

use crate::base::{Matrix, Result, Scales, Tensor, TensorMut, require};
use crate::numeric::{BLOCK, DType};
use crate::quant::cast::{Block, Coded, Dequantize, Format};
use crate::runtime::{Device, require_matrices};

/// # Safety
/// `scales` must be those of `data`. `out` must be dense memory of `device`, with a row for each output of each matrix,
/// and its columns must be in range from `first_input` on.
pub(super) unsafe fn dequantize(
    device: &Device,
    data: &Tensor<'_>,
    scales: Scales,
    first_input: usize,
    out: &Matrix,
) -> Result<()> {
    let ([groups, outputs, _], count) = (require_matrices("weight", data.shape())?, out.cols);
    require!(
        first_input.is_multiple_of(BLOCK) || first_input % BLOCK + count <= BLOCK,
        "`first_input` is {first_input} and `out` has {count} columns, but a range of FP8 inputs must start on a \
         multiple of {BLOCK}, or lie between two"
    );
    let mut strides = [0; 3];
    strides[3 - data.strides().len()..].copy_from_slice(data.strides());
    let Scales { address, block_lines, strides: [next, down, along] } = scales;
    // A cast's blocks have 128 rows. A block of another height is decoded alone, with scales that all its rows share.
    let (slice_rows, slice_down) = if block_lines == BLOCK || down == 0 { (outputs, down) } else { (block_lines, 0) };
    let format = Format::E4M3(Block::Square);
    for (slice, first) in (0..outputs).step_by(slice_rows).enumerate() {
        let (shape, memory) = ([groups, slice_rows.min(outputs - first), count], data.memory);
        let data_address = data.address + first * strides[1] + first_input * strides[2];
        let scales_address = address + (slice * down + first_input / BLOCK * along) * DType::F32.bytes();
        let out_address = out.address + first * count * out.dtype.bytes();
        let scales_shape = format.scales_shape(&shape);
        // SAFETY: each view lies within an operand, by this function's contract.
        let (data, scales, out) = unsafe {
            (
                Tensor::from_raw(memory, data_address, DType::F8E4M3, &shape, Some(&strides))?,
                Tensor::from_raw(memory, scales_address, DType::F32, &scales_shape, Some(&[next, slice_down, along]))?,
                TensorMut::from_raw(memory, out_address, out.dtype, &shape, Some(&[outputs * count, count, 1]))?,
            )
        };
        Dequantize::new(Coded { data, scales, tensor_scale: None }, format).run(device, out)?;
    }
    Ok(())
}
