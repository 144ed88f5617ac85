//! The ways in which a weight may be stored, and the settings that all tools have in some form.

use safetensors::Dtype::{F8_E4M3, I8, U8};
use serde_json::Value;

use super::integers::{Integers, Layout};
use super::module::Matrices;
use super::nvfp4;
use crate::base::Result;
use crate::checkpoint::scales::{BlockSize, MX_BLOCK, WHOLE};
use crate::checkpoint::source::{FLOATS, FileTensor, Settings, whole};
use crate::quant::packed::layout::MIN_GROUP_SIZE;

#[derive(Clone, PartialEq)]
pub enum Format {
    Fp8(BlockSize),
    Mxfp8,
    Integers(Integers),
    Mxfp4 {
        quantises_inputs: bool,
    },
    /// gpt-oss's layout of MXFP4.
    Mxfp4Blocks,
    /// With its group size.
    Nvfp4(usize),
    /// FP8 or int8, in blocks that only the shape of the scales gives.
    Torchao,
    /// A format whose tensors fit none of the above, and what to say about it. Other modules can still be read.
    Unsupported(String),
}

impl Format {
    pub const MXFP4: Self = Self::Mxfp4 { quantises_inputs: false };

    /// `key` is the setting that asks for the format called `name`.
    pub fn unsupported(name: &str, settings: Settings<'_>, key: &str) -> Self {
        let value = settings.get(key).unwrap_or(&Value::Null).to_string();
        Self::Unsupported(format!("`{key}` in {} is {value:.80}, but {name} is not supported", settings.1))
    }

    /// Integers, whose width is the setting `bits`, in groups of `group_size` unless they are `by_row`.
    pub fn integers(settings: Settings<'_>, bits: &str, by_row: bool, layout: Layout, symmetric: bool) -> Result<Self> {
        let width = settings.count(bits, 1, 8)?;
        if width != 4 && (width != 8 || layout.words_along_n) {
            let place = if width == 8 { " in AWQ's layout" } else { "" };
            return Ok(Self::unsupported(&format!("int{width}{place}"), settings, bits));
        }
        let what = format!("a multiple of {MIN_GROUP_SIZE}, or -1 for a whole row");
        let is_known = |size: &usize| size.is_power_of_two() || *size > 0 && size.is_multiple_of(MIN_GROUP_SIZE);
        let read = |size: &Value| whole(size).filter(is_known).or((size == -1).then_some(WHOLE));
        let group_size = if by_row { WHOLE } else { settings.required("group_size", &what, read)? };
        if group_size < MIN_GROUP_SIZE {
            return Ok(Self::unsupported(
                &format!("int{width} in groups below {MIN_GROUP_SIZE}"),
                settings,
                "group_size",
            ));
        }
        Ok(Self::Integers(Integers::new(width, layout, group_size, symmetric)))
    }

    pub fn with_act_order(self, act_order: bool) -> Self {
        if let Self::Integers(own) = self { Self::Integers(Integers { act_order, ..own }) } else { self }
    }

    /// Notes whether the settings declare activations of at most 8 bits. It matters only to int4 and MXFP4.
    pub fn with_inputs(self, quantises_inputs: bool) -> Self {
        match self {
            Self::Integers(own) if own.bits == 4 => Self::Integers(Integers { quantises_inputs, ..own }),
            Self::Mxfp4 { .. } => Self::Mxfp4 { quantises_inputs },
            other => other,
        }
    }

    /// FP8 in blocks, whose two sides, or only side, are the setting `key`.
    pub fn fp8_blocks(settings: Settings<'_>, key: &str) -> Result<Self> {
        let size = settings.required(key, "two positive whole numbers, such as [128, 128]", |size| {
            match size.as_array().map(Vec::as_slice) {
                Some([rows, cols]) => Some([side(rows)?, side(cols)?]),
                _ => Some([side(size)?; 2]),
            }
        })?;
        Ok(Self::fp8(size, settings, key))
    }

    /// FP8 with a scale for each `group_size` inputs of a row.
    pub fn fp8_groups(settings: Settings<'_>) -> Result<Self> {
        let read = |size: &Value| side(size).or((size == -1).then_some(WHOLE));
        let size = settings.required("group_size", "a positive whole number, or -1 for a whole row", read)?;
        Ok(Self::fp8([1, size], settings, "group_size"))
    }

    fn fp8(size: BlockSize, settings: Settings<'_>, key: &str) -> Self {
        if size[1].is_multiple_of(MIN_GROUP_SIZE) {
            return Self::Fp8(size);
        }
        Self::unsupported(&format!("FP8 in blocks that are not a multiple of {MIN_GROUP_SIZE} wide"), settings, key)
    }

    pub fn nvfp4(settings: Settings<'_>) -> Result<Self> {
        let read = |size: &Value| side(size).filter(|size| size.is_multiple_of(nvfp4::BLOCK));
        let size = settings.optional("group_size", &format!("a multiple of {}", nvfp4::BLOCK), read)?;
        Ok(Self::Nvfp4(size.unwrap_or(nvfp4::BLOCK)))
    }

    /// Whether it can have codes like `codes`. `is_plain` means that they have the weight's own name.
    pub fn may_be(&self, codes: &FileTensor, is_plain: bool) -> bool {
        let holds = |narrow| is_plain && (codes.stored == narrow || FLOATS.contains(&codes.stored));
        match self {
            Self::Fp8(_) | Self::Mxfp8 => holds(F8_E4M3),
            Self::Integers(own) if own.layout.bytes => holds(I8),
            Self::Integers(_) | Self::Mxfp4Blocks => !is_plain,
            Self::Mxfp4 { .. } | Self::Nvfp4(_) => !is_plain || [U8, I8].contains(&codes.stored),
            Self::Torchao | Self::Unsupported(_) => true,
        }
    }

    /// Whether its modules have all the kinds of tensor that those of `other` have, and more.
    pub fn extends(&self, other: &Self) -> bool {
        let (Self::Integers(own), Self::Integers(other)) = (self, other) else { return false };
        let [more, fewer] = [own, other].map(|each| [!each.symmetric, each.act_order]);
        let has_same_codes = own.layout == other.layout && (own.layout.bytes || own.bits == other.bits);
        has_same_codes && more != fewer && more.iter().zip(fewer).all(|(&more, fewer)| more || !fewer)
    }

    /// Whether it differs from `other` only in its activations.
    pub fn has_weights_of(&self, other: &Self) -> bool {
        self != other && self.clone().with_inputs(false) == other.clone().with_inputs(false)
    }

    /// Of the formats that a module fits, the greatest in this order is the safest reading: the one that needs the most
    /// tensors, then the widest codes, then the widest activations.
    pub fn rank(&self) -> [bool; 5] {
        match *self {
            Self::Unsupported(_) => [true; 5],
            Self::Integers(own) => [true, own.act_order, !own.symmetric, own.bits == 8, !own.quantises_inputs],
            _ => [false, false, false, false, *self == Self::MXFP4],
        }
    }

    /// The most rows and columns of a matrix that share a scale.
    pub fn block(&self, Matrices { rows, cols, .. }: Matrices) -> BlockSize {
        let size = match *self {
            Self::Fp8(size) => size,
            Self::Integers(own) => [if own.one_scale { WHOLE } else { 1 }, own.group_size],
            Self::Nvfp4(group_size) => [1, group_size],
            _ => [1, MX_BLOCK],
        };
        [size[0].min(rows), size[1].min(cols)]
    }
}

/// A side of a block.
fn side(value: &Value) -> Option<usize> {
    whole(value).filter(|side| (1..WHOLE).contains(side))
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
