//! The combine of all of DeepEP's modes.

use std::sync::Mutex;

use expertway::internal::deep_ep::CombineExtras;
use expertway::{Combine, DType, Device, SentCombine, Tensor, TensorMut};
use pyo3::{prelude::*, pybacked::PyBackedStr};

use super::scope::{Object, Scope};
use crate::callback::waiting;
use crate::error::exception;
use crate::extras::combine_extras;
use crate::group::{Group, Route, take};

/// A combine that has been sent.
#[pyclass(frozen, module = "expertway._native")]
pub struct Combining {
    sent: Mutex<Option<(SentCombine<'static>, Device, TensorMut<'static>)>>,
    /// The sums, and those of any carried weights.
    #[pyo3(get)]
    out: Py<PyAny>,
    #[pyo3(get)]
    carried: Option<Py<PyAny>>,
}

#[pymethods]
impl Combining {
    /// `inputs` is the rows, their route, the terms and any output. `operands` is up to two biases, any ids and weights
    /// of the slots to sum, and any weights to carry with their number for each token.
    #[new]
    #[allow(clippy::type_complexity, reason = "they are tuples from Python")]
    fn send<'py>(
        scope: Scope<'py>,
        group: &Group,
        inputs: (Object<'py>, Bound<'py, Route>, PyBackedStr, Option<Object<'py>>),
        operands: (Vec<Object<'py>>, Option<(Object<'py>, Object<'py>)>, Option<(Object<'py>, usize)>),
        extras: Object<'py>,
    ) -> PyResult<Self> {
        let ((x, route, terms, out), (biases, slots, carried)) = (inputs, operands);
        let (rows, route, (ids, weights)) = (scope.rows("x", &x, None)?, &route.get().0, slots.unzip());
        let (out, sums) = match out {
            Some(out) => scope.output("out", &out).map(|view| (out, view))?,
            None => scope.empty(rows.dtype(), &[route.tokens(), rows.shape()[1]])?,
        };
        let carried = carried.map(|(given, columns)| -> PyResult<_> {
            let shape = [route.tokens(), columns];
            let new = scope.allocate(&scope.torch_dtype(DType::F32)?, &shape, None)?;
            // SAFETY: that is what has been allocated.
            let view = unsafe { new.view(Tensor::from_raw, DType::F32, &shape) }?;
            Ok((new.tensor.unbind(), (scope.dense("topk_weights", &given, None)?, view)))
        });
        let (summed, carried) = carried.transpose()?.unzip();
        let bias = |index: usize| biases.get(index).map(|bias| scope.rows("bias", bias, None)).transpose();
        let ids = scope.optional("topk_idx", ids.as_ref())?;
        let combine = (Combine::new(rows, route).terms(terms.parse().map_err(exception)?))
            .topk_weights(scope.optional("topk_weights", weights.as_ref())?)
            .biases(bias(0)?, bias(1)?)
            .extras(CombineExtras { ids, carried, ..combine_extras(Some(extras))? });
        let (device, place) = (scope.device(group)?, scope.place);
        let sent = waiting(scope.py(), || place.follow().and_then(|()| combine.send(&group.0, &device)))?;
        Ok(Self { sent: Mutex::new(Some((sent, place.context.device()?, sums))), out: out.unbind(), carried: summed })
    }

    /// On the stream that it was sent on.
    fn receive(&self, py: Python<'_>) -> PyResult<()> {
        let (sent, device, out) = take(&self.sent)?;
        waiting(py, || sent.receive(&device, out))
    }
}
