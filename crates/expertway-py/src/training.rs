//! The forward and backward passes of training.

use expertway::internal::DTYPE_CODES;
use expertway::{Buffer, Experts, ExpertsGradients, Linear, LinearGradients, Recipe, Saved, Training};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::allocator::{Allocated, Allocator};
use crate::call::{Call, Operation};
use crate::error::exception;
use crate::view::{Context, View};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("HISTORY_HEADER_SHAPE", Recipe::history_shape(0))?;
    module.add("MAX_MARGIN", Recipe::MAX_MARGIN)?;
    module.add_class::<Pass>()?;
    module.add_function(wrap_pyfunction!(multiplies_fp8, module)?)
}

#[pyfunction]
fn multiplies_fp8(context: Context) -> PyResult<bool> {
    Ok(context.device()?.multiplies_fp8())
}

/// The front's record of a recipe, which is read by its fields' names.
#[derive(FromPyObject)]
struct RecipeView<'py> {
    in_blocks: bool,
    power_of_two: bool,
    /// A position in `DTYPE_CODES`.
    gradients: usize,
    margin: u8,
    history: Option<View<'py>>,
    emulates_hopper: bool,
}

impl RecipeView<'_> {
    fn recipe(self, context: Context) -> PyResult<Recipe<'static>> {
        let recipe = match self.history {
            Some(history) => Recipe::delayed(history.tensor_mut(context)?).map_err(exception)?,
            None if self.in_blocks => Recipe::block(),
            None => Recipe::current(),
        };
        let recipe = recipe.power_of_two(self.power_of_two).emulate_hopper(self.emulates_hopper);
        recipe.gradients(DTYPE_CODES[self.gradients]).and_then(|recipe| recipe.margin(self.margin)).map_err(exception)
    }
}

/// A checked call, with all that one of its passes needs. Gradients go by the names of their arguments.
#[pyclass(frozen, module = "expertway._native")]
struct Pass {
    call: Py<Call>,
    allocator: Allocator,
    recipe: Option<Recipe<'static>>,
}

type Gradients = std::collections::HashMap<&'static str, Allocated>;

/// Calls `$backward` with a `$record` that says which names are `$wanted`, and gives those gradients by name.
macro_rules! gradients {
    ($record:ident { $($name:ident),+ }, $wanted:expr, $backward:expr) => {{
        let found = $backward($record { $($name: $wanted.iter().any(|name| name == stringify!($name))),+ })?;
        let named = [$((stringify!($name), found.$name)),+].into_iter();
        Ok(named.filter_map(|(name, gradient)| Some((name, Allocated(gradient?)))).collect())
    }};
}

#[pymethods]
impl Pass {
    #[new]
    fn new(call: Py<Call>, allocator: Allocator, recipe: Option<RecipeView<'_>>) -> PyResult<Self> {
        let recipe = recipe.map(|recipe| recipe.recipe(call.get().context)).transpose()?;
        Ok(Self { call, allocator, recipe })
    }

    fn experts_forward(&self, py: Python<'_>, most_rows: Option<usize>) -> PyResult<Allocated> {
        let experts = self.experts()?.most_rows(most_rows);
        self.run(py, |training| experts.forward(training)).map(Allocated)
    }

    /// The result, and the parts of what is saved.
    fn experts_forward_saving(
        &self,
        py: Python<'_>,
        most_rows: Option<usize>,
    ) -> PyResult<(Allocated, [Allocated; 4])> {
        let experts = self.experts()?.most_rows(most_rows);
        let (y, saved) = self.run(py, |training| experts.forward_saving(training))?;
        Ok((Allocated(y), saved.into_parts().map(Allocated)))
    }

    fn experts_backward(
        &self,
        py: Python<'_>,
        saved: [View<'_>; 4],
        grad: View<'_>,
        wanted: Vec<String>,
    ) -> PyResult<Gradients> {
        let (experts, context) = (self.experts()?, self.call.get().context);
        // SAFETY: the front keeps these alive during the call, and they are what `experts_forward_saving` gave it.
        let saved = unsafe {
            let [a, b, c, d] = saved.map(|part| part.tensor_mut(context).map(|view| Buffer::from_raw(view, ())));
            Saved::from_parts([a?, b?, c?, d?])
        };
        let grad = grad.tensor(context)?;
        gradients!(ExpertsGradients { x, topk_weights, gate_up, down, gate_up_bias, down_bias }, wanted, |wanted| {
            self.run(py, |training| experts.backward(training, &saved, grad, wanted))
        })
    }

    fn linear_forward(&self, py: Python<'_>, out: View<'_>) -> PyResult<()> {
        let (linear, out) = (self.linear()?, out.tensor_mut(self.call.get().context)?);
        self.run(py, |training| linear.forward(training, out))
    }

    fn linear_backward(&self, py: Python<'_>, grad: View<'_>, wanted: Vec<String>) -> PyResult<Gradients> {
        let (linear, grad) = (self.linear()?, grad.tensor(self.call.get().context)?);
        gradients!(LinearGradients { x, w, bias }, wanted, |wanted| {
            self.run(py, |training| linear.backward(training, grad, wanted))
        })
    }
}

impl Pass {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        pass: impl FnOnce(&Training<'_>) -> expertway::Result<T> + Send,
    ) -> PyResult<T> {
        let context = self.call.get().context;
        self.allocator.run(py, context, |device, allocate| pass(&Training::new(device, allocate).recipe(self.recipe)))
    }

    fn experts(&self) -> PyResult<&Experts<'static>> {
        let Operation::Experts(experts) = &self.call.get().operation else {
            return Err(PyValueError::new_err("the call is not of experts"));
        };
        Ok(experts)
    }

    fn linear(&self) -> PyResult<&Linear<'static>> {
        let Operation::Linear(linear) = &self.call.get().operation else {
            return Err(PyValueError::new_err("the call is not linear"));
        };
        Ok(linear)
    }
}
