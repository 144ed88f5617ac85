//! Reads a layer of a checkpoint into tensors that the front has allocated.

use std::{collections::BTreeMap, path::PathBuf};

use expertway::{
    Score,
    internal::checkpoint::{activation_settings, named_parts, read_part},
};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::{
    exception,
    view::{Place, View},
};

#[pyclass(frozen, module = "expertway._native")]
pub struct StoredLayer(expertway::StoredLayer);

#[pymethods]
impl StoredLayer {
    #[new]
    fn open(py: Python<'_>, folder_or_hub_id: PathBuf, layer: usize) -> PyResult<Self> {
        py.detach(|| expertway::StoredLayer::open(folder_or_hub_id, layer)).map(Self).map_err(exception)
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

    #[getter]
    fn activation(&self) -> (&'static str, Option<f32>, Option<f32>) {
        activation_settings(self.0.config().activation)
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
        routing.set_item("score", if config.score == Score::Sigmoid { "sigmoid" } else { "softmax" })?;
        routing.set_item("renormalize", config.renormalize)?;
        routing.set_item("groups", config.groups)?;
        routing.set_item("keep_groups", config.keep_groups)?;
        routing.set_item("scale", config.scale)?;
        Ok(routing)
    }

    /// Fills `out`, which is on the CPU, with the part called `name` from index `first` on. Ctrl-C stops it.
    fn read(&self, py: Python<'_>, name: &str, first: usize, out: View<'_>) -> PyResult<()> {
        let Some((_, part)) = named_parts(&self.0).find(|(known, _)| *known == name) else {
            return Err(PyValueError::new_err(format!("the layer has no `{name}`")));
        };
        let out = out.tensor_mut(Place::CPU)?;
        let mut signals = Ok(());
        let outcome = py.detach(|| {
            read_part(&self.0, part, first, out, &mut || {
                signals = Python::attach(|py| py.check_signals());
                signals.is_ok()
            })
        });
        signals.and(outcome.map_err(exception))
    }
}
