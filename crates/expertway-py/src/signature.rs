//! Tells the front when its dispatcher would hand a call's arguments to the kernel as they are.

use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyTuple};
use pyo3::{exceptions::PyValueError, intern, prelude::*};

use crate::reader::Reader;

#[derive(Clone, Copy)]
enum Kind {
    Tensor,
    Bool,
    Int,
    Float,
    Str,
}

/// The types of an operation's parameters.
#[pyclass(frozen, module = "expertway._native")]
pub struct Signature {
    reader: Py<Reader>,
    /// Each one's kind, and whether it may be `None`.
    parameters: Vec<(Kind, bool)>,
}

#[pymethods]
impl Signature {
    /// `types` are as in a schema, such as `Tensor?`.
    #[new]
    fn new(reader: Py<Reader>, types: Vec<String>) -> PyResult<Self> {
        let parameter = |name: &String| {
            let kind = match name.trim_end_matches('?') {
                "Tensor" => Kind::Tensor,
                "bool" => Kind::Bool,
                "int" | "SymInt" => Kind::Int,
                "float" => Kind::Float,
                "str" => Kind::Str,
                _ => return Err(PyValueError::new_err(format!("`types` has {name}, which no parameter can be"))),
            };
            Ok((kind, name.ends_with('?')))
        };
        Ok(Self { reader, parameters: types.iter().map(parameter).collect::<PyResult<_>>()? })
    }

    /// Whether each of `args` has exactly its parameter's type, and each tensor is ordinary, holds its own values and
    /// needs no gradient.
    fn is_plain(&self, args: &Bound<'_, PyTuple>, grad_enabled: bool) -> PyResult<bool> {
        for (value, &(kind, is_optional)) in args.iter_borrowed().zip(&self.parameters) {
            let is_int = || value.is_exact_instance_of::<PyInt>() && value.extract::<i64>().is_ok();
            let is_plain = match kind {
                _ if value.is_none() => is_optional,
                Kind::Tensor => self.is_plain_tensor(&value, grad_enabled)?,
                Kind::Bool => value.is_exact_instance_of::<PyBool>(),
                Kind::Int => is_int(),
                Kind::Float => value.is_exact_instance_of::<PyFloat>() || is_int(),
                Kind::Str => value.cast_exact::<PyString>().is_ok_and(|text| text.to_str().is_ok()),
            };
            if !is_plain {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Signature {
    fn is_plain_tensor(&self, value: &Bound<'_, PyAny>, grad_enabled: bool) -> PyResult<bool> {
        let py = value.py();
        // An empty tensor does not show whether it has storage.
        Ok(self.reader.get().layout(value).is_some_and(|layout| !layout.is_empty())
            && !(grad_enabled && value.getattr(intern!(py, "requires_grad"))?.is_truthy()?)
            && !value.call_method0(intern!(py, "is_neg"))?.is_truthy()?)
    }
}
