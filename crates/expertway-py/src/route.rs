//! Routing, and its gradient.

use expertway::{Route, Tensor};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::callback::waiting;
use crate::error::exception;
use crate::reader::{Reader, field};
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
    fn route(&self, logits: Tensor<'static>) -> PyResult<Route<'static>> {
        let count = |name, value: i64| {
            usize::try_from(value)
                .map_err(|_| PyValueError::new_err(format!("`{name}` is {value}, but must be above 0")))
        };
        Ok(Route::new(logits, count("top_k", self.top_k)?)
            .score(self.score.parse().map_err(exception)?)
            .renormalize(self.renormalize)
            .groups(count("groups", self.groups)?, count("keep_groups", self.keep_groups)?)
            .scale(self.scale))
    }
}

/// `call` is the front's record, and `ids` and `topk_weights` are written.
#[pyfunction]
pub fn route(
    reader: &Reader,
    context: Context,
    call: &Bound<'_, PyAny>,
    ids: &Bound<'_, PyAny>,
    topk_weights: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let mut arguments = reader.for_call(context);
    let logits = arguments.dense("logits", &field!(call.logits))?;
    let bias = arguments.optional_dense("bias", &field!(call.bias))?;
    let (ids, topk_weights) = (arguments.output("ids", ids)?, arguments.output("topk_weights", topk_weights)?);
    let route = call.extract::<Options>()?.route(logits)?.bias(bias);
    waiting(call.py(), || route.run(&context.open()?, ids, topk_weights))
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
    let route = options.route(logits.0)?;
    waiting(py, || route.backward(&context.open()?, ids.0, grads.0, out.0))
}
