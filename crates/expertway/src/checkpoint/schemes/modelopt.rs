//! The settings of NVIDIA's Model Optimizer.

use super::format::{Format, no_transforms, with_rules};
use crate::base::Result;
use crate::checkpoint::scales::WHOLE;
use crate::checkpoint::source::Settings;
use crate::numeric::BLOCK;

/// Where older models keep their settings.
pub const OWN_FILE: &str = "hf_quant_config.json";

/// Values of `quant_algo`, by a part of them, whose tensors fit no supported format.
const UNSUPPORTED: [(&str, &str); 6] = [
    ("NVFP4", "NVFP4"),
    ("MXFP8", "MXFP8"),
    ("FP8_PER_CHANNEL", "FP8 by channel"),
    ("W8A", "int8"),
    ("INT8", "int8"),
    ("_AWQ", "modelopt's int4, with its `pre_quant_scale`,"),
];

pub fn configure(settings: Settings<'_>) -> Result<Vec<Format>> {
    let settings = settings.object("quantization")?.unwrap_or(settings);
    no_transforms(settings)?;
    with_rules(settings, "quantized_layers", format)
}

fn format(settings: Settings<'_>) -> Result<Option<Format>> {
    let what = "FP8, FP8_PB_WO, MXFP4, W4A16_MXFP4, W4A8_MXFP4_FP8 or MIXED_PRECISION";
    settings.required("quant_algo", what, |name| match name.as_str()?.to_uppercase().as_str() {
        "MIXED_PRECISION" => Some(Ok(None)),
        "FP8" => Some(Ok(Some(Format::Fp8([WHOLE; 2])))),
        "FP8_PB_WO" if settings.get("group_size").is_none() => Some(Ok(Some(Format::Fp8([BLOCK; 2])))),
        "FP8_PB_WO" => Some(Format::fp8_blocks(settings, "group_size").map(Some)),
        "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8" => {
            let size = settings.get("group_size").map(|_| settings.count("group_size", 32, 32));
            Some(size.transpose().map(|_| Some(Format::Mxfp4)))
        }
        other => {
            let (_, name) = UNSUPPORTED.iter().find(|(part, _)| other.contains(part))?;
            Some(Ok(Some(Format::unsupported(name, settings, "quant_algo"))))
        }
    })?
}
