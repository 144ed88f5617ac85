//! The settings of GPTQ, in both versions of its format, and of AWQ, which has GPTQ's tensors in another layout.

use super::format::{Format, with_rules};
use super::integers::Layout;
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::source::{Settings, Source};

pub const GPTQ_V2: Layout = Layout {
    codes: ".qweight",
    scales: ".scales",
    zeros: ".qzeros",
    groups: ".g_idx",
    shape: None,
    bytes: false,
    transposed: true,
    words_along_n: false,
    places: [0, 1, 2, 3, 4, 5, 6, 7],
    squeezes_scales: false,
    stores_symmetric_zeros: true,
    zero_offset: 0,
};
pub const GPTQ_V1: Layout = Layout { zero_offset: 1, ..GPTQ_V2 };
pub const AWQ: Layout = Layout { words_along_n: true, places: [0, 4, 1, 5, 2, 6, 3, 7], ..GPTQ_V2 };

/// Where older models keep their settings.
pub const OWN_FILE: &str = "quantize_config.json";
const FORMAT_KEYS: [&str; 2] = ["checkpoint_format", "format"];

pub fn configure(settings: Settings<'_>, source: &Source) -> Result<Vec<Format>> {
    // The version may be only in the second file. That is worth a download unless the zero points are symmetric, in
    // which case a wrong version is noticed when they are read.
    let is_symmetric = settings.get("sym").is_some_and(|sym| sym == true) && settings.get("dynamic").is_none();
    let safe = is_symmetric || settings.1 == OWN_FILE || FORMAT_KEYS.iter().any(|key| settings.get(key).is_some());
    let beside = if safe { source.on_disk(OWN_FILE)? } else { source.find_first(&[OWN_FILE])? };
    let beside = beside.map(|file| file.json()).transpose()?;
    let mut version = None;
    for file in [Some(settings), beside.as_ref().map(|json| Settings(json, OWN_FILE))].into_iter().flatten() {
        for key in FORMAT_KEYS.into_iter().filter(|key| file.get(key).is_some()) {
            let named = file.one_of(key, None, &["gptq", "gptq_v2"])?;
            if *version.get_or_insert(named) != named {
                refuse!("`{key}` in {} contradicts another setting of GPTQ's version", file.1);
            }
        }
    }
    let layout = if version == Some("gptq_v2") { GPTQ_V2 } else { GPTQ_V1 };
    with_rules(settings, "dynamic", |settings| {
        settings.only("pack_dtype", "int32")?;
        settings.absent("is_marlin_format", "Marlin's layout is")?;
        let act_order = settings.flag("desc_act", false)? && !settings.flag("static_groups", false)?;
        let format = Format::integers(settings, "bits", false, layout, settings.flag("sym", false)?)?;
        Ok(Some(format.with_act_order(act_order)))
    })
}

pub fn configure_awq(settings: Settings<'_>) -> Result<Vec<Format>> {
    with_rules(settings, "dynamic", |settings| {
        ["version", "format", "checkpoint_format"].iter().try_for_each(|key| settings.only(key, "gemm"))?;
        let what = "another: llm-awq's layout is not supported";
        settings.optional("backend", what, |by| (by != "llm-awq").then_some(()))?;
        Format::integers(settings, "bits", false, AWQ, !settings.flag("zero_point", true)?).map(Some)
    })
}
