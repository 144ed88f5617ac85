//! The steps of training, one at a time: for `te`'s permutations, and for the tests of each kernel.

use expertway::internal::DTYPE_CODES;
use expertway::internal::steps::{ActivationGradient, GemmCall, Operand, Pass};
use expertway::{Buffer, Cast, Coded};
use pyo3::{prelude::*, types::PyTuple};

use crate::allocator::{Allocated, Allocator};
use crate::call::ActivationSpec;
use crate::cast::FormatSpec;
use crate::view::{Context, View, optional, output};
use crate::weight::weight;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Steps>()
}

/// `(values, scales, gather)`. The front vouches for the gather.
#[derive(FromPyObject)]
struct OperandView<'py>(View<'py>, Option<View<'py>>, Option<View<'py>>);

/// The arguments of a [`GemmCall`], as a dictionary.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct GemmView<'py> {
    x: OperandView<'py>,
    w: Bound<'py, PyTuple>,
    counts: Option<View<'py>>,
    bias: Option<View<'py>>,
    activation: Option<(ActivationSpec<'py>, bool)>,
    pre_activation: Option<View<'py>>,
    dtype: usize,
    batch_invariant: bool,
}

/// Each method is that of [`Pass`].
#[pyclass(frozen, module = "expertway._native")]
struct Steps(Context, Allocator);

#[pymethods]
impl Steps {
    #[new]
    fn new(context: Context, allocator: Allocator) -> Self {
        Self(context, allocator)
    }

    fn sort(&self, py: Python<'_>, ids: View<'_>, experts: usize, rows: usize) -> PyResult<[Allocated; 3]> {
        let ids = ids.tensor(self.0)?;
        let sorted = self.run(py, |pass| pass.sort(ids, experts, rows))?;
        Ok([sorted.counts, sorted.token_of_row, sorted.row_of_slot].map(Allocated))
    }

    fn sum(
        &self,
        py: Python<'_>,
        rows: View<'_>,
        row_of_slot: View<'_>,
        weights: Option<View<'_>>,
    ) -> PyResult<Allocated> {
        let (rows, row_of_slot, weights) =
            (rows.tensor(self.0)?, row_of_slot.tensor(self.0)?, optional(weights, self.0)?);
        self.run(py, |pass| pass.sum(rows, row_of_slot, weights)).map(Allocated)
    }

    fn gemm(&self, py: Python<'_>, call: GemmView<'_>, out_dtype: usize) -> PyResult<Allocated> {
        let call = self.gemm_call(call)?;
        // SAFETY: the front has allocated the pre-activation, and vouches for the gather.
        self.run(py, |pass| unsafe { pass.gemm(call, DTYPE_CODES[out_dtype]) }).map(Allocated)
    }

    fn gemm_and_cast(&self, py: Python<'_>, call: GemmView<'_>, power_of_two: bool) -> PyResult<[Allocated; 2]> {
        let call = self.gemm_call(call)?;
        // SAFETY: as for `gemm`.
        self.run(py, |pass| unsafe { pass.gemm_and_cast(call, power_of_two) }).map(data_and_scales)
    }

    fn wgrad(
        &self,
        py: Python<'_>,
        grads: OperandView<'_>,
        inputs: OperandView<'_>,
        counts: Option<View<'_>>,
        out: View<'_>,
    ) -> PyResult<()> {
        let (grads, inputs) = (self.operand(grads)?, self.operand(inputs)?);
        let (counts, out) = (optional(counts, self.0)?, out.tensor_mut(self.0)?);
        // SAFETY: the front vouches for the gather.
        self.run(py, |pass| unsafe { pass.wgrad(grads, inputs, counts, out) })
    }

    /// `views` is the pre-activation, the gradients, `row_of_slot` and the routing weights.
    fn activation_gradient(
        &self,
        py: Python<'_>,
        views: [View<'_>; 4],
        activation: ActivationSpec<'_>,
        interleaved: bool,
    ) -> PyResult<[Allocated; 3]> {
        let [pre_activation, grads, row_of_slot, topk_weights] = views.map(|view| view.tensor(self.0));
        let step = ActivationGradient {
            pre_activation: pre_activation?,
            grads: grads?,
            row_of_slot: row_of_slot?,
            topk_weights: topk_weights?,
            activation: activation.parse()?,
            interleaved,
        };
        Ok(self.run(py, |pass| pass.activation_gradient(step))?.map(Allocated))
    }

    /// `views` is the gather, the counts and the history.
    fn cast(
        &self,
        py: Python<'_>,
        x: View<'_>,
        format: FormatSpec,
        power_of_two: bool,
        views: [Option<View<'_>>; 3],
        wanted: [bool; 2],
    ) -> PyResult<[Option<[Allocated; 2]>; 2]> {
        let (context, [gather, counts, history]) = (self.0, views);
        let cast = Cast::new(x.tensor(context)?, format.parse()?)
            .power_of_two(power_of_two)
            .for_training(0, output(history, context)?)
            .of_rows(optional(gather, context)?, optional(counts, context)?);
        Ok(self.run(py, |pass| pass.cast(cast, wanted))?.map(|side| side.map(data_and_scales)))
    }
}

impl Steps {
    fn run<T: Send>(&self, py: Python<'_>, step: impl FnOnce(Pass<'_>) -> expertway::Result<T> + Send) -> PyResult<T> {
        self.1.run(py, self.0, |device, allocate| step(Pass::new(device, allocate)))
    }

    fn operand(&self, OperandView(data, scales, gather): OperandView<'_>) -> PyResult<Operand<'static>> {
        Ok(Operand { data: data.tensor(self.0)?, scales: optional(scales, self.0)?, gather: optional(gather, self.0)? })
    }

    fn gemm_call(&self, call: GemmView<'_>) -> PyResult<GemmCall<'static>> {
        let activation = call.activation.map(|(spec, interleaved)| spec.parse().map(|parsed| (parsed, interleaved)));
        Ok(GemmCall {
            counts: optional(call.counts, self.0)?,
            bias: optional(call.bias, self.0)?,
            activation: activation.transpose()?,
            pre_activation: optional(call.pre_activation, self.0)?,
            dtype: DTYPE_CODES[call.dtype],
            batch_invariant: call.batch_invariant,
            ..GemmCall::new(self.operand(call.x)?, weight(&call.w, self.0)?)
        })
    }
}

fn data_and_scales(coded: Coded<Buffer>) -> [Allocated; 2] {
    [coded.data, coded.scales].map(Allocated)
}
