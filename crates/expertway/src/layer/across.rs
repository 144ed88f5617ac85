//! The two ends of a training pass across ranks: the rows that a dispatch has yet to bring, and the combine of its result.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::overlap::Overlap;
use crate::base::{Buffer, Result, Tensor, TensorMut};
use crate::exchange::{Combine, CombineExtras, ExchangeRoute, ExpertGroup, LateRows};
use crate::gemm::Launcher;
use crate::gemm::cuda::Gemm;
use crate::numeric::DType;
use crate::permute::steps::Sorted;
use crate::runtime::{Argument, Cuda, Device, Pass};

/// What a pass on the tokens that have arrived needs to run its exchanges beside its GEMMs. The group has one node.
pub struct Across<'a> {
    overlap: Overlap<'a>,
    route: &'a ExchangeRoute<'a>,
    late_rows: Mutex<Option<LateRows>>,
}

impl<'a> Across<'a> {
    /// `exchange` is the pass's device, with the SMs that an exchange may use.
    ///
    /// # Safety
    /// `route` has a row for each token, and the pass has the ids that its dispatch brought. Any `late_rows` are those of
    /// the pass's input, along that route.
    pub unsafe fn new(
        (group, exchange): (&'a ExpertGroup, &'a Device),
        route: &'a ExchangeRoute<'a>,
        late_rows: Option<LateRows>,
    ) -> Self {
        Self { overlap: Overlap { group, exchange }, route, late_rows: Mutex::new(late_rows) }
    }

    fn take_late_rows(&self) -> Option<LateRows> {
        self.late_rows.lock().ok()?.take()
    }

    /// Pulls the rows now, unless that has been done.
    pub(super) fn pull(&self, sorted: &Sorted) -> Result<()> {
        let Overlap { group, exchange } = self.overlap;
        // SAFETY: the promise made to `new`.
        self.take_late_rows()
            .map_or(Ok(()), |rows| unsafe { rows.pull(group, exchange, sorted.order(), 0, |_| Ok(())) })
    }

    /// Sends each token's sum of `rows` to its source, with any `carried` value of each slot.
    fn combine(&self, rows: Tensor<'a>, carried: Option<(Tensor<'a>, Tensor<'a>)>) -> Combine<'a> {
        Combine::new(rows, self.route).extras(CombineExtras { carried, selects: true, ..Default::default() })
    }
}

/// Runs `step`, whose first GEMM is the first to read the pass's input, and gathers it.
pub(super) fn with_arriving_rows<T>(
    across: Option<&Across<'_>>,
    sorted: &Sorted,
    step: impl FnOnce(Launcher<'_>) -> Result<T>,
) -> Result<T> {
    let Some(across) = across else { return step(Launcher::default()) };
    let order = sorted.order();
    // SAFETY: a launcher is given a GEMM that is ready, and the rest is the promise made to `Across::new`.
    let launch = |cuda: &Cuda, gemm: Gemm| unsafe {
        let Some(rows) = across.take_late_rows() else { return gemm.launch(cuda) };
        across.overlap.pull(cuda, gemm, rows, order)
    };
    // With no rows, nothing has been launched.
    step(Launcher::new(&launch)).and_then(|result| across.pull(sorted).map(|()| result))
}

/// What a pass adds up for each token.
#[derive(Clone, Copy)]
pub(super) struct Summands<'s> {
    pub sorted: &'s Sorted,
    pub topk_weights: Option<Tensor<'s>>,
    /// Across ranks, a value for each slot that goes back with the sums.
    pub carried: Option<Tensor<'s>>,
}

impl Summands<'_> {
    /// Each token's sum of the rows that `step` makes. Across ranks, those are this rank's own tokens, and come with their
    /// carried values. `step` uses its launcher only for a GEMM that makes all the rows.
    pub fn sum(
        self,
        pass: Pass<'_>,
        across: Option<&Across<'_>>,
        (dtype, width): (DType, usize),
        step: impl FnOnce(Launcher<'_>) -> Result<Buffer>,
    ) -> Result<(Buffer, Option<Buffer>)> {
        let Self { sorted, topk_weights, carried } = self;
        let sum = |rows: Buffer| pass.sum(rows.tensor(), sorted.row_of_slot.tensor(), topk_weights);
        let Some(across @ Across { overlap, route, .. }) = across else {
            // The sum reads only the rows that have a slot, and with worst-case sizes most have none.
            return Ok((sum(step(Launcher::leaving_spare())?)?, None));
        };
        let out = pass.empty(dtype, &[route.tokens(), width])?;
        let returned = carried.map(|given| pass.empty(DType::F32, &[route.tokens(), given.shape()[1]])).transpose()?;
        let progress = pass.empty(DType::U8, &[pass.device.gpu().map_or(0, Overlap::progress_bytes)])?;
        let (result, carried) = (out.tensor(), carried.zip(returned.as_ref().map(Buffer::tensor)));
        let weights = Argument::optional("topk_weights", &topk_weights, pass.device, &[DType::F32])?;
        let (weights, (token_of_row, row_of_slot)) = (weights.map(Argument::dense).transpose()?, sorted.order());
        let (tables, is_sent) = ([token_of_row, progress.matrix().address as u64], AtomicBool::new(false));
        // SAFETY: a launcher is given a GEMM that is ready, and the rest is this pass's own or the promise made to
        // `Across::new`.
        let launch = |cuda: &Cuda, gemm: Gemm| unsafe {
            if overlap.pushers(cuda, &gemm) == 0 || !route.allows_overlap(overlap.group, width * dtype.bytes()) {
                return gemm.launch(cuda);
            }
            let rows = Tensor::from_raw(result.memory, gemm.out.address, dtype, &[gemm.out.rows, width], None)?;
            let combine = across.combine(rows, carried).of_slots(row_of_slot, weights);
            is_sent.store(true, Relaxed);
            overlap.push(cuda, gemm, (&combine, TensorMut(result)), tables)
        };
        let rows = step(Launcher::new(&launch))?;
        if !is_sent.into_inner() {
            across.combine(sum(rows)?.tensor(), carried).run(overlap.group, overlap.exchange, TensorMut(result))?;
        }
        Ok((out, returned))
    }
}
