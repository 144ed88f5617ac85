//! Reads a layer of a checkpoint into tensors that the front has allocated.

use std::{collections::BTreeMap, path::PathBuf};

use expertway::internal::checkpoint;
use expertway::internal::checkpoint::{named_parts, read_packed_part, read_part};
use expertway::{HubOptions, Part, WeightFormat};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::error::exception;
use crate::hub;
use crate::view::{Context, Output};
use crate::weight::packing;

/// The extra steps that `ew.MoE` takes.
#[rustfmt::skip]
const STEPS: &[&str] = &[
    "expert_factors", "float32_router", "from_latent", "groups_by_best", "identity_experts", "logit_cap",
    "norm_epsilon", "output_bias", "output_norm", "routed_input_norm", "routed_output_norm", "router_norm",
    "shared_activation", "shared_gate", "shared_input_norm", "shared_output_norm", "shared_scale", "sum_floor",
    "sum_offset", "to_latent", "token_experts", "weights_inputs",
];

#[pyclass(frozen, module = "expertway._native")]
pub struct StoredLayer(expertway::StoredLayer);

#[pymethods]
impl StoredLayer {
    #[new]
    fn open(
        py: Python<'_>,
        folder_or_hub_id: PathBuf,
        layer: usize,
        revision: Option<String>,
        token: Py<PyAny>,
    ) -> PyResult<Self> {
        let options = revision.into_iter().fold(hub::options(token), HubOptions::revision);
        hub::detached(py, || expertway::StoredLayer::open_with_steps(folder_or_hub_id, layer, &options, STEPS))?
            .map(Self)
            .map_err(exception)
    }

    #[getter]
    fn commit(&self) -> Option<&str> {
        self.0.commit()
    }

    #[getter]
    fn dtype(&self) -> String {
        self.0.dtype().to_string()
    }

    #[getter]
    fn shapes(&self) -> Vec<(&'static str, &[usize])> {
        named_parts(&self.0).filter_map(|(name, part)| Some((name, self.0.shape(part)?))).collect()
    }

    /// For each part that can be read as FP8, the rows that share a scale.
    #[getter]
    fn block_rows(&self) -> BTreeMap<&'static str, usize> {
        named_parts(&self.0).filter_map(|(name, part)| Some((name, self.0.block_rows(part)?))).collect()
    }

    /// For each part that is kept in packed form, its format.
    #[getter]
    fn packings(&self) -> BTreeMap<&'static str, String> {
        named_parts(&self.0)
            .filter_map(|(name, part)| Some((name, WeightFormat::Packed(self.0.packing(part)?).to_string())))
            .collect()
    }

    /// Whether the checkpoint asks for `input_format="fp8"`.
    #[getter]
    fn fp8_inputs(&self) -> bool {
        self.0.input_format().is_some()
    }

    #[getter]
    fn activation(&self) -> (&'static str, Option<f32>, Option<f32>) {
        self.0.config().activation.settings()
    }

    #[getter]
    fn shared_activation(&self) -> (&'static str, Option<f32>, Option<f32>) {
        self.0.config().shared_activation.settings()
    }

    #[getter]
    fn steps(&self) -> BTreeMap<&'static str, f32> {
        self.0.config().steps().collect()
    }

    #[getter]
    fn float32_logits(&self) -> bool {
        self.0.config().float32_logits
    }

    /// The arguments of `route`, but for the tensors.
    #[getter]
    fn routing<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (config, routing) = (self.0.config(), PyDict::new(py));
        routing.set_item("top_k", config.top_k)?;
        routing.set_item("score", config.score.name())?;
        routing.set_item("renormalize", config.renormalize)?;
        routing.set_item("groups", config.groups)?;
        routing.set_item("keep_groups", config.keep_groups)?;
        routing.set_item("scale", config.scale)?;
        Ok(routing)
    }

    /// Fills `out`, which is on the CPU, with the part called `name` from index `first` on. Ctrl-C stops it.
    fn read(&self, py: Python<'_>, name: &str, first: usize, out: Output) -> PyResult<()> {
        let part = self.part(name)?;
        interruptible(py, |go_on| read_part(&self.0, part, first, out.0, go_on))
    }

    /// The same for packed matrices, which are quantised unless the part has a packing.
    fn read_packed(
        &self,
        py: Python<'_>,
        context: Context,
        start: (String, usize),
        format: &str,
        out: Output,
    ) -> PyResult<()> {
        let (part, packing) = (self.part(&start.0)?, packing(format)?);
        // This sets the quantiser's number of threads.
        context.device()?;
        interruptible(py, |go_on| read_packed_part(&self.0, part, start.1, packing, out.0, go_on))
    }
}

impl StoredLayer {
    fn part(&self, name: &str) -> PyResult<Part> {
        let found = named_parts(&self.0).find(|(known, _)| *known == name);
        found.map(|(_, part)| part).ok_or_else(|| PyValueError::new_err(format!("the layer has no `{name}`")))
    }
}

/// Runs `read` without the GIL. It is told to stop once a signal handler has raised.
fn interruptible(
    py: Python<'_>,
    read: impl FnOnce(&mut dyn FnMut() -> bool) -> expertway::Result<()> + Send,
) -> PyResult<()> {
    let mut signals = Ok(());
    let outcome = hub::detached(py, || {
        read(&mut || {
            signals = Python::attach(|py| py.check_signals());
            signals.is_ok()
        })
    })?;
    signals.and(outcome.map_err(exception))
}

#[pyclass(frozen, module = "expertway._native")]
pub struct StoredModel(checkpoint::StoredModel);

#[pymethods]
impl StoredModel {
    #[new]
    fn open(py: Python<'_>, folder: PathBuf) -> PyResult<Self> {
        py.detach(|| checkpoint::StoredModel::open(folder)).map(Self).map_err(exception)
    }

    #[getter]
    fn other_tensors(&self) -> BTreeMap<&str, &str> {
        self.0.other_tensors().collect()
    }

    fn experts(
        &self,
        module: &str,
        shape: [usize; 3],
        gated: bool,
        interleaved: bool,
    ) -> PyResult<Option<StoredLayer>> {
        Ok(self.0.experts(module, shape, gated, interleaved).map_err(exception)?.map(StoredLayer))
    }

    #[getter]
    fn modules(&self) -> Vec<&str> {
        self.0.modules().collect()
    }

    fn module(&self, module: &str, shape: [usize; 2], has_bias: bool) -> PyResult<(StoredLayer, Vec<String>)> {
        let (weight, tensors) = self.0.module(module, shape, has_bias).map_err(exception)?;
        Ok((StoredLayer(weight), tensors))
    }
}
