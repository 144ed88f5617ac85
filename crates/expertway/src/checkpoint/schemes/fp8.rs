//! FP8 weights with a scale for each block, as DeepSeek-V3 has them, or for each matrix.

use super::scheme::{Reader, Scheme};
use crate::{
    base::error::Result,
    checkpoint::{
        scales::{STEP, WHOLE},
        source::settings::{Settings, whole},
    },
    numeric::fp8::BLOCK,
};

pub const SCHEME: Scheme = Scheme { method: "fp8", tensors: &[], configure: |settings, _| configure(settings) };

fn configure(settings: Settings<'_>) -> Result<Reader> {
    settings.only("fmt", "e4m3")?;
    settings.optional("activation_scheme", "dynamic or static", |scheme| {
        (scheme == "dynamic" || scheme == "static").then_some(())
    })?;
    let side = |value, step| whole(value).filter(|side| (1..WHOLE).contains(side) && side.is_multiple_of(step));
    let what = format!("a multiple of {STEP} and then a multiple of {BLOCK}, such as [128, 128]");
    let size = settings.optional("weight_block_size", &what, |size| match size.as_array()?.as_slice() {
        [rows, cols] => Some([side(rows, STEP)?, side(cols, BLOCK)?]),
        _ => None,
    })?;
    Ok(Reader::Fp8(size.unwrap_or([WHOLE; 2])))
}
