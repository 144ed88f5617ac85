//! Reaches the hub through `expertway._download`, and so through `huggingface_hub`. The extension links no HTTP client.

use std::ops::Range;

use expertway::HubOptions;
use expertway::internal::checkpoint::{Answer, Client};
use pyo3::{marker::Ungil, prelude::*, types::PyByteArray};

use crate::error::Error;

/// An `expertway._download.Repository`.
struct Repository(Py<PyAny>);

/// `token` is as in `huggingface_hub`, which is imported only once a download is needed.
pub fn options(token: Py<PyAny>) -> HubOptions {
    HubOptions::new().client(move |id| {
        let repository =
            ask(|py| Ok(py.import("expertway._download")?.call_method1("Repository", (id, &token))?.unbind()));
        Ok(Box::new(Repository(repository?)))
    })
}

impl Client for Repository {
    fn commit(&self, revision: &str, name: &str) -> Answer<Option<String>> {
        ask(|py| self.0.call_method1(py, "commit", (revision, name))?.extract(py))
    }

    fn size(&self, commit: &str, name: &str) -> Answer<Option<u64>> {
        ask(|py| self.0.call_method1(py, "size", (commit, name))?.extract(py))
    }

    fn read(&self, commit: &str, ranges: &[(&str, Range<u64>)]) -> Answer<Vec<Vec<u8>>> {
        let ranges: Vec<_> = ranges.iter().map(|(name, range)| (name, range.start, range.end)).collect();
        ask(|py| {
            let parts: Vec<Bound<'_, PyByteArray>> =
                self.0.bind(py).call_method1("read", (commit, ranges))?.extract()?;
            Ok(parts.into_iter().map(|part| part.to_vec()).collect())
        })
    }
}

/// An `ew.Error` becomes its message. Any other exception, such as that of Ctrl-C, is left for [`detached`] to raise.
fn ask<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Answer<T> {
    Python::attach(|py| {
        call(py).map_err(|error| {
            let message = error.value(py).to_string();
            if !error.is_instance_of::<Error>(py) {
                error.restore(py);
            }
            message
        })
    })
}

/// Runs `work`, which may download, without the GIL.
pub fn detached<T: Ungil>(py: Python<'_>, work: impl FnOnce() -> T + Ungil) -> PyResult<T> {
    let outcome = py.detach(work);
    PyErr::take(py).map_or(Ok(outcome), Err)
}
