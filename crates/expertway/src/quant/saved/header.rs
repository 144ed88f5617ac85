//! Version 1 of a saved weight's header. Later releases must read it, so no number here may change its meaning.
//!
//! The header repeats what the tensors show, so that a lost or truncated tensor cannot pass for another weight.

use super::parts::{PartShapes, fp8_shape, packing_of_parts};
use crate::base::{Error, Result, require};
use crate::numeric::DType;
use crate::quant::codec::{Scaling, Zeros};
use crate::quant::format::WeightFormat;
use crate::quant::formats::{LowBit, fp8};
use crate::runtime::require_matrices;

const VERSION: i64 = 1;
const DTYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
/// `experts` is 0 for a single matrix. `block` is the inputs of a group that the caller chose,
/// or the rows of an FP8 block, or else 0.
pub const HEADER_FIELDS: [&str; 9] =
    ["version", "format", "dtype", "experts", "outputs", "inputs", "block", "zeros", "reordered"];

/// The header of a quantised weight of `shape`, which is decoded to `dtype` by default.
pub fn write_header(format: WeightFormat, shape: &[usize], dtype: DType) -> Result<[i64; 9]> {
    let [experts, outputs, inputs] = require_matrices("weight", shape)?.map(|size| size as i64);
    let experts = if shape.len() == 3 { experts } else { 0 };
    let Some(dtype) = DTYPES.iter().position(|&known| known == dtype) else {
        return Err(Error::Type(format!("`dtype` is {dtype}, but must be bfloat16, float16 or float32")));
    };
    let (number, block, zeros, reordered) = match format {
        WeightFormat::Plain => return Err(Error::Type("`weight` is a plain tensor, but must be quantised".into())),
        WeightFormat::Fp8 { block_rows } => (fp8::SAVED_NUMBER, block_rows, Zeros::Symmetric, false),
        WeightFormat::Packed(packing) => {
            let block = if packing.is_grouped() { packing.group_inputs() } else { 0 };
            (packing.format.codec().saved_number, block, packing.zeros, packing.reordered)
        }
    };
    Ok([VERSION, number, dtype as i64, experts, outputs, inputs, block as i64, zeros as i64, reordered.into()])
}

/// Checks a header against the tensors beside it, and returns the weight's format, shape and default type.
///
/// Errors put `prefix` before the header's name.
pub fn read_header(prefix: &str, header: &[i64], parts: &PartShapes) -> Result<(WeightFormat, Vec<usize>, DType)> {
    let name = format!("`{prefix}header`");
    if let Some(&version) = header.first() {
        let advice = if version > VERSION { "load it with a newer Expertway" } else { "`state` is damaged" };
        require!(
            version == VERSION,
            "{name} has version {version}, but this release reads version {VERSION}; {advice}"
        );
    }
    let &[_, number, dtype, _, _, _, block, zeros, reordered] = header else {
        let (found, wanted) = (header.len(), HEADER_FIELDS.len());
        return Err(Error::Value(format!("{name} has {found} values, but must have {wanted}; `state` is damaged")));
    };
    for (field, value, choices) in [
        ("format", number, 1 + LowBit::ALL.len()),
        ("dtype", dtype, DTYPES.len()),
        ("zeros", zeros, Zeros::ALL.len()),
        ("reordered", reordered, 2),
    ] {
        let last = choices as i64 - 1;
        require!((0..=last).contains(&value), "{name} has {field} {value}, but this release knows only 0 to {last}");
    }

    let low_bit = LowBit::ALL.iter().find(|format| format.codec().saved_number == number);
    let is_nv = low_bit.is_some_and(|format| format.codec().scaling == Scaling::Nv);
    let needed = [
        ("codes", true),
        ("global_scales", is_nv),
        ("groups", reordered != 0),
        ("scales", true),
        ("zeros", zeros != 0),
    ];
    let needed = Vec::from_iter(needed.into_iter().filter_map(|(part, is_needed)| is_needed.then_some(part)));
    let found = Vec::from_iter(parts.keys());
    require!(found == needed, "`state` has {found:?} beside {name}, but that calls for {needed:?}");

    let described = match low_bit {
        Some(&format) => packing_of_parts(format, block, parts).map(|(own, shape)| (WeightFormat::Packed(own), shape)),
        None => WeightFormat::fp8(block).and_then(|format| Ok((format, fp8_shape(parts, block as usize)?))),
    };
    let (format, shape) =
        described.map_err(|why| Error::Value(format!("the tensors beside {name} make no weight: {why}")))?;
    let dtype = DTYPES[dtype as usize];
    for ((field, said), found) in HEADER_FIELDS.iter().zip(header).zip(write_header(format, &shape, dtype)?) {
        require!(*said == found, "{name} has {field} {said}, but the tensors have {found}; `state` is damaged");
    }
    Ok((format, shape, dtype))
}
