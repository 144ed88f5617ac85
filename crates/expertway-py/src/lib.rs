//! `expertway._native`: addresses, shapes and strides in, exceptions out. It knows nothing of PyTorch.

mod allocator;
mod call;
mod callback;
mod cast;
mod checkpoint;
mod deep_ep;
mod error;
mod extras;
mod group;
mod hub;
mod network;
mod route;
mod steps;
mod training;
mod view;
mod weight;
mod weight_format;

use std::{ffi::OsString, path::PathBuf};

use pyo3::prelude::*;

use crate::error::Error;

/// Names folders in which NVIDIA's wheels may be installed.
#[pyfunction]
fn add_search_roots(folders: Vec<PathBuf>) {
    expertway::internal::jit::add_search_roots(folders);
}

/// The instruction set of the CPU back end.
#[pyfunction]
fn cpu_isa() -> &'static str {
    expertway::internal::cpu_isa()
}

/// Runs the `expertway` command, and returns its exit status.
#[pyfunction]
#[pyo3(name = "main", signature = (args, deep_ep = None))]
fn command_line(py: Python<'_>, args: Vec<OsString>, deep_ep: Option<(bool, bool, Option<OsString>)>) -> PyResult<u8> {
    let deep_ep =
        deep_ep.map(|(installed, ours, other)| expertway_cli::DeepEp { installed, ours, other: other.map(Into::into) });
    let hub = hub::options(py.None());
    hub::detached(py, || expertway_cli::main_with(args, deep_ep, hub))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<Error>())?;
    module.getattr("Error")?.setattr("failed_rank", None::<usize>)?;
    module.add("DTYPES", expertway::internal::DTYPE_CODES.map(|dtype| dtype.to_string()))?;
    module.add_function(wrap_pyfunction!(add_search_roots, module)?)?;
    module.add_function(wrap_pyfunction!(cpu_isa, module)?)?;
    module.add_function(wrap_pyfunction!(command_line, module)?)?;
    module.add_class::<checkpoint::StoredLayer>()?;
    module.add_class::<checkpoint::StoredModel>()?;
    group::register(module)?;
    deep_ep::register(module)?;
    cast::register(module)?;
    weight::register(module)?;
    steps::register(module)?;
    training::register(module)?;
    route::register(module)?;
    call::register(module)
}
