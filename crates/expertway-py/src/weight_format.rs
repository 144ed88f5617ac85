//! The class through which the front asks about weight formats. Types go by PyTorch's names, such as `bfloat16`.

use expertway::DType;
use expertway::internal::{DTYPE_CODES, quant};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

use crate::error::exception;

/// The format whose text is `text`.
pub fn parse(text: &str) -> PyResult<expertway::WeightFormat> {
    text.parse().map_err(exception)
}

/// `str` of one gives the text that it is made from, which is how it crosses PyTorch's dispatcher.
#[pyclass(frozen, module = "expertway._native")]
pub struct WeightFormat(expertway::WeightFormat);

#[pymethods]
impl WeightFormat {
    #[classattr]
    const FP8_BLOCK: usize = quant::FP8_BLOCK;
    #[classattr]
    const FP8_STEP: usize = quant::FP8_STEP;
    #[classattr]
    const PARTS: [&'static str; 5] = quant::PARTS;
    #[classattr]
    const HEADER_FIELDS: [&'static str; 9] = quant::HEADER_FIELDS;

    #[new]
    fn new(text: &str) -> PyResult<Self> {
        parse(text).map(Self)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    /// Returns `value` if it names a format.
    #[staticmethod]
    fn check_name(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<String> {
        let (names, given) = (expertway::WeightFormat::names(), format!("`{argument}` is {value:?}"));
        match value.extract::<String>() {
            Ok(name) if names.contains(&name.as_str()) => Ok(name),
            Ok(_) => Err(PyValueError::new_err(format!("{given}, but must be '{}'", names.join("' or '")))),
            Err(_) => Err(PyTypeError::new_err(format!("{given}, but must be a string such as '{}'", names[0]))),
        }
    }

    #[staticmethod]
    fn fp8(block_rows: &Bound<'_, PyAny>) -> PyResult<Self> {
        expertway::WeightFormat::fp8(integer("block_rows", block_rows)?).map(Self).map_err(exception)
    }

    #[staticmethod]
    fn check_fp8_shapes(data: Vec<usize>, scales: Vec<usize>, block_rows: usize) -> PyResult<()> {
        quant::check_fp8_shapes(&data, &scales, block_rows).map_err(exception)
    }

    /// What `ew.quantize` makes of a weight.
    #[staticmethod]
    fn for_quantizing(
        name: &Bound<'_, PyAny>,
        shape: Vec<usize>,
        dtype: &str,
        group_size: Option<&Bound<'_, PyAny>>,
        zeros: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (name, zeros) = (Self::check_name("format", name)?, zeros.map(ToString::to_string));
        let group_size = group_size.map(|size| integer("group_size", size)).transpose()?;
        expertway::WeightFormat::for_quantizing(&name, &shape, named_dtype(dtype)?, group_size, zeros.as_deref())
            .map(Self)
            .map_err(exception)
    }

    #[staticmethod]
    fn fp8_groups(shape: Vec<usize>, group_size: i64) -> PyResult<Self> {
        expertway::WeightFormat::fp8_groups(&shape, group_size).map(Self).map_err(exception)
    }

    /// That of a low-bit weight with these parts.
    #[staticmethod]
    fn of_parts(name: &str, group_size: &Bound<'_, PyAny>, parts: quant::PartShapes) -> PyResult<Self> {
        let (format, group_size) = (name.parse().map_err(exception)?, integer("group_size", group_size)?);
        let (packing, _) = quant::packing_of_parts(format, group_size, &parts).map_err(exception)?;
        Ok(Self(expertway::WeightFormat::Packed(packing)))
    }

    /// That of a saved weight, and the type that it is decoded to.
    #[staticmethod]
    fn read_header(prefix: &str, header: Vec<i64>, parts: quant::PartShapes) -> PyResult<(Self, &'static str)> {
        let (format, _, dtype) = quant::read_header(prefix, &header, &parts).map_err(exception)?;
        Ok((Self(format), dtype.name()))
    }

    fn header(&self, shape: Vec<usize>, dtype: &str) -> PyResult<[i64; 9]> {
        quant::write_header(self.0, &shape, named_dtype(dtype)?).map_err(exception)
    }

    #[getter]
    fn name(&self) -> &'static str {
        self.0.name()
    }

    #[getter]
    fn block_rows(&self) -> Option<usize> {
        if let expertway::WeightFormat::Fp8 { block_rows } = self.0 { Some(block_rows) } else { None }
    }

    #[getter]
    fn group_size(&self) -> Option<usize> {
        self.0.group_size()
    }

    #[getter]
    fn zeros(&self) -> Option<&'static str> {
        self.0.zeros()
    }

    #[getter]
    fn takes_fp8_inputs(&self) -> bool {
        self.0.takes_fp8_inputs()
    }

    /// What quantising or packing one matrix on a GPU needs.
    fn scratch_bytes(&self, block_rows: usize) -> usize {
        self.0.packing().map_or(0, |packing| quant::GpuParts::scratch_bytes(packing, block_rows))
    }

    #[getter]
    fn matrix_shape(&self) -> Option<(usize, usize)> {
        self.0.matrix_shape().map(Into::into)
    }

    #[getter]
    fn matrix_bytes(&self) -> usize {
        self.0.packing().map_or(0, |packing| packing.bytes())
    }

    #[getter]
    fn parts(&self) -> Vec<(&'static str, Vec<usize>, &'static str)> {
        let parts = self.0.packing().into_iter().flat_map(|packing| packing.parts());
        parts.map(|(name, shape, dtype)| (name, shape, dtype.name())).collect()
    }
}

fn integer(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<i64> {
    if !value.is_instance_of::<PyInt>() || value.is_instance_of::<PyBool>() {
        return Err(PyTypeError::new_err(format!("`{argument}` is {value:?}, but must be an integer")));
    }
    value.extract().map_err(|_| PyValueError::new_err(format!("`{argument}` is {value}, but must fit in 64 bits")))
}

fn named_dtype(name: &str) -> PyResult<DType> {
    let dtype = DTYPE_CODES.into_iter().find(|dtype| dtype.name() == name);
    dtype.ok_or_else(|| PyTypeError::new_err(format!("`dtype` is {name}, but must be bfloat16, float16 or float32")))
}
