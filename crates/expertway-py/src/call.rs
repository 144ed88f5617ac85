//! The layer and the linear operations. A call is checked first and run second, so that the front can allocate in between.

use expertway::internal::DTYPE_CODES;
use expertway::{Device, Experts, GroupedExperts, GroupedLinear, InputFormat, Linear, Lora};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::activation::ActivationSpec;
use crate::callback::{ExchangeMemory, call_back, waiting};
use crate::error::exception;
use crate::group::Group;
use crate::reader::{Arguments, Reader, field};
use crate::view::{Context, View};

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

/// An operation whose inputs have been checked. It keeps them alive.
#[pyclass(frozen, module = "expertway._native")]
pub struct Call {
    operation: Operation,
    pub context: Context,
    device: Device,
    #[pyo3(get)]
    scratch_bytes: usize,
    reader: Py<Reader>,
    _given: [Py<PyAny>; 2],
    _copies: Vec<Py<PyAny>>,
}

impl Call {
    /// `read` takes its tensors from `given`.
    fn new(
        reader: Py<Reader>,
        context: Context,
        given: [&Bound<'_, PyAny>; 2],
        read: impl FnOnce(&mut Arguments<'_>) -> PyResult<Operation>,
    ) -> PyResult<Self> {
        let mut arguments = reader.get().for_call(context);
        let operation = read(&mut arguments)?;
        let (_given, _copies) = (given.map(|each| each.clone().unbind()), arguments.copies);
        let device = context.device()?;
        let scratch_bytes = on_each!(&operation, op => op.scratch_bytes(&device)).map_err(exception)?;
        Ok(Self { operation, context, device, scratch_bytes, reader, _given, _copies })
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
    fn run(&self, py: Python<'_>, out: &Bound<'_, PyAny>, scratch: &Bound<'_, PyAny>) -> PyResult<()> {
        let arguments = self.reader.get().for_call(self.context);
        let (out, scratch) = (arguments.output("out", out)?, arguments.output("scratch", scratch)?);
        py.detach(|| on_each!(&self.operation, op => op.run(&self.device, out, scratch))).map_err(exception)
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

/// Makes `$operation` from some inputs, and the fields of `$layer` that the front's two records of experts share.
macro_rules! with_mlp {
    ($operation:ident($($input:expr),+), $layer:ident, $arguments:ident) => {{
        let gate_up = $arguments.weight("gate_up", field!($layer.[gate_up, gate_up_scales, gate_up_format]))?;
        let down = $arguments.weight("down", field!($layer.[down, down_scales, down_format]))?;
        let [kind, limit, alpha] = field!($layer.[activation, limit, alpha]);
        $operation::new($($input),+, gate_up, down)
            .activation(ActivationSpec(kind, limit.extract()?, alpha.extract()?).parse()?)
            .interleaved(field!($layer.interleaved).extract()?)
            .input_format(input_format(&$layer)?)
            .gate_up_bias($arguments.optional_dense("gate_up_bias", &field!($layer.gate_up_bias))?)
            .down_bias($arguments.optional_dense("down_bias", &field!($layer.down_bias))?)
            .output_scale(field!($layer.output_scale).extract()?)
            .batch_invariant(field!($layer.batch_invariant).extract()?)
    }};
}

fn input_format(record: &Bound<'_, PyAny>) -> PyResult<Option<InputFormat>> {
    Ok(field!(record.fp8_inputs).extract::<bool>()?.then_some(InputFormat::Fp8))
}

fn read_experts(
    arguments: &mut Arguments<'_>,
    x: &Bound<'_, PyAny>,
    layer: &Bound<'_, PyAny>,
) -> PyResult<Experts<'static>> {
    let (x, ids) = (arguments.input("x", x)?, arguments.dense("ids", &field!(layer.ids))?);
    let topk_weights = arguments.dense("topk_weights", &field!(layer.topk_weights))?;
    let experts = with_mlp!(Experts(x, ids, topk_weights), layer, arguments);
    let experts = experts.expert_map(arguments.optional_dense("expert_map", &field!(layer.expert_map))?);
    match field!(layer.adapters).extract()? {
        0 => Ok(experts),
        adapters => with_lora(experts, arguments, layer, adapters),
    }
}

fn with_lora(
    experts: Experts<'static>,
    arguments: &mut Arguments<'_>,
    layer: &Bound<'_, PyAny>,
    adapters: usize,
) -> PyResult<Experts<'static>> {
    let term = |name, [a, b, scale]: [Bound<'_, PyAny>; 3]| {
        let read =
            || Ok(Lora { a: arguments.input(name, &a)?, b: arguments.input(name, &b)?, scale: scale.extract()? });
        (!a.is_none()).then(read).transpose() as PyResult<_>
    };
    let experts = experts.lora(
        term("lora.gate_up", field!(layer.[gate_up_a, gate_up_b, gate_up_lora_scale]))?,
        term("lora.down", field!(layer.[down_a, down_b, down_lora_scale]))?,
    );
    let ids = arguments.optional_dense("adapter_ids", &field!(layer.adapter_ids))?;
    Ok(ids.map_or(experts, |ids| experts.adapter_ids(ids, adapters)))
}

/// `layer` is the front's record, and `x` stands for its field of that name. So it is with the functions below.
#[pyfunction]
pub fn experts(reader: Py<Reader>, context: Context, x: Bound<'_, PyAny>, layer: Bound<'_, PyAny>) -> PyResult<Call> {
    Call::new(reader, context, [&x, &layer], |arguments| read_experts(arguments, &x, &layer).map(Operation::Experts))
}

/// Checks, plans and runs the layer at once. `new_scratch` gives a number of bytes on a tensor's device.
#[pyfunction]
pub fn run_experts(
    reader: &Reader,
    context: Context,
    x: &Bound<'_, PyAny>,
    layer: &Bound<'_, PyAny>,
    out: &Bound<'_, PyAny>,
    new_scratch: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let mut arguments = reader.for_call(context);
    let (experts, out) = (read_experts(&mut arguments, x, layer)?, arguments.output("out", out)?);
    let device = context.device()?;
    let (bytes, run) = experts.prepare(&device, &out).map_err(exception)?;
    let owner = new_scratch.call1((x, bytes))?;
    let scratch = arguments.output("scratch", &owner)?;
    x.py().detach(|| run(scratch)).map_err(exception)
}

#[pyfunction]
pub fn grouped_experts(
    reader: Py<Reader>,
    context: Context,
    rows: Bound<'_, PyAny>,
    layer: Bound<'_, PyAny>,
) -> PyResult<Call> {
    Call::new(reader, context, [&rows, &layer], |arguments| {
        let (rows, counts) = (arguments.input("rows", &rows)?, arguments.dense("counts", &field!(layer.counts))?);
        let mut experts = with_mlp!(GroupedExperts(rows, counts), layer, arguments)
            .row_weights(arguments.optional_dense("row_weights", &field!(layer.row_weights))?);
        let scales = field!(layer.scales);
        if !scales.is_none() {
            let dtype = DTYPE_CODES[field!(layer.dtype).extract::<usize>()?];
            experts = experts.scales(arguments.input("scales", &scales)?, dtype);
        }
        Ok(Operation::GroupedExperts(experts))
    })
}

#[pyfunction]
pub fn linear(reader: Py<Reader>, context: Context, x: Bound<'_, PyAny>, layer: Bound<'_, PyAny>) -> PyResult<Call> {
    Call::new(reader, context, [&x, &layer], |arguments| {
        let (x, w) = (arguments.input("x", &x)?, arguments.weight("w", field!(layer.[w, w_scales, w_format]))?);
        let counts = arguments.optional_dense("counts", &field!(layer.counts))?;
        let linear = counts.map_or(Linear::new(x, w), |counts| *GroupedLinear::new(x, w, counts));
        let bias = arguments.optional_dense("bias", &field!(layer.bias))?;
        Ok(Operation::Linear(linear.input_format(input_format(&layer)?).bias(bias)))
    })
}
