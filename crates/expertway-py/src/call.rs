//! The layer and the linear operations. A call is checked first and run second, so that the front can allocate in between.

use expertway::{Activation, Device, Experts, GroupedLinear, Linear};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyTuple};

use crate::callback::{allocate, call_back, waiting};
use crate::error::exception;
use crate::group::Group;
use crate::network::device_with;
use crate::view::{Context, View, optional};
use crate::weight::weight;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Call>()?;
    module.add_class::<CheckedActivation>()?;
    module.add_function(wrap_pyfunction!(experts, module)?)?;
    module.add_function(wrap_pyfunction!(linear, module)?)
}

#[allow(clippy::large_enum_variant, reason = "there is one per call, inside a Python object")]
pub enum Operation {
    Experts(Experts<'static>),
    Linear(Linear<'static>),
}

/// Evaluates an expression on whichever operation this is.
macro_rules! on_each {
    ($operation:expr, $name:ident => $body:expr) => {
        match $operation {
            Operation::Experts($name) => $body,
            Operation::Linear($name) => $body,
        }
    };
}

/// An operation whose inputs have been checked.
#[pyclass(frozen, module = "expertway._native")]
pub struct Call {
    pub operation: Operation,
    pub context: Context,
    device: Device,
    #[pyo3(get)]
    scratch_bytes: usize,
}

impl Call {
    fn new(operation: Operation, context: Context) -> PyResult<Self> {
        let device = context.device()?;
        let scratch_bytes = on_each!(&operation, op => op.scratch_bytes(&device)).map_err(exception)?;
        Ok(Self { operation, context, device, scratch_bytes })
    }
}

#[pymethods]
impl Call {
    fn run(&self, py: Python<'_>, out: View<'_>, scratch: View<'_>) -> PyResult<()> {
        let (out, scratch) = (out.tensor_mut(self.context)?, scratch.tensor_mut(self.context)?);
        py.detach(|| on_each!(&self.operation, op => op.run(&self.device, out, scratch))).map_err(exception)
    }

    /// Runs a layer across `group`, with scratch memory from the function `allocator`. `options` is the layer's number
    /// and the most SMs for its exchanges.
    fn run_across(
        &self,
        py: Python<'_>,
        group: &Group,
        options: (u32, Option<usize>),
        out: View<'_>,
        allocator: Py<PyAny>,
        network_memory: Option<Py<PyAny>>,
    ) -> PyResult<()> {
        let Operation::Experts(experts) = &self.operation else {
            return Err(PyValueError::new_err("only experts run across a group"));
        };
        let experts = experts.layer_number(options.0).exchange_sms(options.1);
        let (out, device) = (out.tensor_mut(self.context)?, device_with(self.context, network_memory)?);
        let scratch = |bytes| call_back(|py| allocate(allocator.bind(py), bytes, self.context));
        waiting(py, || experts.run_across(&group.0, &device, out, scratch))
    }

    fn warm_up(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| on_each!(&self.operation, op => op.warm_up(&self.device))).map_err(exception)
    }
}

/// `(kind, limit, alpha)`.
#[derive(FromPyObject)]
pub struct ActivationSpec<'py>(Bound<'py, PyAny>, Option<f32>, Option<f32>);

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
struct CheckedActivation {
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

#[pyfunction]
fn experts(
    context: Context,
    tokens: (View<'_>, View<'_>, View<'_>),
    weights: (Bound<'_, PyTuple>, Bound<'_, PyTuple>),
    biases: (Option<View<'_>>, Option<View<'_>>),
    activation: ActivationSpec<'_>,
    interleaved: bool,
) -> PyResult<Call> {
    let ((x, ids, topk_weights), (gate_up, down), (gate_up_bias, down_bias)) = (tokens, weights, biases);
    let tensor = |view: View<'_>| view.tensor(context);
    let (gate_up, down) = (weight(&gate_up, context)?, weight(&down, context)?);
    let experts = Experts::new(tensor(x)?, tensor(ids)?, tensor(topk_weights)?, gate_up, down)
        .activation(activation.parse()?)
        .interleaved(interleaved)
        .gate_up_bias(optional(gate_up_bias, context)?)
        .down_bias(optional(down_bias, context)?);
    Call::new(Operation::Experts(experts), context)
}

#[pyfunction]
fn linear(
    context: Context,
    x: View<'_>,
    w: Bound<'_, PyTuple>,
    counts: Option<View<'_>>,
    bias: Option<View<'_>>,
) -> PyResult<Call> {
    let (x, w, bias) = (x.tensor(context)?, weight(&w, context)?, optional(bias, context)?);
    let linear = optional(counts, context)?.map_or(Linear::new(x, w), |counts| *GroupedLinear::new(x, w, counts));
    Call::new(Operation::Linear(linear.bias(bias)), context)
}
