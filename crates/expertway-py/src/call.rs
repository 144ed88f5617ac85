//! The layer and the linear operations. A call is checked first and run second, so that the front can allocate in between.

use expertway::internal::DTYPE_CODES;
use expertway::{Device, Experts, GroupedExperts, GroupedLinear, InputFormat, Linear};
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
    GroupedExperts(GroupedExperts<'static>),
    Linear(Linear<'static>),
}

/// Evaluates an expression on whichever operation this is.
macro_rules! on_each {
    ($operation:expr, $name:ident => $body:expr) => {
        match $operation {
            Operation::Experts($name) => $body,
            Operation::GroupedExperts($name) => $body,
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
            return Err(PyValueError::new_err("the call is not one of `experts`"));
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

/// The weights, their biases, the activation, and then `interleaved`, FP8 inputs, `output_scale` and `batch_invariant`.
type Mlp<'py> =
    ((WeightInput, WeightInput), (Option<View<'py>>, Option<View<'py>>), ActivationSpec<'py>, bool, bool, f32, bool);

/// Makes `$operation` from some arguments and an `Mlp`.
macro_rules! with_mlp {
    ($operation:ident($($argument:expr),+), $mlp:expr) => {{
        let ((gate_up, down), (gate_up_bias, down_bias), activation, interleaved, fp8_inputs, scale, invariant) = $mlp;
        $operation::new($($argument.0),+, gate_up.0, down.0)
            .activation(activation.parse()?)
            .interleaved(interleaved)
            .input_format(fp8_inputs.then_some(InputFormat::Fp8))
            .gate_up_bias(optional(gate_up_bias)?)
            .down_bias(optional(down_bias)?)
            .output_scale(scale)
            .batch_invariant(invariant)
    }};
}

#[pyfunction]
pub fn experts(
    context: Context,
    tokens: (Input, Input, Input),
    expert_map: Option<View<'_>>,
    mlp: Mlp<'_>,
) -> PyResult<Call> {
    let experts = with_mlp!(Experts(tokens.0, tokens.1, tokens.2), mlp);
    Call::new(Operation::Experts(experts.expert_map(optional(expert_map)?)), context)
}

/// `dtype`, that of the result, is a position in `DTYPE_CODES`.
#[pyfunction]
pub fn grouped_experts(
    context: Context,
    rows: (Input, Input),
    scales: Option<View<'_>>,
    dtype: usize,
    row_weights: Option<View<'_>>,
    mlp: Mlp<'_>,
) -> PyResult<Call> {
    let experts = with_mlp!(GroupedExperts(rows.0, rows.1), mlp).row_weights(optional(row_weights)?);
    let experts = optional(scales)?.map_or(experts, |scales| experts.scales(scales, DTYPE_CODES[dtype]));
    Call::new(Operation::GroupedExperts(experts), context)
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
