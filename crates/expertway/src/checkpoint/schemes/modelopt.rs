//! The settings of NVIDIA's Model Optimizer.

use super::compressed_tensors::UNPACKED;
use super::format::{Format, no_transforms, with_rules};
use super::integers::{Integers, Layout};
use crate::base::Result;
use crate::checkpoint::scales::WHOLE;
use crate::checkpoint::source::Settings;
use crate::numeric::BLOCK;

/// Where older models keep their settings.
pub const OWN_FILE: &str = "hf_quant_config.json";

/// Values of `quant_algo`, by a part of them, that do more than multiply by a decoded weight.
const UNSUPPORTED: [(&str, &str); 3] = [
    ("_AWQ", "modelopt's AWQ, with its `pre_quant_scale`,"),
    ("_SVD", "SVDQuant, with its `pre_quant_scale` and its adapter,"),
    ("_SQ_", "SmoothQuant, with its `pre_quant_scale` and its static int8 activations,"),
];
const INT8: Layout = Layout { squeezes_scales: true, ..UNPACKED };

pub fn configure(settings: Settings<'_>) -> Result<Vec<Format>> {
    let settings = settings.object("quantization")?.unwrap_or(settings);
    no_transforms(settings)?;
    with_rules(settings, "quantized_layers", format)
}

fn format(settings: Settings<'_>) -> Result<Option<Format>> {
    let what = "FP8, FP8_PER_CHANNEL_PER_TOKEN, FP8_PB_WO, MXFP8, W8A16, MXFP4, W4A16_MXFP4, W4A8_MXFP4_FP8, NVFP4, \
                W4A16_NVFP4, W4A8_NVFP4_FP8 or MIXED_PRECISION";
    let mx =
        |format| settings.get("group_size").map_or(Ok(32), |_| settings.count("group_size", 32, 32)).map(|_| format);
    settings.required("quant_algo", what, |name| {
        let format = match name.as_str()?.to_uppercase().as_str() {
            "MIXED_PRECISION" => return Some(Ok(None)),
            "FP8" => Ok(Format::Fp8([WHOLE; 2])),
            "FP8_PER_CHANNEL_PER_TOKEN" => Ok(Format::Fp8([1, WHOLE])),
            "FP8_PB_WO" if settings.get("group_size").is_none() => Ok(Format::Fp8([BLOCK; 2])),
            "FP8_PB_WO" => Format::fp8_blocks(settings, "group_size"),
            "MXFP8" => mx(Format::Mxfp8),
            "W8A16" => Ok(Format::Integers(Integers::new(8, INT8, WHOLE, true))),
            "W4A16_MXFP4" => mx(Format::MXFP4),
            "MXFP4" | "W4A8_MXFP4_FP8" => mx(Format::MXFP4.with_inputs(true)),
            "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8" => Format::nvfp4(settings),
            other => {
                let (_, name) = UNSUPPORTED.iter().find(|(part, _)| other.contains(part))?;
                Ok(Format::unsupported(name, settings, "quant_algo"))
            }
        };
        Some(format.map(Some))
    })?
}
