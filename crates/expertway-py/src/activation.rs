//! Activations, as the front passes them and asks about them.

use expertway::Activation;
use pyo3::prelude::*;

use crate::error::exception;

/// `(kind, limit, alpha)`.
#[derive(FromPyObject)]
pub struct ActivationSpec<'py>(pub Bound<'py, PyAny>, pub Option<f32>, pub Option<f32>);

impl ActivationSpec<'_> {
    pub fn parse(&self) -> PyResult<Activation> {
        let mut activation = Activation::new(self.0.extract()?);
        if let Some(limit) = self.1 {
            activation = activation.and_then(|activation| activation.limit(limit));
        }
        if let Some(alpha) = self.2 {
            activation = activation.and_then(|activation| activation.alpha(alpha));
        }
        activation.map_err(exception)
    }
}

/// An activation that has been checked, with its defaults filled in.
#[pyclass(frozen, get_all, name = "Activation", module = "expertway._native")]
pub struct CheckedActivation {
    kind: &'static str,
    limit: Option<f32>,
    alpha: Option<f32>,
    gated: bool,
}

impl From<&Activation> for CheckedActivation {
    fn from(activation: &Activation) -> Self {
        let (kind, limit, alpha) = activation.settings();
        Self { kind, limit, alpha, gated: activation.is_gated() }
    }
}

#[pymethods]
impl CheckedActivation {
    #[new]
    fn new(spec: ActivationSpec<'_>) -> PyResult<Self> {
        Ok(Self::from(&spec.parse()?))
    }

    #[staticmethod]
    fn all() -> Vec<Self> {
        expertway::internal::ACTIVATIONS.iter().map(Self::from).collect()
    }
}
