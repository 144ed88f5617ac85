//! `expertway._native`: tensors or their addresses, shapes and strides in, exceptions out. It links no PyTorch.

mod activation;
mod allocator;
mod call;
mod callback;
mod cast;
mod checkpoint;
mod deep_ep;
mod dlpack;
mod error;
mod extras;
mod group;
mod hub;
mod network;
mod reader;
mod route;
mod settings;
mod signature;
mod steps;
mod training;
mod view;
mod weight;
mod weight_format;

use std::{ffi::OsString, path::PathBuf};

use pyo3::prelude::*;

/// Names folders in which NVIDIA's wheels may be installed.
#[pyfunction]
pub fn add_search_roots(folders: Vec<PathBuf>) {
    expertway::internal::jit::add_search_roots(folders);
}

/// The instruction set of the CPU back end.
#[pyfunction]
pub fn cpu_isa() -> &'static str {
    expertway::internal::cpu_isa()
}

/// The fields of the command line's `DeepEp`, and those of each `Engine`.
type Packages = ((bool, bool, Option<OsString>), Vec<(String, Option<String>, Vec<String>, bool, String)>);

/// Runs the `expertway` command, and returns its exit status.
#[pyfunction]
#[pyo3(name = "main", signature = (args, packages = None))]
fn command_line(py: Python<'_>, args: Vec<OsString>, packages: Option<Packages>) -> PyResult<u8> {
    use expertway_cli::{DeepEp, Engine};
    let engine = |(name, version, releases, has_entry_point, switch)| Engine {
        name,
        version,
        releases,
        has_entry_point,
        switch,
    };
    let packages = packages.map(|((installed, ours, other), engines)| expertway_cli::Python {
        deep_ep: DeepEp { installed, ours, other: other.map(Into::into) },
        engines: engines.into_iter().map(engine).collect(),
    });
    let hub = hub::options(py.None());
    hub::detached(py, || expertway_cli::main(args, packages, hub))
}

#[pymodule]
mod _native {
    use expertway::{Recipe, internal::DTYPE_CODES};
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        activation::CheckedActivation,
        add_search_roots,
        call::{Call, experts, grouped_experts, linear, run_experts},
        cast::{CastCall, cast, dequantize},
        checkpoint::{StoredLayer, StoredModel},
        command_line, cpu_isa,
        deep_ep::{
            Barrier, Combining, DispatchOutputs, Dispatching, Pipe, Table, get_dispatch_layout, wait_for_signals,
            wait_stream,
        },
        error::Error,
        group::{Group, LateRows, Route, SentCombine, SentDispatch},
        reader::Reader,
        route::{route, route_backward},
        signature::Signature,
        steps::Steps,
        training::{TrainingCall, cast_weight, multiplies_fp8},
        weight::{decode, pack, pack_on_gpu, quantize, quantize_on_gpu, tile, unpack, untile},
        weight_format::WeightFormat,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::group::stop_waits_on_signals();
        module.getattr("Error")?.setattr("failed_rank", None::<usize>)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        module.add("DTYPES", DTYPE_CODES.map(|dtype| dtype.to_string()))?;
        module.add("CAST_FORMATS", crate::cast::formats(module.py())?)?;
        module.add("HISTORY_HEADER_SHAPE", Recipe::history_shape(0))?;
        module.add("MAX_MARGIN", Recipe::MAX_MARGIN)
    }
}
