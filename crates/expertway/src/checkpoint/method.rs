//! How a model is quantised, from its `quantization_config`.

use serde_json::{Map, Value};

use super::{
    config::{Settings, whole},
    refuse,
    scales::{BlockSize, STEP, WHOLE},
    shards::Shards,
    source::{CONFIG, Source},
};
use crate::{base::error::Result, numeric::fp8::BLOCK, quant::packed::layout::SCALE_INPUTS};

/// Where older GPTQ models keep their settings.
const GPTQ_CONFIG: &str = "quantize_config.json";
const GPTQ_FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];
const FLAG: &str = "true or false";

#[derive(Clone, Copy)]
pub(super) enum Method {
    Fp8(BlockSize),
    Int4(Int4),
    Mxfp4,
    /// By `expertway.transformers`.
    Saved,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Int4 {
    pub writer: Writer,
    /// [`WHOLE`] for a whole row.
    pub group_size: usize,
    /// Whether every zero point is 8.
    pub symmetric: bool,
    /// Whether groups are scattered over a row.
    pub act_order: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writer {
    /// It stores each zero point less one.
    GptqV1,
    GptqV2,
    Awq,
    CompressedTensors,
}

impl Method {
    /// `None` if the model is not quantised.
    pub fn read(config: &Map<String, Value>, source: &Source, shards: &Shards<'_>) -> Result<Option<Self>> {
        let objects = [Some(config), config.get("text_config").and_then(Value::as_object)];
        let Some(given) = objects.into_iter().flatten().find_map(|o| Settings(o, CONFIG).get("quantization_config"))
        else {
            let Some(codes) = shards.names().find(|name| name.ends_with(".qweight")) else { return Ok(None) };
            let Some(file) = source.find_first(&[GPTQ_CONFIG])? else {
                refuse!(
                    "`{codes}` is quantised, but {CONFIG} has no `quantization_config`, and the model has no \
                     {GPTQ_CONFIG}; one of them must say how"
                );
            };
            let json = file.json()?;
            let settings = Settings(&json, GPTQ_CONFIG);
            settings.optional("quant_method", "\"gptq\"", |method| (method == "gptq").then_some(()))?;
            return gptq(settings, None).map(Some);
        };
        let name = given["quant_method"].as_str().unwrap_or("an unnamed method");
        Ok(Some(match (name, given.as_object().map(|object| Settings(object, CONFIG))) {
            ("fp8", Some(settings)) => fp8(settings)?,
            ("gptq", Some(settings)) => {
                // A wrong version shows in symmetric zero points. In others it would not, so it is worth a download.
                let safe = given["sym"] == true || GPTQ_FORMAT_KEYS.iter().any(|key| settings.get(key).is_some());
                let beside = if safe { source.on_disk(GPTQ_CONFIG)? } else { source.find_first(&[GPTQ_CONFIG])? };
                let beside = beside.map(|file| file.json()).transpose()?;
                gptq(settings, beside.as_ref().map(|json| Settings(json, GPTQ_CONFIG)))?
            }
            ("awq", Some(settings)) => awq(settings)?,
            ("compressed-tensors", Some(settings)) => compressed_tensors(settings)?,
            ("mxfp4", _) => Self::Mxfp4,
            ("expertway", _) => Self::Saved,
            _ => refuse!(
                "it is quantised with {name:.80}, but only fp8, gptq, awq, compressed-tensors and mxfp4 are supported"
            ),
        }))
    }
}

fn fp8(settings: Settings<'_>) -> Result<Method> {
    settings.assume("fmt", "e4m3")?;
    settings.optional("activation_scheme", "dynamic or static", |scheme| {
        (scheme == "dynamic" || scheme == "static").then_some(())
    })?;
    let side = |value, step| whole(value).filter(|side| (1..WHOLE).contains(side) && side.is_multiple_of(step));
    let what = format!("a multiple of {STEP} and then a multiple of {BLOCK}, such as [128, 128]");
    let size = settings.optional("weight_block_size", &what, |size| match size.as_array()?.as_slice() {
        [rows, cols] => Some([side(rows, STEP)?, side(cols, BLOCK)?]),
        _ => None,
    })?;
    Ok(Method::Fp8(size.unwrap_or([WHOLE; 2])))
}

/// `beside` is a second file of settings, which may be the only one to give the version.
fn gptq(settings: Settings<'_>, beside: Option<Settings<'_>>) -> Result<Method> {
    four_bits(settings, "bits")?;
    let mut writer = None;
    for file in [Some(settings), beside].into_iter().flatten() {
        for key in GPTQ_FORMAT_KEYS {
            let named = file.optional(key, "\"gptq\" or \"gptq_v2\"", |format| match format.as_str()? {
                "gptq" => Some(Writer::GptqV1),
                "gptq_v2" => Some(Writer::GptqV2),
                _ => None,
            })?;
            if named.is_some() && writer.is_some() && named != writer {
                refuse!("`{key}` in {} contradicts another setting of GPTQ's version", file.1);
            }
            writer = writer.or(named);
        }
    }
    only(settings, "pack_dtype", "int32")?;
    absent(settings, "is_marlin_format", "Marlin's layout is")?;
    absent(settings, "adapter", "adapters are")?;
    settings.optional("dynamic", "free of other bit widths: mixed layers are not supported", |rules| {
        rules.as_object()?.values().all(|rule| rule.get("bits").is_none_or(|bits| bits == 4)).then_some(())
    })?;
    let flag = |key| settings.optional(key, FLAG, Value::as_bool).map(Option::unwrap_or_default);
    Ok(Method::Int4(Int4 {
        writer: writer.unwrap_or(Writer::GptqV1),
        group_size: group_size(settings)?,
        symmetric: flag("sym")?,
        act_order: flag("desc_act")? && !flag("static_groups")?,
    }))
}

fn awq(settings: Settings<'_>) -> Result<Method> {
    four_bits(settings, "bits")?;
    for key in ["version", "format", "checkpoint_format"] {
        only(settings, key, "gemm")?;
    }
    settings.optional("backend", "another: llm-awq's layout is not supported", |by| (by != "llm-awq").then_some(()))?;
    settings.optional("zero_point", "true", |zero_point| (zero_point == true).then_some(()))?;
    let group_size = group_size(settings)?;
    Ok(Method::Int4(Int4 { writer: Writer::Awq, group_size, symmetric: false, act_order: false }))
}

fn compressed_tensors(settings: Settings<'_>) -> Result<Method> {
    const FORMAT: &str = "pack-quantized";
    settings.required("format", &format!("{FORMAT:?}"), |format| (format == FORMAT).then_some(()))?;
    absent(settings, "transform_config", "transforms are")?;
    if let Some(sparsity) = settings.optional("sparsity_config", "an object", Value::as_object)? {
        only(Settings(sparsity, CONFIG), "format", "dense")?;
    }
    let groups = settings.required("config_groups", "an object of one or more objects", |groups| {
        groups.as_object()?.values().map(Value::as_object).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
    })?;
    let scheme = |group| {
        let group = Settings(group, CONFIG);
        only(group, "format", FORMAT)?;
        absent(group, "input_activations", "quantised activations are")?;
        absent(group, "output_activations", "quantised activations are")?;
        let weights = Settings(group.required("weights", "an object", Value::as_object)?, CONFIG);
        four_bits(weights, "num_bits")?;
        only(weights, "type", "int")?;
        let strategy = weights.required("strategy", "\"group\" or \"channel\"", |strategy| {
            strategy.as_str().filter(|name| ["group", "channel"].contains(name))
        })?;
        Ok(Int4 {
            writer: Writer::CompressedTensors,
            group_size: if strategy == "group" { group_size(weights)? } else { WHOLE },
            symmetric: weights.optional("symmetric", FLAG, Value::as_bool)?.unwrap_or(true),
            act_order: weights
                .get("actorder")
                .is_some_and(|order| order == "group" || order == "dynamic" || order == true),
        })
    };
    let schemes = groups.into_iter().map(scheme).collect::<Result<Vec<_>>>()?;
    if schemes.iter().any(|other| *other != schemes[0]) {
        refuse!("the `config_groups` in {CONFIG} quantise weights in different ways; mixed layers are not supported");
    }
    Ok(Method::Int4(schemes[0]))
}

fn four_bits(settings: Settings<'_>, key: &str) -> Result<()> {
    settings.required(key, "4: other bit widths are not supported", |bits| (whole(bits) == Some(4)).then_some(()))
}

fn group_size(settings: Settings<'_>) -> Result<usize> {
    settings.required("group_size", &format!("a multiple of {SCALE_INPUTS}, or -1 for a whole row"), |size| {
        let usable = whole(size).filter(|size| *size > 0 && size.is_multiple_of(SCALE_INPUTS));
        usable.or((size == -1).then_some(WHOLE))
    })
}

/// Refuses any value but `known`, in either case.
fn only(settings: Settings<'_>, key: &str, known: &str) -> Result<()> {
    let is_known = |value: &Value| value.as_str()?.eq_ignore_ascii_case(known).then_some(());
    settings.optional(key, &format!("{known:?}: no other is supported"), is_known).map(drop)
}

/// Refuses a setting unless it is false or empty.
fn absent(settings: Settings<'_>, key: &str, what_is: &str) -> Result<()> {
    let is_off = |value: &Value| (value == false || value.as_object().is_some_and(Map::is_empty)).then_some(());
    settings.optional(key, &format!("absent: {what_is} not supported"), is_off).map(drop)
}
