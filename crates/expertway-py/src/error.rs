//! The exceptions that stand for the library's errors.

use expertway::GroupError;
use pyo3::create_exception;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

create_exception!(expertway, Error, PyRuntimeError, "Any failure of Expertway other than a bad argument.");

/// The Python exception that stands for `error`.
pub fn exception(error: expertway::Error) -> PyErr {
    match error {
        expertway::Error::Value(message) => PyValueError::new_err(message),
        expertway::Error::Type(message) => PyTypeError::new_err(message),
        expertway::Error::Group(GroupError { message, failed_rank, .. }) => Python::attach(|py| {
            let error = Error::new_err(message);
            error.value(py).setattr("failed_rank", failed_rank).err().unwrap_or(error)
        }),
        other => Error::new_err(other.to_string()),
    }
}
