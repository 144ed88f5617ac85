//! The forward and backward passes of training.

use expertway::internal::{DTYPE_CODES, across::Across};
use expertway::{Buffer, ExpertsGradients, LinearGradients, Recipe, Saved, Tensor, Training};
use pyo3::prelude::*;

use crate::allocator::{Allocated, Allocator};
use crate::call::Call;
use crate::error::exception;
use crate::group::{Group, LateRows, Route, take};
use crate::view::{Context, Input, Output};

#[pyfunction]
pub fn multiplies_fp8(context: Context) -> PyResult<(bool, bool, bool)> {
    let device = context.device()?;
    Ok((device.multiplies_fp8(), device.multiplies_4_bit_in_fp8(), device.trains_in_fp8()))
}

/// The front's record of a recipe, which is read by its fields' names.
#[derive(FromPyObject)]
pub struct RecipeView {
    in_blocks: bool,
    power_of_two: bool,
    /// A position in `DTYPE_CODES`.
    gradients: usize,
    margin: u8,
    history: Option<Output>,
    emulates_hopper: bool,
}

impl RecipeView {
    fn recipe(self) -> PyResult<Recipe<'static>> {
        let recipe = match self.history {
            Some(history) => Recipe::delayed(history.0).map_err(exception)?,
            None if self.in_blocks => Recipe::block(),
            None => Recipe::current(),
        };
        let recipe = recipe.power_of_two(self.power_of_two).emulate_hopper(self.emulates_hopper);
        recipe.gradients(DTYPE_CODES[self.gradients]).and_then(|recipe| recipe.margin(self.margin)).map_err(exception)
    }
}

#[pyfunction]
pub fn cast_weight(
    py: Python<'_>,
    context: Context,
    allocator: Allocator,
    recipe: RecipeView,
    w: Input,
) -> PyResult<Allocated> {
    let recipe = recipe.recipe()?;
    allocator
        .run(py, context, |device, allocate| Training::new(device, allocate).recipe(recipe).cast_weight(w.0))
        .map(Allocated)
}

/// The exchanges at the ends of a pass across ranks. The context is theirs.
#[derive(FromPyObject)]
struct AcrossView(Py<Group>, Context, Py<Route>, Option<Py<LateRows>>);

/// A checked call, with all that one of its passes needs. Gradients go by the names of their arguments.
#[pyclass(frozen, module = "expertway._native")]
pub struct TrainingCall {
    call: Py<Call>,
    allocator: Allocator,
    recipe: Option<Recipe<'static>>,
    casts: [Option<Tensor<'static>>; 2],
    across: Option<AcrossView>,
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
impl TrainingCall {
    #[new]
    fn new(
        call: Py<Call>,
        allocator: Allocator,
        recipe: Option<RecipeView>,
        casts: [Option<Input>; 2],
        across: Option<AcrossView>,
    ) -> PyResult<Self> {
        let casts = casts.map(|cast| cast.map(|cast| cast.0));
        Ok(Self { call, allocator, recipe: recipe.map(RecipeView::recipe).transpose()?, casts, across })
    }

    fn experts_forward(&self, py: Python<'_>, most_rows: Option<usize>) -> PyResult<Allocated> {
        let experts = self.call.get().experts()?.most_rows(most_rows);
        self.run(py, |training| experts.forward(training)).map(Allocated)
    }

    /// The result, and the parts of what is saved.
    fn experts_forward_saving(
        &self,
        py: Python<'_>,
        most_rows: Option<usize>,
    ) -> PyResult<(Allocated, [Allocated; 5])> {
        let experts = self.call.get().experts()?.most_rows(most_rows);
        let (y, saved) = self.run(py, |training| experts.forward_saving(training))?;
        Ok((Allocated(y), saved.into_parts().map(Allocated)))
    }

    fn experts_backward(
        &self,
        py: Python<'_>,
        saved: [Output; 5],
        grad: Input,
        wanted: Vec<String>,
        main_grads: [Option<Output>; 2],
    ) -> PyResult<Gradients> {
        let main_grads = main_grads.map(|main_grad| main_grad.map(|main_grad| main_grad.0));
        let experts = self.call.get().experts()?;
        // SAFETY: the front keeps these alive during the call, and they are what `experts_forward_saving` gave it.
        let saved = unsafe { Saved::from_parts(saved.map(|part| Buffer::from_raw(part.0, ()))) };
        gradients!(
            ExpertsGradients {
                x,
                topk_weights,
                gate_up,
                down,
                gate_up_bias,
                down_bias,
                gate_up_a,
                gate_up_b,
                down_a,
                down_b
            },
            wanted,
            |wanted| { self.run(py, |training| experts.backward_adding(training, &saved, grad.0, wanted, main_grads)) }
        )
    }

    fn linear_forward(&self, py: Python<'_>, out: Output) -> PyResult<()> {
        let linear = self.call.get().linear()?;
        self.run(py, |training| linear.forward(training, out.0))
    }

    fn linear_backward(
        &self,
        py: Python<'_>,
        grad: Input,
        wanted: Vec<String>,
        main_grad: Option<Output>,
    ) -> PyResult<Gradients> {
        let main_grad = main_grad.map(|main_grad| main_grad.0);
        let linear = self.call.get().linear()?;
        gradients!(LinearGradients { x, w, bias }, wanted, |wanted| {
            self.run(py, |training| linear.backward_adding(training, grad.0, wanted, main_grad))
        })
    }
}

impl TrainingCall {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        pass: impl FnOnce(&Training<'_>) -> expertway::Result<T> + Send,
    ) -> PyResult<T> {
        let context = self.call.get().context;
        let [first, second] = self.casts;
        let ends = self.across.as_ref().map(|AcrossView(group, exchange, route, late_rows)| {
            let late_rows = late_rows.as_ref().map(|rows| take(&rows.get().0)).transpose()?;
            PyResult::Ok((&group.get().0, exchange.device()?, &route.get().0, late_rows))
        });
        let mut ends = ends.transpose()?;
        self.allocator.run(py, context, move |device, allocate| {
            // SAFETY: the front gives a pass the results of the dispatch that these come from.
            let across = ends.as_mut().map(|(group, exchange, route, late_rows)| unsafe {
                Across::new((group, exchange), route, late_rows.take())
            });
            pass(&Training::new(device, allocate).recipe(self.recipe).casts(first, second).across(across.as_ref()))
        })
    }
}
