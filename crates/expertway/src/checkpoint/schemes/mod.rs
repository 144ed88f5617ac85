//! Quantisation schemes: how each tool stores a weight.
//!
//! A tool's settings give the formats that a model has, and each module's tensors show which of those is its own. The
//! patterns that name modules are a last resort: they use the names of the tool's model, which the files often do not.

mod auto_round;
mod compressed_tensors;
mod format;
mod fp8;
mod gptq;
mod integers;
mod modelopt;
mod module;
mod mxfp4;
mod nvfp4;
mod targets;
mod torchao;

use std::cmp::Reverse;

use serde_json::{Map, Value};

use self::format::{Format, no_transforms};
pub use self::module::{CODES, COMPANIONS, Matrices, STACK_SCALE, is_narrow};
use self::module::{INPUT_SCALES, Module};
use self::targets::Targets;
use super::error::refuse;
use super::piece::{Content, fp8_code, integer_code};
use super::scales::{MX_BLOCK, WHOLE, widened};
use super::source::{Block, CONFIG, FLOATS, FileTensor, Settings, Shards, Source};
use crate::base::Result;

/// Reads a tool's settings, and refuses every one that cannot be honoured.
type Configure = fn(Settings<'_>, &Source) -> Result<Vec<Format>>;

/// By their `quant_method`.
const SCHEMES: [(&str, Configure); 9] = [
    ("fp8", |settings, _| configure_fp8(settings, Format::Fp8([WHOLE; 2]))),
    ("mxfp8", |settings, _| configure_fp8(settings, Format::Mxfp8)),
    ("gptq", gptq::configure),
    ("awq", |settings, _| gptq::configure_awq(settings)),
    ("compressed-tensors", |settings, _| compressed_tensors::configure(settings)),
    ("modelopt", |settings, _| modelopt::configure(settings)),
    ("auto-round", |settings, _| auto_round::configure(settings)),
    ("mxfp4", |_, _| Ok(vec![Format::Mxfp4Blocks])),
    ("torchao", |settings, _| torchao::configure(settings)),
];
/// For a model with no `quantization_config`: the suffix of a tensor that reveals a scheme, the scheme, and its file.
const OWN_FILES: [[&str; 3]; 2] =
    [[".qweight", "gptq", gptq::OWN_FILE], ["weight_scale", "modelopt", modelopt::OWN_FILE]];

/// `default` is the format if there is no block size.
fn configure_fp8(settings: Settings<'_>, default: Format) -> Result<Vec<Format>> {
    settings.only("fmt", "e4m3")?;
    settings.one_of("activation_scheme", Some("dynamic"), &["dynamic", "static"])?;
    let blocks = settings.get("weight_block_size").map(|_| Format::fp8_blocks(settings, "weight_block_size"));
    let mut formats = match blocks.transpose()? {
        Some(blocks) if default != Format::Mxfp8 => vec![blocks],
        Some(blocks) if blocks != Format::Fp8([1, MX_BLOCK]) => {
            refuse!("`weight_block_size` in {} must be [1, {MX_BLOCK}] for MXFP8", settings.1)
        }
        _ => vec![default],
    };
    // Some releases have NVFP4 in their routed experts only.
    if settings.get("moe_quant_algo").is_some() {
        settings.only("moe_quant_algo", "NVFP4")?;
        settings.only("moe_quant_format", "nvfp4-pack-quantized")?;
        formats.push(Format::nvfp4(settings)?);
    }
    Ok(formats)
}

/// How one model is quantised.
#[derive(Default)]
pub struct Quantization {
    /// By their [rank](Format::rank), from the greatest.
    formats: Vec<Format>,
    targets: Targets,
    /// Whether a stack of experts may hold its codes as wider floats.
    has_wide_stacks: bool,
    /// Whether tensors have torchao's names.
    is_torchao: bool,
    /// Whether `expertway.transformers` saved the model.
    pub saved_by_expertway: bool,
}

impl Quantization {
    pub fn read(config: &Map<String, Value>, source: &Source, shards: &Shards<'_>) -> Result<Self> {
        let config = Settings(config, CONFIG);
        let owners = [Some(config), config.get("text_config").and_then(Value::as_object).map(|o| Settings(o, CONFIG))];
        let owners = || owners.into_iter().flatten();
        let Some(settings) = owners().find_map(|owner| owner.object("quantization_config").transpose()) else {
            return Self::from_own_file(source, shards);
        };
        let settings = settings?;
        // Older versions of modelopt name themselves only as the producer.
        let producer = || settings.get("producer")?.get("name").filter(|name| *name == "modelopt");
        let method = settings.get("quant_method").or_else(producer).and_then(Value::as_str);
        let method = method.unwrap_or("an unnamed method");
        if method == "expertway" {
            return Ok(Self { saved_by_expertway: true, ..Self::default() });
        }
        let mut formats = configure(method, settings, source)?;
        // DeepSeek-V4 is FP8 but for the weights of its routed experts.
        for owner in owners().chain([settings]).filter(|_| method == "fp8") {
            let is_fp4 = owner.one_of("expert_dtype", Some("fp8"), &["fp8", "fp4"])? == "fp4";
            formats.extend(is_fp4.then_some(Format::MXFP4.with_inputs(true)));
        }
        let mut model = Self { is_torchao: method == "torchao", ..Self::new(formats)? };
        if method == "compressed-tensors" {
            model.has_wide_stacks = true;
            if model.formats.len() > 1 {
                model.targets = Targets::new(compressed_tensors::targets(settings)?, &model.formats, shards);
            }
        }
        Ok(model)
    }

    fn from_own_file(source: &Source, shards: &Shards<'_>) -> Result<Self> {
        for [end, method, name] in OWN_FILES {
            let is_likely = shards.names().any(|tensor| tensor.ends_with(end));
            let Some(file) = is_likely.then(|| source.find_first(&[name])).transpose()?.flatten() else { continue };
            let json = file.json()?;
            Settings(&json, name).only("quant_method", method)?;
            return Self::new(configure(method, Settings(&json, name), source)?);
        }
        Ok(Self::default())
    }

    fn new(declared: Vec<Format>) -> Result<Self> {
        let mut formats = distinct(declared);
        // GPTQ's tensors look the same with any zero points and in any order, so the most general reading is used.
        for other in formats.clone() {
            for format in &mut formats {
                if let (Format::Integers(own), Format::Integers(other)) = (format, &other)
                    && own.layout.stores_symmetric_zeros
                    && (own.bits, own.group_size) == (other.bits, other.group_size)
                {
                    (own.symmetric, own.act_order) =
                        (own.symmetric && other.symmetric, own.act_order || other.act_order);
                }
            }
        }
        formats.sort_by_key(|format| Reverse(format.rank()));
        if let Some(Format::Unsupported(why)) = formats.first()
            && formats.iter().all(|format| matches!(format, Format::Unsupported(_)))
        {
            refuse!("{why}");
        }
        Ok(Self { formats: distinct(formats), ..Self::default() })
    }

    /// `block`, with the keys that a weight's tensors have in every other scheme.
    pub fn respelled(&self, block: Block) -> Result<Block> {
        if self.is_torchao { torchao::respelled(block) } else { Ok(block) }
    }

    /// Refuses a stack of codes that has lost its scales. No trained weight starts with only codes, some above 1.
    pub fn check_plain(&self, tensor: &FileTensor) -> Result<()> {
        const SAMPLE: usize = 1024;
        let FileTensor { name, stored, shape, .. } = tensor;
        if !(self.has_wide_stacks && name.ends_with("_proj") && shape.len() == 3 && FLOATS.contains(stored)) {
            return Ok(());
        }
        let start = tensor.read_slice(0, SAMPLE.min(shape.iter().product()))?;
        let values = || widened(&start, tensor.dtype());
        let is_codes = [fp8_code, integer_code].iter().any(|code| values().all(|value| code(value).is_some()));
        if is_codes && values().any(|value| value.abs() > 1.0) {
            refuse!("`{name}` holds codes, but there is no `{name}_scale`");
        }
        Ok(())
    }

    /// Refuses a module that may fit `format` only because it has lost a tensor. `faults` has the formats that it failed.
    fn check_complete(
        &self,
        module: &Module<'_>,
        format: &Format,
        matrices: Option<Matrices>,
        faults: &[(&Format, String)],
    ) -> Result<()> {
        let groups = |format: &Format| matrices.map(|each| each.cols.div_ceil(format.block(each)[1]));
        if let Some((_, why)) =
            faults.iter().find(|(other, _)| other.extends(format) && groups(other) == groups(format))
            && !self.targets.gives(&module.name(), format)
        {
            refuse!("{why}; the `targets` in {CONFIG} do not put that module in a group that needs none");
        }
        Ok(())
    }

    /// If the weight with one of `names` and of `shape` is quantised, removes its tensors from `block`.
    ///
    /// `matrices` is `None` for a bias or an interleaved weight.
    pub fn take(
        &self,
        block: &mut Block,
        names: &[&str],
        shape: &[usize],
        matrices: Option<Matrices>,
    ) -> Result<Option<(FileTensor, Content)>> {
        let mut modules = names.iter().map(|plain| Module { block, plain, taken: Vec::new() });
        let Some((evidence, module)) = modules.find_map(|module| Some((module.evidence()?, module))) else {
            names.iter().filter_map(|name| block.get(*name)).try_for_each(|plain| self.check_plain(plain))?;
            return Ok(None);
        };
        let is_plain = block.get(module.plain).is_some_and(|plain| plain.name == evidence.name);
        let (mut fitting, mut faults) = (Vec::new(), Vec::new());
        for format in self.formats.iter().filter(|format| format.may_be(evidence, is_plain)) {
            let mut module = module.clone();
            match take_as(format, &mut module, shape, matrices) {
                Ok(taken) => fitting.push((format, taken, module)),
                Err(why) => faults.push((format, why.to_string())),
            }
        }
        let Some((first, _, fullest)) = fitting.first() else {
            let (FileTensor { name, stored, .. }, faults) =
                (evidence, distinct(faults.into_iter().map(|(_, why)| why).collect()));
            match &faults[..] {
                [] => refuse!("`{name}` is {stored}, which no `quantization_config` in {CONFIG} describes"),
                [only] if only.contains(&module.name()) => refuse!("{only}"),
                _ => refuse!("`{name}` is {stored}, and fits none of the model's settings: {}", faults.join("; ")),
            }
        };
        let sizes = fitting.iter().filter_map(|(format, ..)| Some((first.block(matrices?), format.block(matrices?))));
        if let Some((size, other)) = sizes.clone().find(|(size, other)| size != other) {
            refuse!(
                "the scales of `{}` fit two of the block or group sizes in {CONFIG}, {size:?} and {other:?}",
                module.name()
            );
        }
        let is_named = |(format, _, own): &(&Format, _, Module<'_>)| {
            fitting.len() > 1 && own.taken.len() == fullest.taken.len() && self.targets.gives(&own.name(), format)
        };
        let (format, taken, mut module) = fitting.swap_remove(fitting.iter().position(is_named).unwrap_or(0));
        self.check_complete(&module, format, matrices, &faults)?;
        INPUT_SCALES.iter().for_each(|end| drop(module.any(end)));
        module.taken.into_iter().for_each(|key| drop(block.remove(&key)));
        Ok(Some(taken))
    }
}

/// Takes the tensors of a weight of `shape`, and returns its codes.
fn take_as(
    format: &Format,
    module: &mut Module<'_>,
    shape: &[usize],
    matrices: Option<Matrices>,
) -> Result<(FileTensor, Content)> {
    match (format, matrices) {
        (Format::Unsupported(why), _) => refuse!("{why}"),
        (Format::Mxfp4Blocks, _) => mxfp4::take_blocks(module, shape),
        (_, None) => refuse!("a bias or an interleaved weight must be BF16, F16 or F32"),
        (&Format::Fp8(size), Some(matrices)) => fp8::take(module, size, matrices),
        (Format::Mxfp8, Some(matrices)) => fp8::take_mx(module, matrices),
        (Format::Integers(own), Some(matrices)) => own.take(module, matrices),
        (&Format::Nvfp4(group_size), Some(matrices)) => nvfp4::take(module, group_size, matrices),
        (Format::Torchao, Some(matrices)) => torchao::take(module, matrices),
        (_, Some(Matrices { transposed: true, .. })) => refuse!("an MXFP4 weight must have its inputs last"),
        (&Format::Mxfp4 { quantises_inputs }, Some(matrices)) => mxfp4::take(module, matrices, quantises_inputs),
    }
}

fn configure(method: &str, settings: Settings<'_>, source: &Source) -> Result<Vec<Format>> {
    let Some((_, configure)) = SCHEMES.iter().find(|(known, _)| *known == method) else {
        let known = SCHEMES.map(|(known, _)| known);
        refuse!("it is quantised with {method:.80}, but only {} are supported", known.join(", "));
    };
    no_transforms(settings)?;
    configure(settings, source)
}

fn distinct<T: PartialEq>(all: Vec<T>) -> Vec<T> {
    all.into_iter().fold(Vec::new(), |mut kept, one| {
        if !kept.contains(&one) {
            kept.push(one);
        }
        kept
    })
}
