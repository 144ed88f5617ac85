//! MXFP4: a tensor of codes, two to a byte, and one of E8M0 scales.

use safetensors::Dtype::{F8_E8M0, I8, U8};

use super::module::{Matrices, Module};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::piece::{Content, Piece, reordered};
use crate::checkpoint::scales::{MX_BLOCK as BLOCK, read_finite};
use crate::checkpoint::source::FileTensor;
use crate::quant::formats::LowBit;
use crate::quant::packed::{Packing, Unpacked};

/// As gpt-oss stores it, with a dimension for the codes within a block.
pub fn take_blocks(module: &mut Module<'_>, shape: &[usize]) -> Result<(FileTensor, Content)> {
    let &[experts, rows, cols] = shape else {
        refuse!("`{}` is quantised, but `quant_method` \"mxfp4\" is only for stacks of experts", module.name());
    };
    if !cols.is_multiple_of(BLOCK) {
        refuse!("`{}` has {cols} inputs, but blocks of MXFP4 need a multiple of {BLOCK}", module.name());
    }
    let codes = module.required("_blocks", &[U8, F8_E8M0], &[experts, rows, cols / BLOCK, BLOCK / 2])?;
    let scales = module.required("_scales", &[U8, F8_E8M0], &[experts, rows, cols / BLOCK])?;
    Ok((codes, content(scales, [rows, cols], false)?))
}

/// As all others store it.
pub fn take(module: &mut Module<'_>, matrices: Matrices, quantises_inputs: bool) -> Result<(FileTensor, Content)> {
    let Matrices { rows, cols, .. } = matrices;
    let end = if module.find(".weight").is_some() { ".weight" } else { ".weight_packed" };
    let codes = module.required(end, &[U8, I8], &matrices.shape(&[rows, cols / 2]))?;
    let end = if module.find(".weight_scale_inv").is_some() { ".weight_scale_inv" } else { ".weight_scale" };
    let scales = module.required(end, &[U8, F8_E8M0], &matrices.shape(&[rows, cols.div_ceil(BLOCK)]))?;
    Ok((codes, content(scales, [rows, cols], quantises_inputs)?))
}

fn content(scales: FileTensor, [rows, cols]: [usize; 2], quantises_inputs: bool) -> Result<Content> {
    let (packing, blocks) = (Packing::new(LowBit::Mxfp4, [rows, cols]), cols.div_ceil(BLOCK));
    let packing = packing.or_else(|why| refuse!("the weight of `{}` cannot be held in 4 bits: {why}", scales.name))?;
    let unpack = move |piece: &Piece| {
        // Codes are moved in words of eight.
        let codes = reordered(&piece.tensor.read_slice(piece.index, rows * cols / 2)?, [rows, cols / 8], piece.order)?;
        let scales = reordered(&read_finite(&scales, piece.index, rows * blocks)?, [rows, blocks], piece.order)?;
        Ok(Unpacked { codes, scales, ..Unpacked::default() })
    };
    Ok(Content::low_bit(packing, quantises_inputs, unpack))
}
