//! Calls from the library back into Python, and the exceptions that they leave behind.

use expertway::TensorMut;
use pyo3::{exceptions::PyKeyboardInterrupt, prelude::*};

use crate::error::exception;
use crate::view::View;

/// Runs a call that may wait, without the GIL. An exception that Python code raised meanwhile takes precedence.
pub fn waiting<T: Send>(py: Python<'_>, call: impl FnOnce() -> expertway::Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(call);
    PyErr::take(py).map_or_else(|| outcome.map_err(exception), Err)
}

/// Calls back into Python from within [`waiting`].
pub fn call_back<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> expertway::Result<T> {
    Python::attach(|py| {
        // The first exception stands, and Python cannot be called while it is set.
        let earlier = PyErr::take(py);
        let outcome = call(py).map_err(|error| {
            let interrupted = error.is_instance_of::<PyKeyboardInterrupt>(py);
            let described: String = if interrupted { "it was interrupted".into() } else { error.to_string() };
            error.restore(py);
            expertway::Error::Group(described.into())
        });
        earlier.into_iter().for_each(|error| error.restore(py));
        outcome
    })
}

/// Asks the front's function for that many bytes.
pub fn allocate(function: &Bound<'_, PyAny>, bytes: usize) -> PyResult<TensorMut<'static>> {
    function.call1((bytes,))?.extract::<View<'_>>()?.tensor_mut()
}
