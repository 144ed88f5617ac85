//! MXFP4 as gpt-oss stores it: a tensor of codes and one of E8M0 scales, each for all experts.

use std::sync::Arc;

use safetensors::Dtype::{F8_E8M0, U8};

use super::scheme::{Module, Reader, Scheme};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::piece::{Content, Piece, reordered};
use crate::checkpoint::scales::read_finite;
use crate::checkpoint::source::FileTensor;
use crate::quant::formats::LowBit;
use crate::quant::packed::{Packing, Unpacked};

pub const SCHEME: Scheme =
    Scheme { method: "mxfp4", tensors: &["_blocks", "_scales"], configure: |_, _| Ok(Reader::LowBit(Box::new(take))) };

/// The inputs that share a scale.
const BLOCK: usize = 32;

fn take(module: &mut Module<'_>, shape: &[usize]) -> Result<Option<(FileTensor, Content)>> {
    let &[experts, rows, cols] = shape else { return Ok(None) };
    if !cols.is_multiple_of(BLOCK) {
        refuse!("`{}` has {cols} inputs, but blocks of MXFP4 need a multiple of {BLOCK}", module.name());
    }
    let blocks = cols / BLOCK;
    let codes = module.required("_blocks", &[U8, F8_E8M0], &[experts, rows, blocks, BLOCK / 2])?;
    let scales = module.required("_scales", &[U8, F8_E8M0], &[experts, rows, blocks])?;
    let unpack = move |piece: &Piece| {
        // Codes are moved in words of eight.
        let codes = reordered(&piece.tensor.read_slice(piece.index, rows * cols / 2)?, [rows, cols / 8], piece.order)?;
        let scales = reordered(&read_finite(&scales, piece.index, rows * blocks)?, [rows, blocks], piece.order)?;
        Ok(Unpacked { codes, scales, ..Unpacked::default() })
    };
    Ok(Some((codes, Content::LowBit(Packing::new(LowBit::Mxfp4, [rows, cols])?, Arc::new(unpack)))))
}
