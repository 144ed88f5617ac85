//! GPTQ, in both versions of its format.

use super::int4::{Int4, Layout, four_bits, group_size};
use super::scheme::{Reader, Scheme};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::source::{CONFIG, Settings, Shards, Source};

pub const SCHEME: Scheme =
    Scheme { method: "gptq", tensors: &[LAYOUT.codes, LAYOUT.zeros, LAYOUT.scales, LAYOUT.groups], configure };

pub const LAYOUT: Layout = Layout {
    codes: ".qweight",
    scales: ".scales",
    zeros: ".qzeros",
    groups: ".g_idx",
    shape: None,
    transposed: true,
    words_along_n: false,
    nibbles: [0, 1, 2, 3, 4, 5, 6, 7],
    stores_symmetric_zeros: true,
    zero_offset: 0,
};
/// Where older models keep their settings.
const OWN_FILE: &str = "quantize_config.json";
const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];

/// For a model with no `quantization_config`. `None` if it is not quantised.
pub fn from_own_file(source: &Source, shards: &Shards<'_>) -> Result<Option<Reader>> {
    let Some(codes) = shards.names().find(|name| name.ends_with(LAYOUT.codes)) else { return Ok(None) };
    let Some(file) = source.find_first(&[OWN_FILE])? else {
        refuse!(
            "`{codes}` is quantised, but {CONFIG} has no `quantization_config`, and the model has no {OWN_FILE}; one \
             of them must say how"
        );
    };
    let json = file.json()?;
    let settings = Settings(&json, OWN_FILE);
    settings.only("quant_method", "gptq")?;
    read(settings, None).map(Some)
}

fn configure(settings: Settings<'_>, source: &Source) -> Result<Reader> {
    // The version may be only in the second file. That is worth a download unless the zero points are symmetric, in
    // which case a wrong version is noticed when they are read.
    let safe =
        settings.get("sym").is_some_and(|sym| sym == true) || FORMAT_KEYS.iter().any(|key| settings.get(key).is_some());
    let beside = if safe { source.on_disk(OWN_FILE)? } else { source.find_first(&[OWN_FILE])? };
    let beside = beside.map(|file| file.json()).transpose()?;
    read(settings, beside.as_ref().map(|json| Settings(json, OWN_FILE)))
}

/// `beside` is a second file of settings, which may be the only one to give the version.
fn read(settings: Settings<'_>, beside: Option<Settings<'_>>) -> Result<Reader> {
    four_bits(settings, "bits")?;
    let mut version = None;
    for file in [Some(settings), beside].into_iter().flatten() {
        for key in FORMAT_KEYS {
            let named = file.optional(key, "\"gptq\" or \"gptq_v2\"", |format| match format.as_str()? {
                "gptq" => Some(1),
                "gptq_v2" => Some(2),
                _ => None,
            })?;
            if named.is_some() && version.is_some() && named != version {
                refuse!("`{key}` in {} contradicts another setting of GPTQ's version", file.1);
            }
            version = version.or(named);
        }
    }
    settings.only("pack_dtype", "int32")?;
    settings.absent("is_marlin_format", "Marlin's layout is")?;
    settings.absent("adapter", "adapters are")?;
    settings.optional("dynamic", "free of other bit widths: mixed layers are not supported", |rules| {
        rules.as_object()?.values().all(|rule| rule.get("bits").is_none_or(|bits| bits == 4)).then_some(())
    })?;
    // The first version stores each zero point less one.
    let layout = Layout { zero_offset: u8::from(version != Some(2)), ..LAYOUT };
    let (group_size, symmetric) = (group_size(settings)?, settings.flag("sym", false)?);
    let act_order = settings.flag("desc_act", false)? && !settings.flag("static_groups", false)?;
    Ok(Int4 { layout, group_size, symmetric, act_order }.reader())
}
