//! FP8 weights with a scale for each block, as DeepSeek-V3 has them, or for each group, row or matrix.

use safetensors::Dtype;

use super::module::{Matrices, Module, squeezed};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::piece::Content;
use crate::checkpoint::scales::{BlockSize, MX_BLOCK, Scales, WHOLE};
use crate::checkpoint::source::{FLOATS, FileTensor};

/// MXFP8, which is FP8 with an E8M0 scale for each 32 inputs of a row.
pub fn take_mx(module: &mut Module<'_>, matrices: Matrices) -> Result<(FileTensor, Content)> {
    let (codes, content) = take(module, [1, MX_BLOCK], matrices)?;
    if let Content::Fp8(scales) = &content {
        scales.tensor.require(&[Dtype::F8_E8M0, Dtype::U8])?;
    }
    Ok((codes, content))
}

pub fn take(module: &mut Module<'_>, size: BlockSize, matrices: Matrices) -> Result<(FileTensor, Content)> {
    let Matrices { rows, cols, transposed, halves, .. } = matrices;
    let weight = module.required(".weight", &[&[Dtype::F8_E4M3], FLOATS].concat(), &matrices.stored([rows, cols]))?;
    let Some(tensor) = module.any(".weight_scale_inv").or_else(|| module.any(".weight_scale")) else {
        refuse!("`{0}` is FP8, but there is no `{0}_scale_inv` or `{0}_scale`", weight.name);
    };
    tensor.require(&[Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F8_E8M0, Dtype::U8])?;
    // modelopt's channels are the first dimension, which in a stack is the experts.
    let is_by_expert = size == [1, WHOLE] && matrices.count.is_some_and(|count| tensor.shape == [count]);
    let size = if is_by_expert { [WHOLE; 2] } else { size };
    // In a square matrix, scales by row and by column would look alike.
    if transposed && size[0] != size[1] && (size != [1, WHOLE] || rows == cols) {
        refuse!("`{}` has its inputs first, so its blocks must be square, not {size:?}", weight.name);
    }

    let grid = |run: usize| [rows / run * run.div_ceil(size[0]), cols.div_ceil(size[1])];
    let fits = |run| match (&tensor.shape[..], matrices.stored(grid(run))) {
        // modelopt keeps a dimension for the rows and for the columns within a block.
        (&[down, 1, across, 1], shape) => shape == [down, across],
        // A scale for a whole matrix is saved with any number of dimensions, and may serve a whole stack.
        (found, _) if size[0] == WHOLE && squeezed(found).is_empty() => run == rows,
        // auto-round saves the scales of all rows' groups as one run.
        (&[all] | &[all, 1], shape) if size[0] == 1 && matrices.count.is_none() => all == shape[0] * shape[1],
        (found, shape) => {
            let may_be_squeezed = size[0] == WHOLE || found.len() < shape.len() || transposed && size[0] == 1;
            found == shape || may_be_squeezed && squeezed(found) == squeezed(&shape)
        }
    };
    let run = match (fits(rows), halves && fits(rows / 2)) {
        (true, true) if !(rows / 2).is_multiple_of(size[0]) => refuse!(
            "`{}` does not show whether gate and up, of {} rows each, were cut into blocks of {} together or \
             apart; use a checkpoint that holds them as separate tensors",
            tensor.name,
            rows / 2,
            size[0]
        ),
        (true, _) => rows,
        (false, true) => rows / 2,
        (false, false) => refuse!(
            "`{}` has shape {:?}, but the model's sizes and block size make it {:?}",
            tensor.name,
            tensor.shape,
            matrices.stored(grid(rows))
        ),
    };
    Ok((weight, Content::Fp8(Scales { size, run, grid: grid(run), transposed, tensor })))
}
