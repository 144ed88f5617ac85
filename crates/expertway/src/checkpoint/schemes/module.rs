//! The tensors that stand for one weight.

use safetensors::Dtype;

use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::scales::read_finite;
use crate::checkpoint::source::{Block, FLOATS, FileTensor, block_prefix};

/// The suffixes of codes that do not have the weight's own name.
pub const CODES: [&str; 4] = [".qweight", ".weight_packed", "_packed", "_blocks"];
/// The suffixes of tensors that are always beside such codes, and so reveal that the codes are missing.
pub const COMPANIONS: [&str; 3] = [".qzeros", ".weight_scale", "_scales"];
/// Activations are never scaled by what calibration found, so these tensors are not needed.
pub const INPUT_SCALES: [&str; 3] = [".input_scale", ".input_global_scale", ".activation_scale"];

/// Whether a tensor under a weight's own name holds codes.
pub fn is_narrow(tensor: &FileTensor) -> bool {
    tensor.stored.bitsize() <= 8 && tensor.stored != Dtype::BOOL
}

pub fn squeezed(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&side| side != 1).collect()
}

/// llm-compressor's stacks hold FP8 and unpacked integer codes as wider floats. Only a scale with this suffix shows that.
pub const STACK_SCALE: &str = "_proj_scale";

/// The tensors of `block` that go with the weight whose key is, or would be, `plain`.
#[derive(Clone)]
pub struct Module<'a> {
    pub block: &'a Block,
    pub plain: &'a str,
    /// The keys that have been used.
    pub taken: Vec<String>,
}

impl<'a> Module<'a> {
    fn start(&self) -> &str {
        self.plain.strip_suffix(".weight").unwrap_or(self.plain)
    }

    pub fn name(&self) -> String {
        format!("{}{}", block_prefix(self.block), self.start())
    }

    /// A stack of experts is no module of its own, so tools spell `.weight_scale` as `_scale` or `_weight_scale` there.
    /// DeepSeek-V4 spells it `.scale`.
    pub fn find(&self, end: &str) -> Option<(&'a String, &'a FileTensor)> {
        let get = |joint: &str, role: &str| self.block.get_key_value(&format!("{}{joint}{role}", self.start()));
        match end.strip_prefix(".weight_") {
            Some(role) => [".weight_", "_weight_", "_", "."].into_iter().find_map(|joint| get(joint, role)),
            None if end == ".weight" => self.block.get_key_value(self.plain),
            None if INPUT_SCALES.contains(&end) => get("", end).or_else(|| get("_", &end[1..])),
            None => get("", end),
        }
    }

    /// A tensor that shows the weight to be quantised.
    pub fn evidence(&self) -> Option<&'a FileTensor> {
        let first = |ends: &[&str]| ends.iter().find_map(|end| self.block.get(&format!("{}{end}", self.start())));
        let scale = self.plain.strip_suffix("_proj").map(|start| format!("{start}{STACK_SCALE}"));
        let has_scale = scale.is_some_and(|scale| self.block.contains_key(&scale));
        first(&CODES).or_else(|| match self.block.get(self.plain) {
            Some(plain) => (is_narrow(plain) || has_scale).then_some(plain),
            None => first(&COMPANIONS),
        })
    }

    /// Takes a tensor of any type and shape.
    pub fn any(&mut self, end: &str) -> Option<FileTensor> {
        let (key, tensor) = self.find(end)?;
        self.taken.push(key.clone());
        Some(tensor.clone())
    }

    pub fn optional(&mut self, end: &str, dtypes: &[Dtype], shape: &[usize]) -> Result<Option<FileTensor>> {
        let Some(tensor) = self.any(end) else { return Ok(None) };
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

    /// Takes a tensor with one value for all matrices, one for each, or one for each gate and each up projection.
    pub fn per_matrix(&mut self, end: &str, dtypes: &[Dtype], matrices: Matrices) -> Result<FileTensor> {
        let known = [Vec::new(), matrices.shape(&[]), matrices.shape(&[1 + usize::from(matrices.halves)])];
        let found = self.find(end).map(|(_, tensor)| &tensor.shape);
        let fitting = found.filter(|found| known.iter().any(|shape| squeezed(shape) == squeezed(found)));
        self.required(end, dtypes, fitting.unwrap_or(&known[1]))
    }
}

/// The layout of the matrices in a stored tensor.
#[derive(Clone, Copy)]
pub struct Matrices {
    /// Their number, if the tensor has a dimension for it.
    pub count: Option<usize>,
    pub rows: usize,
    pub cols: usize,
    pub transposed: bool,
    /// Whether each is a gate above an up projection.
    pub halves: bool,
}

impl Matrices {
    pub fn one(rows: usize, cols: usize) -> Self {
        Self { count: None, rows, cols, transposed: false, halves: false }
    }

    /// The shape of a tensor that has `each` for every matrix.
    pub fn shape(&self, each: &[usize]) -> Vec<usize> {
        [self.count.as_slice(), each].concat()
    }

    /// The same for a grid of outputs by inputs, which is transposed if the matrices are.
    pub fn stored(&self, [down, across]: [usize; 2]) -> Vec<usize> {
        self.shape(&if self.transposed { [across, down] } else { [down, across] })
    }

    /// The value that a tensor from [`Module::per_matrix`] has for each row of matrix number `index`.
    pub fn of_each_row(&self, tensor: &FileTensor, index: usize) -> Result<Vec<u8>> {
        let all: usize = tensor.shape.iter().product();
        let (index, each) = if all == 1 { (0, 1) } else { (index, all / self.count.unwrap_or(1)) };
        let read = if FLOATS.contains(&tensor.stored) { read_finite } else { FileTensor::read_slice };
        let values = read(tensor, index, each)?;
        Ok(values.chunks(values.len() / each).flat_map(|value| value.repeat(self.rows / each)).collect())
    }
}
