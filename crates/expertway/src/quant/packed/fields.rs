//! A packing as plain numbers, which is how the Python front holds one. They are never saved.

use super::{LowBit, Packing, Zeros};
use crate::{
    base::error::{Error, Result},
    numeric::dtype::{DTYPE_CODES, dtype_code},
};

const FORMATS: [LowBit; 4] = [LowBit::Int4, LowBit::Fp6E3M2, LowBit::Fp6E2M3, LowBit::Mxfp4];
const ZEROS: [Zeros; 3] = [Zeros::Symmetric, Zeros::Integer, Zeros::Float];

/// Format, outputs, inputs, group size, type of the scales, zeros, and whether it is reordered.
pub type PackingFields = [usize; 7];

/// The numbers that describe `packing`.
pub fn packing_fields(packing: Packing) -> PackingFields {
    let Packing { format, outputs, inputs, group_size, scale_dtype, zeros, reordered } = packing;
    let format = FORMATS.iter().take_while(|&&known| known != format).count();
    let zeros = ZEROS.iter().take_while(|&&known| known != zeros).count();
    [format, outputs, inputs, group_size, dtype_code(scale_dtype) as usize, zeros, reordered.into()]
}

/// What the codes of `packing` stand for.
pub fn packing_format(packing: Packing) -> LowBit {
    packing.format
}

/// The packing that `fields` describe. Those that its format does not have are ignored.
pub fn packing_from_fields(fields: PackingFields) -> Result<Packing> {
    let [format, outputs, inputs, group_size, scale_dtype, zeros, reordered] = fields;
    let (Some(&format), Some(&scale_dtype), Some(&zeros)) =
        (FORMATS.get(format), DTYPE_CODES.get(scale_dtype), ZEROS.get(zeros))
    else {
        return Err(Error::Value(format!("{fields:?} describes no low-bit weight")));
    };
    let packing = Packing::new(format, [outputs, inputs])?;
    match format {
        LowBit::Mxfp4 => Ok(packing),
        LowBit::Fp6E3M2 | LowBit::Fp6E2M3 => packing.scale_dtype(scale_dtype),
        LowBit::Int4 => {
            let packing = packing.scale_dtype(scale_dtype)?.group_size(group_size)?.zeros(zeros)?;
            if reordered == 0 { Ok(packing) } else { packing.reordered() }
        }
    }
}
