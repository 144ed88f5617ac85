//! The settings of auto-round's own format, which borrows the layouts of other tools.

use super::format::{Format, with_rules};
use super::gptq::{AWQ, GPTQ_V1, GPTQ_V2};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::scales::WHOLE;
use crate::checkpoint::source::Settings;

pub fn configure(settings: Settings<'_>) -> Result<Vec<Format>> {
    settings.only("fmt", "e4m3")?;
    with_rules(settings, "extra_config", format)
}

fn format(settings: Settings<'_>) -> Result<Option<Format>> {
    let bits = settings.count("bits", 1, 32)?;
    if bits >= 16 {
        return Ok(None);
    }
    settings.absent("super_bits", "quantised scales are")?;
    let text = |key| settings.get(key).and_then(|value| value.as_str()).unwrap_or("int");
    let act_bits = settings.optional("act_bits", "a whole number", |bits| bits.as_u64())?.unwrap_or(16);
    let is_fp8 = act_bits == 8 && text("act_data_type").starts_with("fp");
    if act_bits < 16 && !is_fp8 && !settings.flag("act_dynamic", true)? {
        refuse!("`act_dynamic` in {} is false, but only FP8 activations may have static scales", settings.1);
    }
    let kinds =
        ["int", "fp", "fp8", "nv_fp", "nv_fp4", "mx_fp", "mx_fp4", "mx_fp4e2m1", "mx_fp_rceil", "mx_fp8", "mx_fp8e4m3"];
    let format = match settings.one_of("data_type", Some("int"), &kinds)? {
        "int" => integers(settings)?,
        "fp" | "fp8" => match settings.count("bits", 8, 8).map(|_| settings.get("group_size"))? {
            Some(size) if size == 0 => Format::Fp8([WHOLE; 2]),
            Some(size) if size.is_array() => Format::fp8_blocks(settings, "group_size")?,
            _ => Format::fp8_groups(settings)?,
        },
        "nv_fp" | "nv_fp4" => settings.count("bits", 4, 4).and_then(|_| Format::nvfp4(settings))?,
        _ if bits != 4 && bits != 8 => Format::unsupported(&format!("MXFP{bits}"), settings, "bits"),
        _ => settings.count("group_size", 32, 32).map(|_| if bits == 4 { Format::MXFP4 } else { Format::Mxfp8 })?,
    };
    Ok(Some(format.with_inputs(act_bits <= 8)))
}

fn integers(settings: Settings<'_>) -> Result<Format> {
    let symmetric = settings.flag("sym", true)?;
    let layouts = [
        ("auto_round:auto_gptq", GPTQ_V1),
        ("auto_round:gptq", GPTQ_V1),
        ("auto_round:gptqmodel", GPTQ_V2),
        ("auto_round", GPTQ_V2),
        ("auto_round:auto_awq", AWQ),
        ("auto_round:awq", AWQ),
    ];
    let names = layouts.map(|(name, _)| name);
    // With symmetric zero points, a wrong guess is noticed when they are read.
    let name = settings.one_of("packing_format", symmetric.then_some(names[0]), &names)?;
    let layout = layouts.into_iter().find(|(known, _)| *known == name).map_or(GPTQ_V1, |(_, layout)| layout);
    Format::integers(settings, "bits", false, layout, symmetric)
}
