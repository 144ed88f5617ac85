//! The matrix products of training.

use expertway::{
    Backend,
    internal::{
        DTYPE_CODES,
        training::{GemmCall, Operand, WgradCall},
    },
};
use pyo3::{prelude::*, types::PyTuple};

use crate::{
    call::ActivationSpec,
    callback::allocate,
    exception,
    view::{Place, View, optional},
    weight::weight,
};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(casts_activations, module)?)?;
    module.add_function(wrap_pyfunction!(product, module)?)?;
    module.add_function(wrap_pyfunction!(weight_gradient, module)?)
}

/// `(values, scales, gather)`. The front vouches for the gather, which its own sort has made.
#[derive(FromPyObject)]
struct OperandView<'py>(View<'py>, Option<View<'py>>, Option<View<'py>>);

impl OperandView<'_> {
    fn operand(self, place: Place) -> PyResult<Operand<'static>> {
        Ok(Operand { data: self.0.tensor(place)?, scales: optional(self.1, place)?, gather: optional(self.2, place)? })
    }
}

#[pyfunction]
fn casts_activations(place: Place) -> PyResult<bool> {
    Ok(place.device()?.backend() == Backend::Hopper)
}

#[pyfunction]
fn product(
    py: Python<'_>,
    place: Place,
    inputs: (OperandView<'_>, Bound<'_, PyTuple>, Option<View<'_>>, Option<View<'_>>),
    activation: Option<(ActivationSpec<'_>, bool)>,
    results: (View<'_>, usize, Option<View<'_>>, Option<(View<'_>, bool)>),
    steady: bool,
    allocator: Bound<'_, PyAny>,
) -> PyResult<()> {
    let ((x, w, counts, bias), (out, dtype, kept, cast), device) = (inputs, results, place.device()?);
    let product = GemmCall {
        x: x.operand(place)?,
        w: weight(&w, place)?,
        counts: optional(counts, place)?,
        bias: optional(bias, place)?,
        activation: activation
            .map(|(spec, interleaved)| spec.parse().map(|parsed| (parsed, interleaved)))
            .transpose()?,
        pre_activation: optional(kept, place)?,
        cast: cast.map(|(scales, power_of_two)| scales.tensor(place).map(|view| (view, power_of_two))).transpose()?,
        dtype: DTYPE_CODES[dtype],
        batch_invariant: steady,
    };
    let scratch = allocate(&allocator, product.scratch_bytes(&device).map_err(exception)?, place)?;
    let out = out.tensor_mut(place)?;
    // SAFETY: the front has allocated the results, and vouches for the gather.
    py.detach(|| unsafe { product.run(&device, out, scratch) }).map_err(exception)
}

#[pyfunction]
fn weight_gradient(
    py: Python<'_>,
    place: Place,
    inputs: (OperandView<'_>, OperandView<'_>, Option<View<'_>>),
    out: View<'_>,
    allocator: Bound<'_, PyAny>,
) -> PyResult<()> {
    let ((sorted, other, counts), device) = (inputs, place.device()?);
    let (sorted, other) = (sorted.operand(place)?, other.operand(place)?);
    let gradient = WgradCall { sorted, other, counts: optional(counts, place)?, out: out.tensor(place)? };
    let scratch = allocate(&allocator, gradient.scratch_bytes(&device).map_err(exception)?, place)?;
    // SAFETY: the front has allocated `out`, and vouches for the gather.
    py.detach(|| unsafe { gradient.run(&device, scratch) }).map_err(exception)
}
