//! Routing, and its gradient.

use expertway::Route;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::callback::waiting;
use crate::error::exception;
use crate::view::{Context, Input, Output};

/// The front's record of the options of `ew.route`, which is read by its fields' names.
#[derive(FromPyObject)]
pub struct Options {
    top_k: i64,
    score: String,
    renormalize: bool,
    groups: i64,
    keep_groups: i64,
    scale: f32,
}

impl Options {
    fn route(&self, logits: Input) -> PyResult<Route<'static>> {
        let count = |name, value: i64| {
            usize::try_from(value)
                .map_err(|_| PyValueError::new_err(format!("`{name}` is {value}, but must be above 0")))
        };
        Ok(Route::new(logits.0, count("top_k", self.top_k)?)
            .score(self.score.parse().map_err(exception)?)
            .renormalize(self.renormalize)
            .groups(count("groups", self.groups)?, count("keep_groups", self.keep_groups)?)
            .scale(self.scale))
    }
}

/// `out` is the ids and their weights.
#[pyfunction]
pub fn route(
    py: Python<'_>,
    context: Context,
    options: Options,
    logits: Input,
    bias: Option<Input>,
    out: [Output; 2],
) -> PyResult<()> {
    let (route, [ids, topk_weights]) = (options.route(logits)?.bias(bias.map(|bias| bias.0)), out);
    waiting(py, || route.run(&context.open()?, ids.0, topk_weights.0))
}

/// `inputs` is the logits, the ids and the gradient of their weights.
#[pyfunction]
pub fn route_backward(
    py: Python<'_>,
    context: Context,
    options: Options,
    inputs: [Input; 3],
    out: Output,
) -> PyResult<()> {
    let [logits, ids, grads] = inputs;
    let route = options.route(logits)?;
    waiting(py, || route.backward(&context.open()?, ids.0, grads.0, out.0))
}
