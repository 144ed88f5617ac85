//! The steps of training, one at a time: for `te`'s permutations, and for the tests of each kernel.

use expertway::internal::DTYPE_CODES;
use expertway::internal::steps::{ActivationGradient, GemmCall, Invariance, Operand, Pass};
use expertway::{Buffer, Cast, Coded};
use pyo3::prelude::*;

use crate::activation::ActivationSpec;
use crate::allocator::{Allocated, Allocator};
use crate::cast::FormatSpec;
use crate::view::{Context, Input, Output, View, argument, optional};
use crate::weight::WeightInput;

argument!(
    /// `(values, scales, gather)`. The front vouches for the gather.
    Rows(Operand<'static>),
    |given: (Input, Option<View<'_>>, Option<View<'_>>)| PyResult::Ok(Operand { data: given.0.0, scales: optional(given.1)?, gather: optional(given.2)? })
);

/// The arguments of a [`GemmCall`], as a dictionary.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct GemmView<'py> {
    x: Rows,
    w: WeightInput,
    counts: Option<View<'py>>,
    bias: Option<View<'py>>,
    activation: Option<(ActivationSpec<'py>, bool)>,
    pre_activation: Option<View<'py>>,
    dtype: usize,
    batch_invariant: bool,
}

/// Each method is that of [`Pass`].
#[pyclass(frozen, module = "expertway._native")]
pub struct Steps(Context, Allocator);

#[pymethods]
impl Steps {
    #[new]
    fn new(context: Context, allocator: Allocator) -> Self {
        Self(context, allocator)
    }

    fn sort(&self, py: Python<'_>, ids: Input, experts: usize, rows: usize) -> PyResult<[Allocated; 3]> {
        let sorted = self.run(py, |pass| pass.sort(ids.0, experts, rows))?;
        Ok([sorted.counts, sorted.token_of_row, sorted.row_of_slot].map(Allocated))
    }

    fn sum(&self, py: Python<'_>, rows: Input, row_of_slot: Input, weights: Option<Input>) -> PyResult<Allocated> {
        self.run(py, |pass| pass.sum(rows.0, row_of_slot.0, weights.map(|weights| weights.0))).map(Allocated)
    }

    fn gemm(&self, py: Python<'_>, call: GemmView<'_>, out_dtype: usize) -> PyResult<Allocated> {
        let call = call.read()?;
        // SAFETY: the front has allocated the pre-activation, and vouches for the gather.
        self.run(py, |pass| unsafe { pass.gemm(call, DTYPE_CODES[out_dtype]) }).map(Allocated)
    }

    fn gemm_and_cast(&self, py: Python<'_>, call: GemmView<'_>, power_of_two: bool) -> PyResult<[Allocated; 2]> {
        let call = call.read()?;
        // SAFETY: as for `gemm`.
        self.run(py, |pass| unsafe { pass.gemm_and_cast(call, power_of_two) }).map(data_and_scales)
    }

    fn wgrad(&self, py: Python<'_>, grads: Rows, inputs: Rows, counts: Option<Input>, out: Output) -> PyResult<()> {
        // SAFETY: the front vouches for the gather.
        self.run(py, |pass| unsafe { pass.wgrad(grads.0, inputs.0, counts.map(|counts| counts.0), out.0, false) })
    }

    fn activation_gradient(
        &self,
        py: Python<'_>,
        inputs: [Input; 4],
        activation: (ActivationSpec<'_>, bool),
    ) -> PyResult<[Allocated; 3]> {
        let [pre_activation, grads, row_of_slot, topk_weights] = inputs.map(|input| input.0);
        let (activation, interleaved) = (activation.0.parse()?, activation.1);
        let step = ActivationGradient { pre_activation, grads, row_of_slot, topk_weights, activation, interleaved };
        Ok(self.run(py, |pass| pass.activation_gradient(step))?.map(Allocated))
    }

    /// `others` is the gather, the counts and the history.
    fn cast(
        &self,
        py: Python<'_>,
        x: Input,
        format: FormatSpec,
        power_of_two: bool,
        others: (Option<View<'_>>, Option<View<'_>>, Option<Output>),
        wanted: [bool; 2],
    ) -> PyResult<[Option<[Allocated; 2]>; 2]> {
        let cast = Cast::new(x.0, format.parse()?).power_of_two(power_of_two);
        let cast =
            cast.of_rows(optional(others.0)?, optional(others.1)?).for_training(0, others.2.map(|history| history.0));
        Ok(self.run(py, |pass| pass.cast(cast, wanted))?.map(|side| side.map(data_and_scales)))
    }
}

impl Steps {
    fn run<T: Send>(&self, py: Python<'_>, step: impl FnOnce(Pass<'_>) -> expertway::Result<T> + Send) -> PyResult<T> {
        self.1.run(py, self.0, |device, allocate| step(Pass::new(device, allocate)))
    }
}

impl GemmView<'_> {
    fn read(self) -> PyResult<GemmCall<'static>> {
        let activation = self.activation.map(|(spec, interleaved)| spec.parse().map(|parsed| (parsed, interleaved)));
        Ok(GemmCall {
            counts: optional(self.counts)?,
            bias: optional(self.bias)?,
            activation: activation.transpose()?,
            pre_activation: optional(self.pre_activation)?,
            dtype: DTYPE_CODES[self.dtype],
            invariance: if self.batch_invariant { Invariance::Batch } else { Invariance::None },
            ..GemmCall::new(self.x.0, self.w.0)
        })
    }
}

fn data_and_scales(coded: Coded<Buffer>) -> [Allocated; 2] {
    [coded.data, coded.scales].map(Allocated)
}
