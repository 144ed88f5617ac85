//! compressed-tensors' `pack-quantized` format.

use serde_json::Value;

use super::int4::{Int4, Layout, four_bits, group_size};
use super::scheme::{Reader, Scheme};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::scales::WHOLE;
use crate::checkpoint::source::{CONFIG, Settings};

pub const SCHEME: Scheme = Scheme {
    method: "compressed-tensors",
    tensors: &[LAYOUT.codes, LAYOUT.scales, LAYOUT.zeros, LAYOUT.groups, LAYOUT.shape.unwrap()],
    configure: |settings, _| configure(settings),
};

const LAYOUT: Layout = Layout {
    codes: ".weight_packed",
    scales: ".weight_scale",
    zeros: ".weight_zero_point",
    groups: ".weight_g_idx",
    shape: Some(".weight_shape"),
    transposed: false,
    words_along_n: false,
    nibbles: [0, 1, 2, 3, 4, 5, 6, 7],
    stores_symmetric_zeros: false,
    zero_offset: 0,
};

fn configure(settings: Settings<'_>) -> Result<Reader> {
    const FORMAT: &str = "pack-quantized";
    settings.required("format", &format!("{FORMAT:?}"), |format| (format == FORMAT).then_some(()))?;
    settings.absent("transform_config", "transforms are")?;
    if let Some(sparsity) = settings.optional("sparsity_config", "an object", Value::as_object)? {
        Settings(sparsity, CONFIG).only("format", "dense")?;
    }
    let groups = settings.required("config_groups", "an object of one or more objects", |groups| {
        groups.as_object()?.values().map(Value::as_object).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
    })?;
    let scheme = |group| {
        let group = Settings(group, CONFIG);
        group.only("format", FORMAT)?;
        group.absent("input_activations", "quantised activations are")?;
        group.absent("output_activations", "quantised activations are")?;
        let weights = Settings(group.required("weights", "an object", Value::as_object)?, CONFIG);
        four_bits(weights, "num_bits")?;
        weights.only("type", "int")?;
        let strategy = weights.required("strategy", "\"group\" or \"channel\"", |strategy| {
            strategy.as_str().filter(|name| ["group", "channel"].contains(name))
        })?;
        Ok(Int4 {
            layout: LAYOUT,
            group_size: if strategy == "group" { group_size(weights)? } else { WHOLE },
            symmetric: weights.flag("symmetric", true)?,
            act_order: weights
                .get("actorder")
                .is_some_and(|order| order == "group" || order == "dynamic" || order == true),
        })
    };
    let schemes = groups.into_iter().map(scheme).collect::<Result<Vec<_>>>()?;
    if schemes.iter().any(|other| *other != schemes[0]) {
        refuse!("the `config_groups` in {CONFIG} quantise weights in different ways; mixed layers are not supported");
    }
    Ok(schemes[0].reader())
}
