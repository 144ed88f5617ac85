//! Takes the front's tensors as they are, for the calls whose host time matters.
//!
//! An ordinary tensor is read here. Any other goes to the front's own functions, which describe, copy or refuse it.

use expertway::{DType, Tensor, TensorMut, Weight};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::dlpack::{Exchange, Layout};
use crate::error::exception;
use crate::view::{Context, FromRaw, View};
use crate::weight::WeightInput;
use crate::weight_format::parse;

/// What the binding is told about the front's tensors.
#[pyclass(frozen, module = "expertway._native")]
pub struct Reader {
    exchange: Option<Exchange>,
    types: Vec<Py<PyAny>>,
    view_of: Py<PyAny>,
    weight_view: Py<PyAny>,
    dense: Py<PyAny>,
}

#[pymethods]
impl Reader {
    /// `types` are those of ordinary tensors: a class, and then subclasses of it.
    #[new]
    fn new(
        py: Python<'_>,
        types: Vec<Py<PyAny>>,
        view_of: Py<PyAny>,
        weight_view: Py<PyAny>,
        dense: Py<PyAny>,
    ) -> Self {
        let exchange = types.first().and_then(|base| Exchange::of(base.bind(py)));
        Self { exchange, types, view_of, weight_view, dense }
    }

    /// Whether `value` is an ordinary tensor that holds its own values on `device`, with one of `dtypes` unless there
    /// are none, and with `shape`, in which a size that is a name may be anything.
    fn fits(
        &self,
        value: &Bound<'_, PyAny>,
        device: &Bound<'_, PyAny>,
        dtypes: &Bound<'_, PyTuple>,
        shape: &Bound<'_, PyTuple>,
    ) -> PyResult<bool> {
        let Some(layout) = self.layout_of_any_type(value) else { return Ok(false) };
        let agrees = |(wanted, &size): (Borrowed<'_, '_, PyAny>, &usize)| {
            wanted.is_instance_of::<PyString>() || wanted.extract::<usize>().is_ok_and(|wanted| wanted == size)
        };
        let (py, dtype) = (value.py(), field!(value.dtype));
        Ok(shape.len() == layout.shape().len()
            && shape.iter_borrowed().zip(layout.shape()).all(agrees)
            && (dtypes.is_empty() || dtypes.iter_borrowed().any(|allowed| allowed.is(&dtype)))
            && field!(value.device).eq(device)?
            && !value.call_method0(pyo3::intern!(py, "is_neg"))?.is_truthy()?
            && !(dtypes.is_empty() && value.call_method0(pyo3::intern!(py, "is_conj"))?.is_truthy()?))
    }
}

impl Reader {
    /// That of an ordinary tensor.
    pub fn layout(&self, value: &Bound<'_, PyAny>) -> Option<Layout> {
        self.describe(value, false)
    }

    /// The same where only its bytes matter.
    pub fn layout_of_any_type(&self, value: &Bound<'_, PyAny>) -> Option<Layout> {
        self.describe(value, true)
    }

    fn describe(&self, value: &Bound<'_, PyAny>, any_type: bool) -> Option<Layout> {
        let is_known = self.types.iter().any(|known| known.as_ptr() == value.get_type_ptr().cast());
        // SAFETY: its type is the one that `exchange` is of, or a subclass.
        self.exchange.filter(|_| is_known).and_then(|exchange| unsafe { exchange.layout(value, any_type) })
    }

    pub fn for_call(&self, context: Context) -> Arguments<'_> {
        Arguments { reader: self, ordinal: context.ordinal(), copies: Vec::new() }
    }
}

/// Reads the tensors of one call, which must all be on its device.
///
/// Those tensors and `copies` must be kept alive until the call has run. On a GPU, PyTorch's allocator then reuses their
/// memory only in stream order.
pub struct Arguments<'a> {
    reader: &'a Reader,
    ordinal: isize,
    pub copies: Vec<Py<PyAny>>,
}

impl Arguments<'_> {
    pub fn input(&self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<Tensor<'static>> {
        self.ordinary(tensor, Tensor::from_raw, |_| true)
            .map_or_else(|| self.described(name, tensor, false)?.tensor(), Ok)
    }

    pub fn output(&self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<TensorMut<'static>> {
        let ordinary = self.ordinary(tensor, TensorMut::from_raw, |_| true);
        ordinary.map_or_else(|| self.described(name, tensor, false)?.tensor_mut(), Ok)
    }

    /// The tensor if it is contiguous, or else a copy that is.
    pub fn dense(&mut self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<Tensor<'static>> {
        if let Some(view) = self.ordinary(tensor, Tensor::from_raw, Layout::is_contiguous) {
            return Ok(view);
        }
        let dense = self.reader.dense.bind(tensor.py()).call1((tensor,))?;
        let view = self.described(name, &dense, true)?.tensor();
        self.copies.push(dense.unbind());
        view
    }

    pub fn optional_dense(&mut self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Tensor<'static>>> {
        (!tensor.is_none()).then(|| self.dense(name, tensor)).transpose()
    }

    /// From its data, its scales or `None`, and the text of its format.
    pub fn weight(&self, name: &str, [data, scales, format]: [Bound<'_, PyAny>; 3]) -> PyResult<Weight<'static>> {
        let is_fp8 = |layout: &Layout| matches!(layout.dtype, DType::F8E4M3 | DType::F8E5M2);
        let ordinary = self.ordinary(&data, Tensor::from_raw, |layout| !(scales.is_none() && is_fp8(layout)));
        let ordinary_scales =
            if scales.is_none() { Some(None) } else { self.ordinary(&scales, Tensor::from_raw, |_| true).map(Some) };
        if let Some((data, scales)) = ordinary.zip(ordinary_scales) {
            return Weight::new(data, scales, parse(format.cast::<PyString>()?.to_str()?)?).map_err(exception);
        }
        let view = self.reader.weight_view.bind(data.py()).call1((name, data, scales, format, self.ordinal))?;
        Ok(view.extract::<WeightInput>()?.0)
    }

    fn ordinary<T>(
        &self,
        tensor: &Bound<'_, PyAny>,
        from_raw: FromRaw<T>,
        fits: impl FnOnce(&Layout) -> bool,
    ) -> Option<T> {
        let layout = self.reader.layout(tensor).filter(|layout| layout.ordinal == self.ordinal && fits(layout))?;
        // SAFETY: the tensor is kept alive (see `Arguments`), and operations check that outputs overlap no input.
        unsafe { layout.view(from_raw) }
    }

    #[cold]
    fn described<'py>(&self, name: &str, tensor: &Bound<'py, PyAny>, is_dense: bool) -> PyResult<View<'py>> {
        self.reader.view_of.bind(tensor.py()).call1((name, tensor, self.ordinal, is_dense))?.extract()
    }
}

/// A field of one of the front's records, or an array of several.
macro_rules! field {
    ($record:ident.$name:ident) => {
        $record.getattr(pyo3::intern!($record.py(), stringify!($name)))?
    };
    ($record:ident.[$($name:ident),+]) => {
        [$(field!($record.$name)),+]
    };
}
pub(crate) use field;
