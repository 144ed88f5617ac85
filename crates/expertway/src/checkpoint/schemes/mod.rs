//! Quantisation schemes: how each tool stores a weight. A new one is a file here, and an entry of [`SCHEMES`].

mod awq;
mod compressed_tensors;
pub mod fp8;
mod gptq;
mod int4;
mod mxfp4;
mod scheme;

use serde_json::{Map, Value};

use self::scheme::{Module, Reader, Scheme};
use super::error::refuse;
use super::piece::Content;
use super::scales::BlockSize;
use super::source::{Block, CONFIG, FileTensor, Settings, Shards, Source, block_prefix};
use crate::base::Result;

const SCHEMES: &[Scheme] = &[fp8::SCHEME, gptq::SCHEME, awq::SCHEME, compressed_tensors::SCHEME, mxfp4::SCHEME];

/// The suffix of each scheme's codes.
pub fn code_suffixes() -> impl Iterator<Item = &'static str> {
    SCHEMES.iter().filter_map(|scheme| scheme.tensors.first().copied())
}

/// The suffixes of each scheme's tensors.
pub fn tensor_suffixes() -> impl Iterator<Item = &'static str> {
    SCHEMES.iter().flat_map(|scheme| scheme.tensors).copied()
}

/// How one model is quantised.
#[derive(Default)]
pub struct Quantization {
    reader: Option<Reader>,
    /// The suffix of a tensor that is always stored beside the codes, and so reveals that they are missing.
    pub companion: Option<&'static str>,
    /// Whether `expertway.transformers` saved the model.
    pub saved_by_expertway: bool,
}

impl Quantization {
    pub fn read(config: &Map<String, Value>, source: &Source, shards: &Shards<'_>) -> Result<Self> {
        let objects = [Some(config), config.get("text_config").and_then(Value::as_object)];
        let Some(given) = objects.into_iter().flatten().find_map(|o| Settings(o, CONFIG).get("quantization_config"))
        else {
            let reader = gptq::from_own_file(source, shards)?;
            return Ok(reader.map_or_else(Self::default, |reader| Self::new(&gptq::SCHEME, reader)));
        };
        let method = given["quant_method"].as_str().unwrap_or("an unnamed method");
        match SCHEMES.iter().find(|scheme| scheme.method == method).zip(given.as_object()) {
            Some((scheme, object)) => Ok(Self::new(scheme, (scheme.configure)(Settings(object, CONFIG), source)?)),
            None if method == "expertway" => Ok(Self { saved_by_expertway: true, ..Self::default() }),
            None => {
                let known: Vec<_> = SCHEMES.iter().map(|scheme| scheme.method).collect();
                refuse!("it is quantised with {method:.80}, but only {} are supported", known.join(", "))
            }
        }
    }

    fn new(scheme: &Scheme, reader: Reader) -> Self {
        Self { reader: Some(reader), companion: scheme.tensors.get(1).copied(), saved_by_expertway: false }
    }

    /// If the weight with one of `names` and of `shape` is low-bit, removes its tensors from `block`.
    pub fn take_low_bit(
        &self,
        block: &mut Block,
        names: &[&str],
        shape: &[usize],
    ) -> Result<Option<(FileTensor, Content)>> {
        for &plain in names {
            let start = plain.strip_suffix(".weight").unwrap_or(plain);
            let mut suffixes = code_suffixes().chain(self.companion.filter(|_| !block.contains_key(plain)));
            let Some(found) = suffixes.find_map(|end| block.get(&format!("{start}{end}"))) else { continue };
            let name = found.name.clone();
            if let Some(Reader::LowBit(take)) = &self.reader
                && let Some(taken) = take(&mut Module { prefix: block_prefix(block), block, start }, shape)?
            {
                return Ok(Some(taken));
            }
            refuse!("`{name}` holds low-bit codes that no `quantization_config` in config.json describes");
        }
        Ok(None)
    }

    /// The blocks that share a scale, if the model is FP8.
    pub fn fp8_blocks(&self) -> Option<BlockSize> {
        if let Some(Reader::Fp8(size)) = self.reader { Some(size) } else { None }
    }
}
