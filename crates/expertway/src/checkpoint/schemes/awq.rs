//! AWQ's `gemm` version, which has GPTQ's tensors but packs its words along N.

use super::gptq;
use super::int4::{Int4, Layout, four_bits, group_size};
use super::scheme::{Reader, Scheme};
use crate::base::Result;
use crate::checkpoint::source::Settings;

pub const SCHEME: Scheme = Scheme { method: "awq", configure: |settings, _| configure(settings), ..gptq::SCHEME };

const LAYOUT: Layout = Layout { words_along_n: true, nibbles: [0, 4, 1, 5, 2, 6, 3, 7], ..gptq::LAYOUT };

fn configure(settings: Settings<'_>) -> Result<Reader> {
    four_bits(settings, "bits")?;
    ["version", "format", "checkpoint_format"].iter().try_for_each(|key| settings.only(key, "gemm"))?;
    settings.optional("backend", "another: llm-awq's layout is not supported", |by| (by != "llm-awq").then_some(()))?;
    settings.optional("zero_point", "true", |zero_point| (zero_point == true).then_some(()))?;
    Ok(Int4 { layout: LAYOUT, group_size: group_size(settings)?, symmetric: false, act_order: false }.reader())
}
