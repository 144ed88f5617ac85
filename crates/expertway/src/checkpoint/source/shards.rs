//! Finds the tensors of one layer's MoE block in one safetensors file or many.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};
use std::sync::Arc;

use safetensors::{Dtype, tensor::Metadata};

use super::files::{File, MAX_JSON_BYTES, Source};
use crate::base::{Error, Result};
use crate::checkpoint::error::{refuse, zeroed};
use crate::numeric::DType;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// A safetensors file starts with the length of its header, in this many bytes.
const LENGTH_BYTES: u64 = 8;

pub const FLOATS: &[Dtype] = &[Dtype::BF16, Dtype::F16, Dtype::F32];

/// Where one tensor lies. It has been checked to be inside its file.
#[derive(Clone)]
pub struct FileTensor {
    pub name: String,
    pub file: Arc<File>,
    pub offset: u64,
    pub bytes: usize,
    /// Any type of safetensors. Whoever takes the tensor from its block must [`require`](Self::require) one.
    pub stored: Dtype,
    pub shape: Vec<usize>,
}

impl FileTensor {
    pub fn require(&self, dtypes: &[Dtype]) -> Result<()> {
        if !dtypes.contains(&self.stored) {
            let known: Vec<_> = dtypes.iter().map(Dtype::to_string).collect();
            refuse!("`{}` is {}, but must be {}", self.name, self.stored, known.join(" or "));
        }
        Ok(())
    }

    /// For a tensor of floats or bytes. E8M0 scales count as bytes.
    pub fn dtype(&self) -> DType {
        match self.stored {
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            Dtype::F32 => DType::F32,
            Dtype::F8_E4M3 => DType::F8E4M3,
            _ => DType::U8,
        }
    }

    /// Cuts the tensor into equal slices of `len` elements, and reads number `index`.
    pub fn read_slice(&self, index: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = zeroed(len * (self.stored.bitsize() / 8))?;
        self.file.read_at(self.offset + (index * bytes.len()) as u64, &mut bytes)?;
        Ok(bytes)
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        self.read_slice(0, self.shape.iter().product())
    }
}

/// Maps a tensor's name to its key in a [`Block`], or to `None` if it is not wanted.
pub type Select<'a> = &'a dyn Fn(&str) -> Option<&str>;

/// The tensors of one MoE block, by their names within it.
pub type Block = BTreeMap<String, FileTensor>;

/// What the checkpoint's names have before the keys of `block`, such as `model.layers.3.mlp.`.
pub fn block_prefix(block: &Block) -> String {
    block.iter().find_map(|(within, tensor)| tensor.name.strip_suffix(within)).unwrap_or_default().to_owned()
}

struct Shard {
    file: Arc<File>,
    header: Metadata,
    data_start: u64,
}

impl Shard {
    fn new(file: File) -> Result<Self> {
        let File { name, bytes, .. } = &file;
        if *bytes < LENGTH_BYTES {
            refuse!("{name} is cut off: it has {bytes} bytes; download it again");
        }
        let mut length = [0; LENGTH_BYTES as usize];
        file.read_at(0, &mut length)?;
        if &length == b"version " {
            refuse!("{name} is a Git LFS pointer and holds no weights; run `git lfs pull` in its folder");
        }
        let header_bytes = u64::from_le_bytes(length);
        if header_bytes > MAX_JSON_BYTES {
            refuse!(
                "{name} is not safetensors: its header would have {header_bytes} bytes, of {MAX_JSON_BYTES} at most"
            );
        }
        let data_start = LENGTH_BYTES + header_bytes;
        if data_start > *bytes {
            refuse!(
                "{name} is cut off: it has {bytes} bytes, but its header alone needs {data_start}; download it again"
            );
        }
        let mut text = zeroed(header_bytes as usize)?;
        file.read_at(LENGTH_BYTES, &mut text)?;
        // Parsing checks that the tensors tile the data, each with the size that its shape and type give.
        let header: Metadata = serde_json::from_slice(&text)
            .map_err(|error| Error::Checkpoint(format!("{name} has a bad header: {:.200}", error.to_string())))?;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if expected != *bytes {
            let fault = if expected > *bytes { "cut off" } else { "too long" };
            refuse!("{name} is {fault}: it has {bytes} bytes, but its header describes {expected}; download it again");
        }
        Ok(Self { file: Arc::new(file), header, data_start })
    }

    fn add_tensors(&self, select: Select<'_>, block: &mut Block) -> Result<()> {
        for (name, info) in self.header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            let Some(within) = select(&name) else { continue };
            let (file, (start, end), shape) = (self.file.clone(), info.data_offsets, info.shape.clone());
            let (offset, bytes) = (self.data_start + start as u64, end - start);
            let tensor = FileTensor { name: name.clone(), file, offset, bytes, stored: info.dtype, shape };
            if let Some(other) = block.insert(within.to_owned(), tensor) {
                refuse!("`{name}` in {} repeats `{}` in {}", self.file.name, other.name, other.file.name);
            }
        }
        Ok(())
    }
}

/// What may come before `layers.` in the names of a language model's tensors.
const WRAPPERS: [&str; 5] = ["model.", "language_model.", "backbone.", "decoder.", "thinker."];
/// The names of a decoder layer's feed-forward block.
const BLOCKS: [&str; 5] = ["mlp.", "block_sparse_moe.", "feed_forward.", "ffn.", "mixer."];
/// Modules that count as part of that block where they lie beside it.
const BESIDE: [&str; 5] = ["experts.", "router.", "moe.", "shared_mlp.", "share_expert."];

/// Splits the name of a tensor in a language model's decoder layer into its layer and the rest.
fn split_layer(mut name: &str) -> Option<(usize, &str)> {
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = rest;
    }
    let (layer, rest) = name.strip_prefix("layers.")?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

/// Splits the name of a tensor in a language model's feed-forward block into its layer and its name within the block.
fn split_name(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) = split_layer(name)?;
    let beside = BESIDE.iter().any(|module| rest.starts_with(module)).then_some(rest);
    Some((layer, BLOCKS.iter().find_map(|block| rest.strip_prefix(block)).or(beside)?))
}

fn is_expert(within: &str) -> bool {
    let starts = ["experts.", "input_linear.", "output_linear.", "moe.gate_proj.", "moe.up_proj.", "moe.down_proj."];
    starts.iter().any(|start| within.starts_with(start)) && !within.ends_with("correction_bias")
}

/// As [`split_name`], if the tensor belongs to a layer's routed experts.
pub fn routed_name(name: &str) -> Option<(usize, &str)> {
    split_name(name).filter(|(_, within)| is_expert(within))
}

/// Whether a tensor is part of a training recipe's history, which changes nothing that a layer computes.
pub fn is_recipe_state(name: &str) -> bool {
    name.contains(".expertway_recipe.")
}

pub struct Shards<'a> {
    source: &'a Source,
    /// The file of each tensor.
    pub files: BTreeMap<String, String>,
    /// The only file, when there is no index.
    single: Option<Arc<Shard>>,
}

impl<'a> Shards<'a> {
    pub fn open(source: &'a Source) -> Result<Self> {
        let file = source.open_first(&[SINGLE, INDEX])?;
        if file.name == SINGLE {
            let shard = Shard::new(file)?;
            let files = shard.header.tensors().into_keys().map(|name| (name, SINGLE.to_owned())).collect();
            return Ok(Self { source, files, single: Some(Arc::new(shard)) });
        }
        let Some(Ok(files)) = file.json()?.remove("weight_map").map(serde_json::from_value) else {
            refuse!("{INDEX} must have a `weight_map` from tensor names to file names");
        };
        Ok(Self { source, files, single: None })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Opens only the files that hold a tensor of the block, or another of the decoder layer that is `wanted`.
    pub fn moe_block(&self, layer: usize, wanted: impl Fn(&str) -> bool) -> Result<Block> {
        self.require_experts(layer)?;
        let select: Select<'_> = &|name| {
            let found = split_name(name).or_else(|| split_layer(name).filter(|(_, rest)| wanted(rest)));
            found.filter(|(n, _)| *n == layer).map(|(_, within)| within)
        };
        self.tensors(|name| select(name).is_some(), select)
    }

    /// Checks the file of each `checked` tensor, and that it holds the tensor. Returns those that `select` wants.
    pub fn tensors(&self, checked: impl Fn(&str) -> bool, select: Select<'_>) -> Result<Block> {
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for (name, file) in self.files.iter().filter(|(name, _)| checked(name)) {
            listed.entry(file).or_default().push(name);
        }
        let mut block = Block::new();
        for (file, names) in listed {
            let shard = self.shard(file)?;
            if names.iter().any(|name| select(name).is_some()) {
                // Of a tensor that is in two files, the index says which copy counts.
                let is_here = |name: &str| self.files.get(name).is_none_or(|listed| listed == file);
                shard.add_tensors(&|name| select(name).filter(|_| is_here(name)), &mut block)?;
            }
            if let Some(name) = names.iter().find(|name| shard.header.info(name).is_none()) {
                refuse!("{INDEX} puts `{name}` in {file}, which does not hold it");
            }
        }
        Ok(block)
    }

    fn shard(&self, file: &str) -> Result<Arc<Shard>> {
        if file.is_empty() || !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) {
            refuse!("{INDEX} names {file:?}, but may only name files inside the model's folder");
        }
        self.single.clone().map_or_else(|| Shard::new(self.source.open_first(&[file])?).map(Arc::new), Ok)
    }

    fn require_experts(&self, layer: usize) -> Result<()> {
        let names = || self.files.keys().filter_map(|name| split_name(name));
        let sparse: BTreeSet<usize> = names().filter(|(_, within)| is_expert(within)).map(|(n, _)| n).collect();
        let (Some(first), Some(last)) = (sparse.first(), sparse.last()) else {
            refuse!("it has no experts under `model.layers.N.mlp` or `model.layers.N.block_sparse_moe`");
        };
        if sparse.contains(&layer) {
            return Ok(());
        }
        let fault = if names().any(|(number, _)| number == layer) { "is a dense layer" } else { "does not exist" };
        let choices = match last - first == sparse.len() - 1 {
            true => format!("{first} to {last}"),
            false => sparse.iter().map(usize::to_string).collect::<Vec<_>>().join(", "),
        };
        Err(Error::Value(format!("`layer` is {layer}, which {fault}; the model's MoE layers are {choices}")))
    }
}
