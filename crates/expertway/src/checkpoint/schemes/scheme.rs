//! What a scheme provides.

use safetensors::Dtype;

use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::piece::Content;
use crate::checkpoint::scales::BlockSize;
use crate::checkpoint::source::{Block, FileTensor, Settings, Source};

pub struct Scheme {
    /// Its `quant_method` in `quantization_config`.
    pub method: &'static str,
    /// The suffixes of the tensors that replace a `.weight`: first the codes, then one that is always beside them.
    pub tensors: &'static [&'static str],
    /// Reads `quantization_config`, and refuses every setting that cannot be honoured.
    pub configure: fn(Settings<'_>, &Source) -> Result<Reader>,
}

pub enum Reader {
    /// Weights keep their names, and have a scale for each block of this size.
    Fp8(BlockSize),
    LowBit(Box<Take>),
}

/// Takes the tensors of a weight of the given shape, and returns its codes. `None` if the scheme has no such shapes.
pub type Take = dyn Fn(&mut Module<'_>, &[usize]) -> Result<Option<(FileTensor, Content)>> + Send + Sync;

/// The tensors of `block` whose keys begin with `start`. In the checkpoint, `prefix` comes before that.
pub struct Module<'a> {
    pub prefix: String,
    pub block: &'a mut Block,
    pub start: &'a str,
}

impl Module<'_> {
    pub fn name(&self) -> String {
        format!("{}{}", self.prefix, self.start)
    }

    pub fn optional(&mut self, end: &str, dtypes: &[Dtype], shape: &[usize]) -> Result<Option<FileTensor>> {
        let Some(tensor) = self.block.remove(&format!("{}{end}", self.start)) else { return Ok(None) };
        tensor.require(dtypes)?;
        let FileTensor { name, shape: found, .. } = &tensor;
        if found != shape {
            refuse!("`{name}` has shape {found:?}, but the model's sizes, bits and group size make it {shape:?}");
        }
        Ok(Some(tensor))
    }

    pub fn required(&mut self, end: &str, dtypes: &[Dtype], shape: &[usize]) -> Result<FileTensor> {
        match self.optional(end, dtypes, shape)? {
            Some(tensor) => Ok(tensor),
            None => refuse!("there is no `{}{end}`, which its `quantization_config` calls for", self.name()),
        }
    }
}
