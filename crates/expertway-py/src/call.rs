//! The layer and the linear operations. A call is checked first and run second, so that the front can allocate in between.

use expertway::{Device, Experts, GroupedLinear, InputFormat, Linear};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::activation::ActivationSpec;
use crate::callback::{ExchangeMemory, call_back, waiting};
use crate::error::exception;
use crate::group::Group;
use crate::view::{Context, Input, Output, View, optional};
use crate::weight::WeightInput;

#[allow(clippy::large_enum_variant, reason = "there is one per call, inside a Python object")]
enum Operation {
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
    operation: Operation,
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

    pub fn experts(&self) -> PyResult<&Experts<'static>> {
        let Operation::Experts(experts) = &self.operation else {
            return Err(PyValueError::new_err("the call is linear"));
        };
        Ok(experts)
    }

    pub fn linear(&self) -> PyResult<&Linear<'static>> {
        let Operation::Linear(linear) = &self.operation else {
            return Err(PyValueError::new_err("the call is not linear"));
        };
        Ok(linear)
    }
}

#[pymethods]
impl Call {
    fn run(&self, py: Python<'_>, out: Output, scratch: Output) -> PyResult<()> {
        py.detach(|| on_each!(&self.operation, op => op.run(&self.device, out.0, scratch.0))).map_err(exception)
    }

    /// Runs a layer across `group`, with scratch from `memory`. `options` is the layer's number and the most SMs for its
    /// exchanges.
    fn run_across(
        &self,
        py: Python<'_>,
        group: &Group,
        options: (u32, Option<usize>),
        out: View<'_>,
        memory: ExchangeMemory,
    ) -> PyResult<()> {
        let experts = self.experts()?.layer_number(options.0).exchange_sms(options.1);
        let (out, device) = (out.tensor_mut()?, memory.device(py, self.context)?);
        let scratch = |bytes| call_back(|py| memory.take(py, self.context, bytes, false));
        waiting(py, || experts.run_across(&group.0, &device, out, scratch))
    }

    fn warm_up(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| on_each!(&self.operation, op => op.warm_up(&self.device))).map_err(exception)
    }
}

#[pyfunction]
pub fn experts(
    context: Context,
    tokens: (Input, Input, Input),
    weights: (WeightInput, WeightInput),
    biases: (Option<View<'_>>, Option<View<'_>>),
    activation: ActivationSpec<'_>,
    interleaved: bool,
    fp8_inputs: bool,
) -> PyResult<Call> {
    let ((x, ids, topk_weights), (gate_up, down), (gate_up_bias, down_bias)) = (tokens, weights, biases);
    let experts = Experts::new(x.0, ids.0, topk_weights.0, gate_up.0, down.0)
        .activation(activation.parse()?)
        .interleaved(interleaved)
        .input_format(fp8_inputs.then_some(InputFormat::Fp8))
        .gate_up_bias(optional(gate_up_bias)?)
        .down_bias(optional(down_bias)?);
    Call::new(Operation::Experts(experts), context)
}

#[pyfunction]
pub fn linear(
    context: Context,
    x: Input,
    w: WeightInput,
    counts: Option<Input>,
    bias: Option<Input>,
    fp8_inputs: bool,
) -> PyResult<Call> {
    let linear = counts.map_or(Linear::new(x.0, w.0), |counts| *GroupedLinear::new(x.0, w.0, counts.0));
    let linear = linear.input_format(fp8_inputs.then_some(InputFormat::Fp8));
    Call::new(Operation::Linear(linear.bias(bias.map(|bias| bias.0))), context)
}
