//! The ways in which a weight may be stored, and the settings that all tools have in some form.

use safetensors::Dtype::{F8_E4M3, I8, U8};
use serde_json::Value;

use super::int4::{Int4, Layout};
use super::module::{Matrices, Module};
use super::{fp8, mxfp4};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::piece::Content;
use crate::checkpoint::scales::{BlockSize, STEP, WHOLE};
use crate::checkpoint::source::{FLOATS, FileTensor, Settings, whole};
use crate::numeric::BLOCK;
use crate::quant::packed::layout::MIN_GROUP_SIZE;

#[derive(Clone, PartialEq)]
pub enum Format {
    Fp8(BlockSize),
    Int4(Int4),
    Mxfp4,
    /// gpt-oss's layout of MXFP4.
    Mxfp4Blocks,
    /// A format whose tensors fit none of the above, and what to say about it. Other modules can still be read.
    Unsupported(String),
}

impl Format {
    /// `key` is the setting that asks for the format called `name`.
    pub fn unsupported(name: &str, settings: Settings<'_>, key: &str) -> Self {
        let value = settings.get(key).unwrap_or(&Value::Null).to_string();
        Self::Unsupported(format!("`{key}` in {} is {value:.80}, but {name} is not supported", settings.1))
    }

    /// Integers, whose width is the setting `bits`, in groups of `group_size` unless they are `by_row`.
    pub fn integers(settings: Settings<'_>, bits: &str, by_row: bool, layout: Layout, symmetric: bool) -> Result<Self> {
        let width = settings.count(bits, 1, 8)?;
        if width != 4 {
            return Ok(Self::unsupported(&format!("int{width}"), settings, bits));
        }
        let what = format!("a multiple of {MIN_GROUP_SIZE}, or -1 for a whole row");
        let is_known = |size: &usize| size.is_power_of_two() || *size > 0 && size.is_multiple_of(MIN_GROUP_SIZE);
        let read = |size: &Value| whole(size).filter(is_known).or((size == -1).then_some(WHOLE));
        let group_size = if by_row { WHOLE } else { settings.required("group_size", &what, read)? };
        if group_size < MIN_GROUP_SIZE {
            return Ok(Self::unsupported(&format!("int4 in groups below {MIN_GROUP_SIZE}"), settings, "group_size"));
        }
        Ok(Self::Int4(Int4 { layout, group_size, symmetric, act_order: false }))
    }

    pub fn with_act_order(self, act_order: bool) -> Self {
        if let Self::Int4(int4) = self { Self::Int4(Int4 { act_order, ..int4 }) } else { self }
    }

    /// FP8 in blocks, whose two sides, or only side, are the setting `key`.
    pub fn fp8_blocks(settings: Settings<'_>, key: &str) -> Result<Self> {
        let what = format!("a multiple of {STEP} and then a multiple of {BLOCK}, such as [128, 128]");
        let is_held = |[rows, cols]: BlockSize| rows.is_multiple_of(STEP) && cols.is_multiple_of(BLOCK);
        let size = settings.required(key, &what, |size| {
            let side = |value| whole(value).filter(|side| (1..WHOLE).contains(side));
            let size = match size.as_array().map(Vec::as_slice) {
                Some([rows, cols]) => [side(rows)?, side(cols)?],
                _ => [side(size)?; 2],
            };
            (is_held(size) || size.iter().all(|side| side.is_power_of_two())).then_some(size)
        })?;
        let name = format!("FP8 in blocks that are not a multiple of {STEP} by a multiple of {BLOCK}");
        Ok(if is_held(size) { Self::Fp8(size) } else { Self::unsupported(&name, settings, key) })
    }

    /// Whether it can have codes like `codes`. `is_plain` means that they have the weight's own name.
    pub fn may_be(&self, codes: &FileTensor, is_plain: bool) -> bool {
        let holds = |narrow| is_plain && (codes.stored == narrow || FLOATS.contains(&codes.stored));
        match self {
            Self::Fp8(_) => holds(F8_E4M3),
            Self::Int4(int4) if int4.layout.bytes => holds(I8),
            Self::Int4(_) | Self::Mxfp4Blocks => !is_plain,
            Self::Mxfp4 => !is_plain || [U8, I8].contains(&codes.stored),
            Self::Unsupported(_) => true,
        }
    }

    /// Whether its modules have all the kinds of tensor that those of `other` have, and more.
    pub fn extends(&self, other: &Self) -> bool {
        let (Self::Int4(own), Self::Int4(other)) = (self, other) else { return false };
        let [more, fewer] = [own, other].map(|int4| [!int4.symmetric, int4.act_order]);
        own.layout == other.layout && more != fewer && more.iter().zip(fewer).all(|(&more, fewer)| more || !fewer)
    }

    /// The most rows and columns of a matrix that share a scale.
    pub fn block(&self, Matrices { rows, cols, .. }: Matrices) -> BlockSize {
        match self {
            Self::Fp8(size) => [size[0].min(rows), size[1].min(cols)],
            Self::Int4(int4) => [1, int4.group_size.min(cols)],
            _ => [1, mxfp4::BLOCK.min(cols)],
        }
    }

    /// Takes the tensors of a weight of `shape`, and returns its codes.
    pub fn take(
        &self,
        module: &mut Module<'_>,
        shape: &[usize],
        matrices: Option<Matrices>,
    ) -> Result<(FileTensor, Content)> {
        match (self, matrices) {
            (Self::Unsupported(why), _) => refuse!("{why}"),
            (Self::Mxfp4Blocks, _) => mxfp4::take_blocks(module, shape),
            (_, None) => refuse!("a bias or an interleaved weight must be BF16, F16 or F32"),
            (Self::Fp8(size), Some(matrices)) => fp8::take(module, *size, matrices),
            (_, Some(Matrices { transposed: true, .. })) => refuse!("a 4-bit weight must have its inputs last"),
            (Self::Int4(int4), Some(matrices)) => int4.take(module, matrices),
            (Self::Mxfp4, Some(matrices)) => mxfp4::take(module, matrices),
        }
    }
}

/// Refuses any setting that, by its name, makes a module compute more than a product with its decoded weight.
pub fn no_transforms(settings: Settings<'_>) -> Result<()> {
    const KINDS: [(&str, &[&str]); 3] = [
        ("transforms are", &["transform_", "rotation", "hadamard", "spinquant"]),
        ("adapters are", &["adapter", "lora", "svd"]),
        ("scales before quantisation are", &["pre_quant"]),
    ];
    for key in settings.0.keys() {
        let kind = KINDS.iter().find(|(_, words)| words.iter().any(|word| key.contains(word)));
        kind.map_or(Ok(()), |(what_is, _)| settings.absent(key, what_is))?;
    }
    Ok(())
}

/// The formats that `read` finds in `settings`, and in `settings` as each rule under `key` changes them.
///
/// Rules whose names begin with `-:` leave modules unquantised.
pub fn with_rules(
    settings: Settings<'_>,
    key: &str,
    read: impl Fn(Settings<'_>) -> Result<Option<Format>>,
) -> Result<Vec<Format>> {
    let mut formats = Vec::from_iter(read(settings)?);
    // The long settings name modules, and `read` does not need them.
    let is_short = |value: &Value| !value.is_object() && value.as_array().is_none_or(|items| items.len() <= 2);
    let base = settings.0.iter().filter(|(_, value)| is_short(value));
    let Some(rules) = settings.object(key)? else { return Ok(formats) };
    for name in rules.0.keys().filter(|name| !name.starts_with("-:")) {
        let Some(rule) = rules.object(name)? else { continue };
        // Tensors do not show these, so one module's could not be told from another's.
        for key in ["packing_format", "checkpoint_format", "format"] {
            let is_same = |value| (settings.get(key) == Some(value)).then_some(());
            rule.optional(key, "the same for all modules", is_same)?;
        }
        let changed = base.clone().chain(rule.0.iter().filter(|(_, value)| !value.is_null()));
        let changed = changed.map(|(name, value)| (name.clone(), value.clone())).collect();
        no_transforms(rule)?;
        formats.extend(read(Settings(&changed, settings.1))?);
    }
    Ok(formats)
}
