//! Calls from the library back into Python, and the exceptions that they leave behind.

use expertway::{DType, Device, TensorMut};
use pyo3::{exceptions::PyKeyboardInterrupt, prelude::*};

use crate::error::exception;
use crate::view::Context;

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

/// The front's source of an exchange's memory: a function from a number of bytes, and whether they belong to a route,
/// to a tensor that the front keeps alive.
#[derive(FromPyObject)]
pub struct ExchangeMemory(Py<PyAny>);

impl ExchangeMemory {
    /// The address of that many bytes, and their tensor.
    fn allocate(&self, py: Python<'_>, bytes: usize, for_route: bool) -> PyResult<(usize, Box<dyn Send + Sync>)> {
        let tensor = self.0.call1(py, (bytes, for_route))?;
        Ok((tensor.call_method0(py, pyo3::intern!(py, "data_ptr"))?.extract(py)?, Box::new(tensor)))
    }

    pub fn take(
        &self,
        py: Python<'_>,
        context: Context,
        bytes: usize,
        for_route: bool,
    ) -> PyResult<TensorMut<'static>> {
        let (address, _) = self.allocate(py, bytes, for_route)?;
        // SAFETY: the front vouches for the memory, as it does for a view's.
        unsafe { TensorMut::from_raw(context.memory(), address, DType::U8, &[bytes], None) }.map_err(exception)
    }

    /// The call's device, which takes from here what an exchange between nodes needs.
    pub fn device(&self, py: Python<'_>, context: Context) -> PyResult<Device> {
        let (device, own) = (context.device()?, Self(self.0.clone_ref(py)));
        // SAFETY: as above.
        Ok(unsafe { device.with_allocator(move |bytes, for_route| call_back(|py| own.allocate(py, bytes, for_route))) })
    }
}
