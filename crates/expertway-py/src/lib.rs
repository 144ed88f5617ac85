//! `expertway._native`: addresses, shapes and strides in, exceptions out. It knows nothing of PyTorch.

mod call;
mod view;

use std::path::PathBuf;

use pyo3::{
    create_exception,
    exceptions::{PyRuntimeError, PyTypeError, PyValueError},
    prelude::*,
};

create_exception!(expertway, Error, PyRuntimeError, "Any failure of Expertway other than a bad argument.");

/// The Python exception that stands for `error`.
fn exception(error: expertway::Error) -> PyErr {
    match error {
        expertway::Error::Value(message) => PyValueError::new_err(message),
        expertway::Error::Type(message) => PyTypeError::new_err(message),
        other => Error::new_err(other.to_string()),
    }
}

/// Names folders in which NVIDIA's wheels may be installed.
#[pyfunction]
fn add_search_roots(folders: Vec<PathBuf>) {
    expertway_jit::add_search_roots(folders);
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("DTYPES", view::DTYPES.map(|dtype| dtype.to_string()))?;
    module.add_function(wrap_pyfunction!(add_search_roots, module)?)?;
    call::register(module)
}
