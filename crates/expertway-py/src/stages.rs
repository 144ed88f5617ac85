//! The steps around a layer's products, and their gradients.

use expertway::{
    Route,
    internal::training::{ActivationGradient, SlotSort, SlotSum},
};
use pyo3::prelude::*;

use crate::{
    call::ActivationSpec,
    callback::allocate,
    exception,
    view::{Place, View, optional},
};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(sort_slots, module)?)?;
    module.add_function(wrap_pyfunction!(sum_slots, module)?)?;
    module.add_function(wrap_pyfunction!(activation_gradient, module)?)?;
    module.add_function(wrap_pyfunction!(route_gradient, module)?)
}

/// `scratch` is a function that allocates a number of bytes.
#[pyfunction]
fn sort_slots(
    py: Python<'_>,
    place: Place,
    ids: View<'_>,
    outputs: (View<'_>, View<'_>, View<'_>),
    scratch: Bound<'_, PyAny>,
) -> PyResult<()> {
    let sort = SlotSort {
        ids: ids.tensor(place)?,
        counts: outputs.0.tensor_mut(place)?,
        token_of_row: outputs.1.tensor_mut(place)?,
        row_of_slot: outputs.2.tensor_mut(place)?,
    };
    let device = place.device()?;
    let scratch = allocate(&scratch, sort.scratch_bytes(&device).map_err(exception)?, place)?;
    py.detach(|| sort.run(&device, scratch)).map_err(exception)
}

#[pyfunction]
fn sum_slots(
    py: Python<'_>,
    place: Place,
    rows: View<'_>,
    row_of_slot: View<'_>,
    topk_weights: Option<View<'_>>,
    out: View<'_>,
) -> PyResult<()> {
    let topk_weights = optional(topk_weights, place)?;
    let sum = SlotSum { rows: rows.tensor(place)?, row_of_slot: row_of_slot.tensor(place)?, topk_weights };
    let (device, out) = (place.device()?, out.tensor_mut(place)?);
    py.detach(|| sum.run(&device, out)).map_err(exception)
}

#[pyfunction]
fn activation_gradient(
    py: Python<'_>,
    place: Place,
    inputs: (View<'_>, View<'_>, View<'_>, View<'_>),
    activation: ActivationSpec<'_>,
    interleaved: bool,
    outputs: (View<'_>, View<'_>, View<'_>),
) -> PyResult<()> {
    let gradient = ActivationGradient {
        kept: inputs.0.tensor(place)?,
        grads: inputs.1.tensor(place)?,
        row_of_slot: inputs.2.tensor(place)?,
        topk_weights: inputs.3.tensor(place)?,
        activation: activation.parse()?,
        interleaved,
    };
    let (kept_grads, weighted) = (outputs.0.tensor_mut(place)?, outputs.1.tensor_mut(place)?);
    let (device, weight_grads) = (place.device()?, outputs.2.tensor_mut(place)?);
    py.detach(|| gradient.run(&device, kept_grads, weighted, weight_grads)).map_err(exception)
}

#[pyfunction]
fn route_gradient(
    py: Python<'_>,
    place: Place,
    inputs: (View<'_>, View<'_>, View<'_>),
    scoring: (&str, bool, f32),
    out: View<'_>,
) -> PyResult<()> {
    let (score, renormalize, scale) = scoring;
    let (logits, ids, grads) = (inputs.0.tensor(place)?, inputs.1.tensor(place)?, inputs.2.tensor(place)?);
    let route = Route::new(logits, ids.shape().last().map_or(0, |&top_k| top_k))
        .score(score.parse().map_err(exception)?)
        .renormalize(renormalize)
        .scale(scale);
    let (device, out) = (place.device()?, out.tensor_mut(place)?);
    py.detach(|| route.backward(&device, ids, grads, out)).map_err(exception)
}
