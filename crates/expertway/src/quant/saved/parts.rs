//! Finds a weight's format from the types and shapes of its saved tensors.

use std::collections::BTreeMap;

use crate::base::{Error, Result, require};
use crate::numeric::DType;
use crate::quant::codec::{Scaling, Zeros};
use crate::quant::formats::LowBit;
use crate::quant::formats::fp8::check_fp8_shapes;
use crate::quant::packed::Packing;
use crate::runtime::{FLOATS, require_matrices};

/// PyTorch's name for E8M0, which the library holds as bytes.
pub(super) const E8M0: &str = "float8_e8m0fnu";

/// The type, by PyTorch's name for it, and the shape of each named tensor.
pub type PartShapes = BTreeMap<String, (String, Vec<usize>)>;

/// The position of a part's type in `dtypes`, and its shape.
fn part<'a>(parts: &'a PartShapes, name: &str, dtypes: &[&str]) -> Result<(usize, &'a [usize])> {
    let (dtype, shape) = parts.get(name).ok_or_else(|| Error::Type(format!("`{name}` is missing")))?;
    let position = dtypes.iter().position(|known| known == dtype);
    let wrong = || Error::Type(format!("`{name}` is {dtype}, but must be {}", dtypes.join(" or ")));
    Ok((position.ok_or_else(wrong)?, shape))
}

/// Checks the parts of an FP8 weight, and returns its shape.
pub(super) fn fp8_shape(parts: &PartShapes, block_rows: usize) -> Result<Vec<usize>> {
    let (_, shape) = part(parts, "codes", &[DType::F8E4M3.name()])?;
    let scale_dtypes = Vec::from_iter(FLOATS.iter().map(|dtype| dtype.name()).chain([E8M0]));
    check_fp8_shapes(shape, part(parts, "scales", &scale_dtypes)?.1, block_rows)?;
    Ok(shape.to_vec())
}

/// Checks the parts of a low-bit weight, and returns its packing and its shape. `group_size` is -1 for a whole row, and
/// is ignored unless `format` has a choice of it.
pub fn packing_of_parts(format: LowBit, group_size: i64, parts: &PartShapes) -> Result<(Packing, Vec<usize>)> {
    let (bits, byte) = (format.codec().element.bits, DType::U8.name());
    let (_, codes) = part(parts, "codes", &[byte])?;
    let [_, outputs, row_bytes] = require_matrices("codes", codes)?;
    require!(
        row_bytes.is_multiple_of(bits),
        "`codes` has shape {codes:?}, but a row must be a multiple of {bits} bytes, which hold 8 inputs"
    );
    let experts = &codes[..codes.len() - 2];
    let shape = [experts, &[outputs, (row_bytes / bits).saturating_mul(8)]].concat();

    let mut packing = Packing::for_argument("codes", format, &shape)?;
    if packing.scaling() == Scaling::Mx {
        part(parts, "scales", &[byte, E8M0])?;
    } else if packing.scaling() == Scaling::Nv {
        part(parts, "scales", &[DType::F8E4M3.name()])?;
        part(parts, "global_scales", &[DType::F32.name()])?;
    } else {
        packing.scale_dtype =
            FLOATS[part(parts, "scales", &Vec::from_iter(FLOATS.iter().map(|dtype| dtype.name())))?.0];
    }
    if packing.is_grouped() {
        packing = packing.signed_group_size(group_size)?;
    }
    if parts.contains_key("zeros") {
        let (position, _) = part(parts, "zeros", &[byte, packing.scale_dtype.name()])?;
        packing = packing.zeros([Zeros::Integer, Zeros::Float][position])?;
    }
    if parts.contains_key("groups") {
        part(parts, "groups", &[DType::I32.name()])?;
        packing = packing.reordered()?;
    }

    let groups = if packing.is_grouped() { format!(" in groups of {}", packing.group_inputs()) } else { String::new() };
    for (name, matrix, _) in packing.parts() {
        let (found, wanted) = (&parts[name].1, [experts, &matrix].concat());
        require!(
            *found == wanted,
            "`{name}` has shape {found:?}, but must be {wanted:?} for `codes` of shape {codes:?}{groups}"
        );
    }
    Ok((packing, shape))
}
