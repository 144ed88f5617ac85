//! Loads a saved weight from a safetensors file.

use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use super::header::read_header;
use super::parts::E8M0;
use crate::base::{Error, Memory, Result, Tensor, require};
use crate::numeric::{DType, SmallFloat, mx_value, widen};
use crate::quant::codec::Zeros;
use crate::quant::format::WeightFormat;
use crate::quant::packed::PARTS;
use crate::quant::packed::rows::read_bits;
use crate::quant::weight::Weight;

/// A quantised weight that Python's `QuantizedWeight.state_dict` has saved, in host memory and ready to multiply.
///
/// For a GPU, copy [`data`](Self::data) and any [`scales`](Self::scales) there, and pass them to [`Weight::new`].
#[derive(Clone, Debug)]
pub struct SavedWeight {
    format: WeightFormat,
    shape: Vec<usize>,
    data: (Vec<u8>, Vec<usize>),
    scales: Option<(Vec<f32>, Vec<usize>)>,
}

impl SavedWeight {
    /// Reads the weight whose tensors' names start with `prefix` from the bytes of a safetensors file.
    pub fn from_safetensors(file: &[u8], prefix: &str) -> Result<Self> {
        let tensors = SafeTensors::deserialize(file)
            .map_err(|why| Error::Value(format!("`file` is not in the safetensors format: {why}")))?;
        let tensor = |name: &str| tensors.tensor(&format!("{prefix}{name}")).ok();
        let Some(header) = tensor("header").filter(|header| header.dtype() == Dtype::I64) else {
            return Err(Error::Value(format!("`file` has no int64 `{prefix}header`, but must hold a saved weight")));
        };
        let header = Vec::from_iter(header.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)));
        let shapes = PARTS.into_iter().filter_map(|name| {
            tensor(name).map(|part| (name.to_owned(), (dtype_name(part.dtype()), part.shape().to_vec())))
        });
        let (format, shape, _) = read_header(prefix, &header, &shapes.collect())?;

        let floats = |name| tensor(name).map(|part| finite_floats(&format!("{prefix}{name}"), &part)).transpose();
        let (scales, bytes) = (floats("scales")?, PARTS.map(|name| tensor(name).map_or(&[][..], |part| part.data())));
        let Some(packing) = format.packing() else {
            return Ok(Self { format, data: (bytes[0].to_vec(), shape.clone()), shape, scales });
        };
        floats("global_scales")?;
        if packing.zeros == Zeros::Float {
            floats("zeros")?;
        }
        let experts = &shape[..shape.len() - 2];
        let count: usize = experts.iter().product();
        let mut data = vec![0; count * packing.bytes()];
        for (expert, out) in data.chunks_mut(packing.bytes()).enumerate() {
            packing.pack_parts(bytes.map(|all| &all[all.len() / count * expert..][..all.len() / count]), out)?;
        }
        Ok(Self { format, data: (data, [experts, &[packing.bytes()]].concat()), shape, scales: None })
    }

    /// How it is stored.
    pub fn format(&self) -> WeightFormat {
        self.format
    }

    /// `[outputs, inputs]` or `[experts, outputs, inputs]`.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The E4M3 values or the packed bytes, and their shape.
    pub fn data(&self) -> (&[u8], &[usize]) {
        (&self.data.0, &self.data.1)
    }

    /// An FP8 weight's scales, and their shape.
    pub fn scales(&self) -> Option<(&[f32], &[usize])> {
        self.scales.as_ref().map(|(values, shape)| (&values[..], &shape[..]))
    }

    /// The weight, for a call on the CPU.
    pub fn weight(&self) -> Result<Weight<'_>> {
        let scales = self.scales().map(|(values, shape)| Tensor::new(values, shape)).transpose()?;
        let ((bytes, shape), dtype) = (self.data(), if scales.is_some() { DType::F8E4M3 } else { DType::U8 });
        // SAFETY: both types take a byte, `bytes` fill `shape`, and the result borrows them.
        let data = unsafe { Tensor::from_raw(Memory::Host, bytes.as_ptr().expose_provenance(), dtype, shape, None) }?;
        Weight::new(data, scales, self.format)
    }
}

/// The library's type for a stored one.
fn own_dtype(dtype: Dtype) -> Option<DType> {
    Some(match dtype {
        Dtype::BF16 => DType::BF16,
        Dtype::F16 => DType::F16,
        Dtype::F32 => DType::F32,
        Dtype::I32 => DType::I32,
        Dtype::U8 => DType::U8,
        Dtype::F8_E4M3 => DType::F8E4M3,
        _ => return None,
    })
}

fn dtype_name(dtype: Dtype) -> String {
    let other = || if dtype == Dtype::F8_E8M0 { E8M0.to_owned() } else { dtype.to_string() };
    own_dtype(dtype).map_or_else(other, |dtype| dtype.to_string())
}

/// The values and the shape of a tensor of floats or of E8M0 bytes.
fn finite_floats(name: &str, tensor: &TensorView<'_>) -> Result<(Vec<f32>, Vec<usize>)> {
    let dtype = own_dtype(tensor.dtype()).unwrap_or(DType::U8);
    let value = |bytes: &[u8]| match dtype {
        DType::U8 => mx_value(bytes[0]),
        DType::F8E4M3 => SmallFloat::E4M3.value(bytes[0]),
        _ => widen(read_bits(bytes), dtype),
    };
    let values = Vec::from_iter(tensor.data().chunks(dtype.bytes()).map(value));
    for (index, value) in values.iter().enumerate() {
        require!(value.is_finite(), "`{name}` is {value} at element {index}, but must be finite; quantise it again");
    }
    Ok((values, tensor.shape().to_vec()))
}
