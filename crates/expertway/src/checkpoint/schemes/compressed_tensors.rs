//! The settings of compressed-tensors, which llm-compressor writes.

use std::collections::BTreeMap;

use serde_json::Value;

use super::format::Format;
use super::integers::{Integers, Layout};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::scales::WHOLE;
use crate::checkpoint::source::{Settings, whole};

const PACKED: Layout = Layout {
    codes: ".weight_packed",
    scales: ".weight_scale",
    zeros: ".weight_zero_point",
    groups: ".weight_g_idx",
    shape: Some(".weight_shape"),
    bytes: false,
    transposed: false,
    words_along_n: false,
    places: [0, 1, 2, 3, 4, 5, 6, 7],
    squeezes_scales: false,
    stores_symmetric_zeros: false,
    zero_offset: 0,
};
pub const UNPACKED: Layout = Layout { codes: ".weight", bytes: true, ..PACKED };

const GROUP_KEYS: &str = "targets weights input_activations format";
const WEIGHT_KEYS: &str = "num_bits type symmetric strategy group_size block_structure actorder scale_dtype zp_dtype \
    observer observer_kwargs";

pub fn configure(settings: Settings<'_>) -> Result<Vec<Format>> {
    settings.absent("moe_sparsity_config", "experts that were pruned or replaced are")?;
    // Each kind of compression has a config of its own. Other keys are notes, which compressed-tensors ignores too.
    let mut configs = settings.0.keys().filter(|key| key.ends_with("_config") && *key != "sparsity_config");
    configs.try_for_each(|key| settings.absent(key, "it is unknown, or"))?;
    settings.object("sparsity_config")?.map_or(Ok(()), |sparsity| sparsity.only("format", "dense"))?;
    let mut formats = Vec::new();
    for (_, group) in settings.objects("config_groups")? {
        group.absent("output_activations", "quantised outputs are")?;
        group.known(GROUP_KEYS)?;
        if let Some(inputs) = group.object("input_activations")? {
            let is = |key, value: &str| inputs.get(key).is_some_and(|found| found == value);
            let is_fp8 = is("type", "float") && inputs.get("num_bits").is_none_or(|bits| bits == 8);
            if !is_fp8 && inputs.get("dynamic").is_none_or(|dynamic| dynamic == false) {
                refuse!("`input_activations` in {} have static scales, which only FP8 ones may have", settings.1);
            }
        }
        formats.extend(format_of_group(settings, group)?);
    }
    if formats.is_empty() {
        refuse!("`config_groups` in {} must have a group with `weights`", settings.1);
    }
    Ok(formats)
}

/// Each group's targets, with its format. There are none if two groups contradict each other.
pub fn targets<'a>(settings: Settings<'a>) -> Result<BTreeMap<&'a str, Format>> {
    let names = |all: &'a Value| all.as_array()?.iter().map(Value::as_str).collect::<Option<Vec<_>>>();
    let mut targets = BTreeMap::new();
    for (_, group) in settings.objects("config_groups")? {
        let Some(format) = format_of_group(settings, group)? else { continue };
        for name in group.optional("targets", "a list of strings", names)?.unwrap_or_default() {
            if targets.insert(name, format.clone()).is_some_and(|other| other != format) {
                return Ok(BTreeMap::new());
            }
        }
    }
    Ok(targets)
}

fn format_of_group(settings: Settings<'_>, group: Settings<'_>) -> Result<Option<Format>> {
    let named = if group.get("format").is_some() { group } else { settings };
    let is_narrow =
        |inputs: Settings<'_>| inputs.get("num_bits").is_none_or(|bits| whole(bits).is_some_and(|bits| bits <= 8));
    let quantises_inputs = group.object("input_activations")?.is_some_and(is_narrow);
    group.object("weights")?.map(|weights| Ok(format(named, weights)?.with_inputs(quantises_inputs))).transpose()
}

/// `named` has the name of the layout.
fn format(named: Settings<'_>, weights: Settings<'_>) -> Result<Format> {
    const LAYOUTS: [&str; 7] = [
        "pack-quantized",
        "int-quantized",
        "float-quantized",
        "naive-quantized",
        "mxfp4-pack-quantized",
        "nvfp4-pack-quantized",
        "mxfp8-quantized",
    ];
    let is_float = weights.one_of("type", Some("int"), &["int", "float"])? == "float";
    if named.get("format").is_some_and(|name| name == "mxfp6-pack-quantized") {
        return Ok(Format::unsupported("MXFP6", named, "format"));
    }
    let layout = named.one_of("format", None, &LAYOUTS)?;
    weights.known(WEIGHT_KEYS)?;
    let symmetric = weights.flag("symmetric", true)?;
    if layout != "naive-quantized" {
        let what = if LAYOUTS[..2].contains(&layout) { "int" } else { "float" };
        weights.one_of("type", Some("int").filter(|int| *int == what), &[what])?;
    }
    if !is_float {
        let strategy = weights.one_of("strategy", None, &["group", "channel", "tensor"])?;
        let layout = if layout == "pack-quantized" { PACKED } else { UNPACKED };
        let act_order = weights.get("actorder").is_some_and(|by| by == "group" || by == "dynamic" || by == true);
        return Ok(match Format::integers(weights, "num_bits", strategy != "group", layout, symmetric)? {
            Format::Integers(own) => Format::Integers(Integers { one_scale: strategy == "tensor", act_order, ..own }),
            other => other,
        });
    }
    weights.optional("symmetric", "true for float codes", |_| symmetric.then_some(()))?;
    let bits = if layout.contains("fp4") { 4 } else { 8 };
    weights.count("num_bits", bits, bits)?;
    match layout {
        "mxfp4-pack-quantized" => weights.count("group_size", 32, 32).map(|_| Format::MXFP4),
        "mxfp8-quantized" => weights.count("group_size", 32, 32).map(|_| Format::Mxfp8),
        "nvfp4-pack-quantized" => Format::nvfp4(weights),
        _ => match weights.one_of("strategy", None, &["tensor", "block", "channel", "group"])? {
            "tensor" => Ok(Format::Fp8([WHOLE; 2])),
            "block" => Format::fp8_blocks(weights, "block_structure"),
            "channel" => Ok(Format::Fp8([1, WHOLE])),
            _ => Format::fp8_groups(weights),
        },
    }
}
