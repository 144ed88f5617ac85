//! NVFP4: codes, two to a byte, their E4M3 scales, and a global scale for each matrix.

use safetensors::Dtype::{F8_E4M3, U8};

use super::module::{Matrices, Module};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::piece::{Content, Piece, reordered};
use crate::checkpoint::scales::{read_finite, widened};
use crate::checkpoint::source::{FLOATS, FileTensor};
use crate::quant::formats::LowBit;
use crate::quant::packed::{Packing, Unpacked};

/// The inputs that share a scale. A checkpoint may have a multiple of it.
pub const BLOCK: usize = 16;
/// modelopt multiplies by its global scale, and the others divide by theirs.
const MULTIPLIER: &str = ".weight_scale_2";
const DIVISOR: &str = ".weight_global_scale";

pub fn take(module: &mut Module<'_>, group_size: usize, matrices: Matrices) -> Result<(FileTensor, Content)> {
    let Matrices { rows, cols, .. } = matrices;
    let packing = Packing::new(LowBit::Nvfp4, [rows, cols]);
    let packing = packing.or_else(|why| refuse!("`{}` cannot be held in 4 bits: {why}", module.name()))?;
    let (is_plain, count) = (module.find(".weight").is_some(), cols.div_ceil(group_size));
    let end = if is_plain { ".weight" } else { ".weight_packed" };
    let along_outputs = matrices.shape(&[cols, rows / 2]);
    if matrices.count.is_some() && module.find(end).is_some_and(|(_, codes)| codes.shape == along_outputs) {
        refuse!("`{}` has its groups along the outputs, but they must run along the inputs", module.name());
    }
    let codes = module.required(end, &[U8], &matrices.stored([rows, cols / 2]))?;
    let scales = module.required(".weight_scale", &[F8_E4M3], &matrices.stored([rows, count]))?;
    let divides = module.find(DIVISOR).is_some() || !is_plain && module.find(MULTIPLIER).is_none();
    let global = module.per_matrix(if divides { DIVISOR } else { MULTIPLIER }, FLOATS, matrices)?;

    let unpack = move |piece: &Piece| {
        let codes = reordered(&piece.tensor.read_slice(piece.index, rows * cols / 2)?, [rows, cols / 2], piece.order)?;
        let stored = reordered(&read_finite(&scales, piece.index, rows * count)?, [rows, count], piece.order)?;
        let groups = || (0..packing.groups()).map(|group| group * BLOCK / group_size);
        let mut scales: Vec<u8> = stored.chunks(count).flat_map(|row| groups().map(|group| row[group])).collect();
        let of_rows = matrices.of_each_row(&global, piece.index)?;
        for (value, row) in widened(&of_rows, global.dtype()).zip(stored.chunks(count)) {
            // auto-round gives a matrix of zeros a divisor of 0.
            let is_zero = value == 0.0 && row.iter().all(|&scale| scale == 0);
            let multiplier = if divides && !is_zero { value.recip() } else { value };
            if !multiplier.is_finite() {
                refuse!("`{}` holds {value}, but scales are divided by it; quantise the model again", global.name);
            }
            scales.extend(multiplier.to_le_bytes());
        }
        Ok(Unpacked { codes, scales, ..Unpacked::default() })
    };
    Ok((codes, Content::low_bit(packing, false, unpack)))
}
