//! Routing, and its gradient.

use expertway::Route;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::error::exception;
use crate::view::{Context, View, optional};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(route, module)?)?;
    module.add_function(wrap_pyfunction!(route_backward, module)?)
}

/// The front's record of the options of `ew.route`, which is read by its fields' names.
#[derive(FromPyObject)]
struct Options {
    top_k: i64,
    score: String,
    renormalize: bool,
    groups: i64,
    keep_groups: i64,
    scale: f32,
}

impl Options {
    fn route(&self, logits: View<'_>, context: Context) -> PyResult<Route<'static>> {
        let count = |name, value: i64| {
            usize::try_from(value)
                .map_err(|_| PyValueError::new_err(format!("`{name}` is {value}, but must be above 0")))
        };
        Ok(Route::new(logits.tensor(context)?, count("top_k", self.top_k)?)
            .score(self.score.parse().map_err(exception)?)
            .renormalize(self.renormalize)
            .groups(count("groups", self.groups)?, count("keep_groups", self.keep_groups)?)
            .scale(self.scale))
    }
}

#[pyfunction]
fn route(
    py: Python<'_>,
    context: Context,
    options: Options,
    logits: View<'_>,
    bias: Option<View<'_>>,
    ids: View<'_>,
    topk_weights: View<'_>,
) -> PyResult<()> {
    let route = options.route(logits, context)?.bias(optional(bias, context)?);
    let (device, ids, topk_weights) = (context.device()?, ids.tensor_mut(context)?, topk_weights.tensor_mut(context)?);
    py.detach(|| route.run(&device, ids, topk_weights)).map_err(exception)
}

#[pyfunction]
fn route_backward(
    py: Python<'_>,
    context: Context,
    options: Options,
    logits: View<'_>,
    ids: View<'_>,
    grads: View<'_>,
    out: View<'_>,
) -> PyResult<()> {
    let (route, ids, grads) = (options.route(logits, context)?, ids.tensor(context)?, grads.tensor(context)?);
    let (device, out) = (context.device()?, out.tensor_mut(context)?);
    py.detach(|| route.backward(&device, ids, grads, out)).map_err(exception)
}
