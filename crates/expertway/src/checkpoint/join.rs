//! Joins quantised pieces, such as a gate and an up projection, into one packed matrix with the same values.

use super::error::refuse;
use super::piece::{Content, Piece};
use super::scales::{MX_BLOCK, Scales};
use crate::base::{Error, Result};
use crate::numeric::DType;
use crate::quant::codec::Zeros;
use crate::quant::formats::LowBit;
use crate::quant::packed::{Packing, Unpacked};

pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The packing that holds the values of all `pieces`, or else two of them that none can hold together.
///
/// Integers may differ in their widths and zero points, and without act-order in their group sizes.
pub fn common_packing(pieces: &[Piece]) -> std::result::Result<Option<Packing>, [&Piece; 2]> {
    pieces.iter().try_fold(pieces[0].packing(), |all, piece| match (all, piece.packing()) {
        (all, own) if all == own => Ok(all),
        (Some(all), Some(own))
            if [all, own].iter().all(|packing| packing.element().is_integer())
                && Packing { format: all.format, group_size: all.group_size, zeros: all.zeros, ..own } == all
                && (!all.reordered || all.group_size == own.group_size) =>
        {
            let format = if all.format == own.format { all.format } else { LowBit::Int8 };
            let zeros = if all.zeros == own.zeros { all.zeros } else { Zeros::Integer };
            Ok(Some(Packing { format, group_size: gcd(all.group_size, own.group_size), zeros, ..all }))
        }
        _ => Err([&pieces[0], piece]),
    })
}

/// The packing for an FP8 matrix of `shape`, whose pieces have `scales` that serve `group_size` inputs at least.
pub fn fp8_packing(scales: &[&Scales], shape: [usize; 2], group_size: usize) -> Result<Packing> {
    if scales.iter().all(|own| own.size[1] == MX_BLOCK && own.tensor.dtype() == DType::U8) {
        return Packing::new(LowBit::Mxfp8, shape);
    }
    // Bfloat16 holds every power of two that E8M0 does.
    let is_narrow = scales.iter().all(|own| matches!(own.tensor.dtype(), DType::U8 | DType::BF16));
    let dtype = if is_narrow { DType::BF16 } else { DType::F32 };
    Packing::new(LowBit::Fp8Groups, shape)?.group_size(group_size)?.scale_dtype(dtype)
}

/// Repeats the scales or zero points of a matrix in the packing `from`, for the smaller groups of `to`.
fn regrouped(values: Vec<u8>, from: Packing, to: Packing) -> Vec<u8> {
    if values.is_empty() || from.group_size == to.group_size {
        return values;
    }
    let size = values.len() / (from.outputs * from.groups());
    let starts = (0..to.groups()).map(|group| group * to.group_size / from.group_size * size);
    let rows = values.chunks_exact(from.groups() * size);
    rows.flat_map(|row| starts.clone().flat_map(move |start| &row[start..start + size])).copied().collect()
}

/// The same values with the width, groups and kind of zero points of `to`.
fn converted(mut parts: Unpacked<Vec<u8>>, from: Packing, to: Packing) -> Unpacked<Vec<u8>> {
    if from.zeros != to.zeros {
        parts.zeros = vec![from.element().middle(); from.outputs * from.groups()];
    }
    if from.format != to.format {
        let rise = to.element().middle() - from.element().middle();
        parts.codes = parts.codes.iter().flat_map(|two| [(two & 15) + rise, (two >> 4) + rise]).collect();
        parts.zeros.iter_mut().for_each(|zero| *zero += rise);
    }
    Unpacked { scales: regrouped(parts.scales, from, to), zeros: regrouped(parts.zeros, from, to), ..parts }
}

fn fp8_parts(piece: &Piece, scales: &Scales, packing: Packing) -> Result<Unpacked<Vec<u8>>> {
    let (scale, size) = (scales.read(piece.index)?, packing.scale_dtype.bytes());
    let places = (0..piece.rows).flat_map(|row| (0..packing.groups()).map(move |group| (row, group)));
    // E8M0 is the exponent field of an `f32`, and bfloat16 is its upper half.
    let dropped = if size == 1 { 23 } else { 32 - 8 * size };
    let bits = places.map(|(row, group)| scale(row, group * packing.group_size).to_bits() >> dropped);
    let scales = bits.flat_map(|bits| bits.to_le_bytes().into_iter().take(size)).collect();
    Ok(Unpacked { codes: piece.elements()?, scales, ..Unpacked::default() })
}

/// Packs the matrix whose rows are those of quantised `pieces`, one after another.
pub fn pack(pieces: &[Piece], packing: Packing, out: &mut [u8]) -> Result<()> {
    let [mut codes, mut scales, mut zeros, mut global_scales] = [const { Vec::new() }; 4];
    let (mut groups, first) = (None, &pieces[0].tensor.name);
    for piece in pieces {
        let own = match &piece.content {
            Content::LowBit(stored) => converted((stored.unpack)(piece)?, stored.packing, packing),
            Content::Fp8(scales) => fp8_parts(piece, scales, packing)?,
            _ => continue,
        };
        if *groups.get_or_insert_with(|| own.groups.clone()) != own.groups {
            refuse!("`{first}` and `{}` have different act-orders, but gate and up must share one", piece.tensor.name);
        }
        let (by_group, global) = own.scales.split_at(piece.rows * packing.groups() * packing.scale_dtype.bytes());
        codes.extend(own.codes);
        scales.extend(by_group);
        global_scales.extend(global);
        zeros.extend(own.zeros);
    }
    let parts: [&[u8]; 5] = [&codes, &scales, &zeros, &groups.unwrap_or_default(), &global_scales];
    packing.pack_parts(parts, out).map_err(|why| Error::Checkpoint(format!("cannot use `{first}`: {why}")))
}
