//! The dispatches of DeepEP's modes, which differ in the results that they allocate.

use std::sync::{Mutex, PoisonError};

use expertway::internal::deep_ep::{DispatchExtras, ReceivedExtras};
use expertway::{Arrival, DType, Device, Dispatch, Received, SentDispatch, Tensor, TensorMut};
use pyo3::prelude::*;

use super::scope::{Bytes, Code, Object, Scope};
use crate::callback::waiting;
use crate::error::exception;
use crate::extras::dispatch_extras;
use crate::group::{Group, Route, take};
use crate::reader::field;
use crate::view::Output;

/// Up to this size, a route's memory for both phases is one allocation. That saves time that only small batches notice.
const JOINT_BYTES: usize = 16 << 20;
const MAX_TOP_K: usize = 32;

/// The data, the type that it travels as, and any scales.
type Rows<'py> = (Object<'py>, Code, Option<Object<'py>>);
/// The rows or the pair of rows and scales, the ids and the weights.
type Results<'py> = (Object<'py>, Option<Object<'py>>, Option<Object<'py>>);

/// Where a dispatch's results go.
#[pyclass(frozen, module = "expertway._native")]
pub struct DispatchOutputs(Mutex<Option<Received<'static>>>);

#[pymethods]
impl DispatchOutputs {
    #[new]
    fn of_rows(rows: Output) -> Self {
        Self(Mutex::new(Some(Received::new(rows.0))))
    }

    /// For `rows` rows in V1's normal mode. It also gives the results and, for a new route of `ranks` ranks, where each
    /// rank's rows end, in every column of a square, and each row's token.
    #[staticmethod]
    fn normal<'py>(
        scope: Scope<'py>,
        payload: Object<'py>,
        rows: usize,
        top_k: usize,
        ranks: Option<usize>,
    ) -> PyResult<(Self, Results<'py>, Option<Object<'py>>, Option<Object<'py>>)> {
        let (x, received) = rows_like(&scope, &payload, rows, None)?;
        let ids = scope.empty_if(top_k > 0, DType::I64, &[rows, top_k])?;
        let weights = scope.empty_if(top_k > 0, DType::F32, &[rows, top_k])?;
        let ends = ranks.map(|ranks| -> PyResult<_> {
            let square = scope.allocate(&scope.torch_dtype(DType::I32)?, &[ranks, ranks], Some(&[1, 0]))?;
            // SAFETY: that is its one column.
            unsafe { square.view(TensorMut::from_raw, DType::I32, &[ranks]) }.map(|view| (square.tensor, view))
        });
        let (ends, rank_ends) = ends.transpose()?.unzip();
        let (sources, source_tokens) = scope.empty_if(ranks.is_some(), DType::I32, &[rows])?;
        let extras = ReceivedExtras { rank_ends, source_tokens, ..ReceivedExtras::default() };
        let received = received.ids(ids.1).topk_weights(weights.1).extras(extras);
        Ok((Self(Mutex::new(Some(received))), (x, ids.0, weights.0), ends, sources))
    }

    /// For that many rows and tokens in V2. It also gives the results and, for a new handle, where the ranks' tokens and
    /// the experts' rows end, the counts and the sources.
    #[staticmethod]
    fn elastic<'py>(
        scope: Scope<'py>,
        payload: Object<'py>,
        rows: usize,
        tokens: usize,
        layout: ElasticLayout<'py>,
    ) -> PyResult<(Self, Results<'py>, Vec<Object<'py>>)> {
        let ElasticLayout { top_k, expands, has_weights, zero_padding, column_major, records } = layout;
        let block = column_major.then(|| rows.next_multiple_of(4));
        let (x, mut received) = rows_like(&scope, &payload, rows, block)?;
        let slots = &[rows, top_k][..if expands { 1 } else { 2 }];
        let (ids, weights) =
            (scope.empty_if(!expands, DType::I64, slots)?, scope.empty_if(has_weights, DType::F32, slots)?);
        let mut extras = ReceivedExtras {
            scale_block: block.unwrap_or(0) as u32,
            all_weights: !expands,
            leaves_gaps: !zero_padding,
            ..ReceivedExtras::default()
        };
        let mut recorded = Vec::new();
        if let Some((ranks, held, most, tally)) = records {
            let mut record = |shape: &[usize]| -> PyResult<_> {
                let (tensor, view) = scope.empty(DType::I32, shape)?;
                recorded.push(tensor);
                Ok(Some(view))
            };
            (extras.rank_ends, extras.expert_ends) = (record(&[ranks])?, record(&[held])?);
            received = received.counts(record(&[held])?);
            (extras.sources, extras.batch_stride) = (record(&[tokens, top_k + 2])?, most);
            extras.tally = tally.map(|tally| scope.output("tally", &tally)).transpose()?;
        }
        let received = received.ids(ids.1).topk_weights(weights.1).extras(extras);
        Ok((Self(Mutex::new(Some(received))), (x, ids.0, weights.0), recorded))
    }

    /// `sizes` is the local experts, the rows of each, the elements of a row and the ranks. `scales` is their
    /// number in a row, and their type. It also gives the rows or those and their scales, and the counts, sources and
    /// spans.
    #[staticmethod]
    fn low_latency<'py>(
        scope: Scope<'py>,
        sizes: (usize, usize, usize, usize),
        dtype: Code,
        scales: Option<(usize, Object<'py>)>,
        tally: Option<Object<'py>>,
    ) -> PyResult<(Self, Object<'py>, Object<'py>, Object<'py>, Object<'py>)> {
        let (held, share, hidden, ranks) = sizes;
        let rows = held * share;
        let data = scope.allocate(&scope.torch_dtype(dtype.0)?, &[held, share, hidden], None)?;
        let sources = scope.allocate(&scope.torch_dtype(DType::I32)?, &[held, share], None)?;
        let (counts, spans) = (scope.empty(DType::I32, &[held])?, scope.empty(DType::I64, &[held, ranks])?);
        let extras = ReceivedExtras {
            tally: tally.map(|tally| scope.output("tally", &tally)).transpose()?,
            spans: Some(spans.1),
            // SAFETY: it has as many elements.
            source_tokens: Some(unsafe { sources.view(TensorMut::from_raw, DType::I32, &[rows]) }?),
            scale_block: share as u32,
            leaves_gaps: true,
            ..ReceivedExtras::default()
        };
        // SAFETY: likewise.
        let received = Received::new(unsafe { data.view(TensorMut::from_raw, dtype.0, &[rows, hidden]) }?);
        let (mut x, mut received) = (data.tensor, received.counts(counts.1).extras(extras));
        if let Some((count, dtype)) = scales {
            let scales = scope.allocate(&dtype, &[held, share, count], Some(&[count * share, 1, share]))?;
            // SAFETY: likewise, and both types of scales have four bytes.
            received = received.scales(unsafe { scales.view(TensorMut::from_raw, DType::F32, &[rows, count]) }?);
            x = (x, scales.tensor).into_pyobject(scope.py())?.into_any();
        }
        Ok((Self(Mutex::new(Some(received))), x, counts.0, sources.tensor, spans.0))
    }
}

/// The front's record of how a dispatch of V2 lays out its results, which is read by its fields' names.
#[derive(FromPyObject)]
struct ElasticLayout<'py> {
    top_k: usize,
    expands: bool,
    has_weights: bool,
    zero_padding: bool,
    column_major: bool,
    /// For a new handle: the ranks, the local experts, the most tokens of a rank, and any tally.
    records: Option<(usize, usize, u32, Option<Object<'py>>)>,
}

/// Allocates rows like those of the front's `Payload`, or those and their scales. With `block`, the scales lie column by
/// column, that far apart.
fn rows_like<'py>(
    scope: &Scope<'py>,
    payload: &Object<'py>,
    rows: usize,
    block: Option<usize>,
) -> PyResult<(Object<'py>, Received<'static>)> {
    let [dtype, hidden, row_bytes, sent] = field!(payload.[dtype, hidden, row_bytes, sent]);
    let (_, Code(sent_as), scales): Rows<'py> = sent.extract()?;
    let data = scope.allocate(&dtype, &[rows, hidden.extract()?], None)?;
    let width = row_bytes.extract::<usize>()? / sent_as.bytes();
    // SAFETY: a row has that many bytes.
    let received = Received::new(unsafe { data.view(TensorMut::from_raw, sent_as, &[rows, width]) }?);
    let Some(scales) = scales else { return Ok((data.tensor, received)) };
    let count = field!(scales.shape).get_item(1)?.extract()?;
    let shape = [block.unwrap_or(rows), count];
    let scales = scope.allocate(&field!(scales.dtype), &shape, None)?;
    // SAFETY: both types of scales have four bytes.
    let received = received.scales(unsafe { scales.view(TensorMut::from_raw, DType::F32, &shape) }?);
    let scales = match block {
        Some(block) => scales.tensor.call_method1("as_strided", ((rows, count), (1, block)))?,
        None => scales.tensor,
    };
    Ok(((data.tensor, scales).into_pyobject(scope.py())?.into_any(), received))
}

#[allow(clippy::large_enum_variant, reason = "there is one per call, inside a Python object")]
enum Progress {
    Sent(SentDispatch<'static, 'static>),
    Arrived(Arrival<'static, 'static>),
}

/// A dispatch that has been sent. It is received on the same stream.
#[pyclass(frozen, module = "expertway._native")]
pub struct Dispatching {
    /// With the route memory that is left for the receive phase.
    progress: Mutex<Option<(Progress, Bytes)>>,
    device: Device,
}

impl Dispatching {
    fn arrival(&self, py: Python<'_>, progress: Progress) -> PyResult<Arrival<'static, 'static>> {
        match progress {
            Progress::Sent(sent) => waiting(py, || sent.arrive(&self.device)),
            Progress::Arrived(arrival) => Ok(arrival),
        }
    }
}

#[pymethods]
impl Dispatching {
    /// `slots` is the ids or a route or neither, any
    /// weights, and any destinations with their counts. `options` is as for [`Group`].
    #[new]
    fn send<'py>(
        scope: Scope<'py>,
        group: &Group,
        rows: Rows<'py>,
        slots: (Object<'py>, Option<Object<'py>>, Option<(Object<'py>, Object<'py>)>),
        options: (bool, Option<usize>, Object<'py>),
    ) -> PyResult<Self> {
        let ((x, dtype, scales), (routing, weights, destinations), (cast, alignment, extras)) = (rows, slots, options);
        let (x, place) = (scope.rows("x", &x, Some(dtype.0))?, scope.place);
        let destinations = destinations.map(|(in_rank, counts)| -> PyResult<_> {
            Ok((scope.dense("is_token_in_rank", &in_rank, Some(DType::U8))?, scope.dense("counts", &counts, None)?))
        });
        let extras = DispatchExtras { destinations: destinations.transpose()?, ..dispatch_extras(Some(extras))? };
        let (dispatch, later_bytes) = if let Ok(route) = routing.cast::<Route>() {
            (Dispatch::along(x, &route.get().0), None)
        } else {
            // SAFETY: it has no elements.
            let no_ids =
                || unsafe { Tensor::from_raw(place.context.memory(), 0, DType::I64, &[x.shape()[0], 0], None) };
            let ids = if routing.is_none() {
                no_ids().map_err(exception)?
            } else {
                scope.dense("topk_idx", &routing, None)?
            };
            let slots = extras.destinations.map_or(ids, |(in_rank, _)| in_rank).shape()[1].min(MAX_TOP_K);
            (Dispatch::new(x, ids), extras.capacity.map(|capacity| capacity.route_bytes(slots)))
        };
        let dispatch = (alignment.into_iter().fold(dispatch, Dispatch::by_expert).cast(cast).extras(extras))
            .topk_weights(scope.optional("topk_weights", weights.as_ref())?)
            .scales(scales.map(|scales| scope.dense("x[1]", &scales, Some(DType::F32))).transpose()?);
        let (bytes, device) = (dispatch.route_bytes(&group.0), scope.device(group)?);
        let mut spare = scope.route_memory(bytes + later_bytes.filter(|&later| later <= JOINT_BYTES).unwrap_or(0))?;
        let memory = spare.take(bytes)?;
        let sent = waiting(scope.py(), || place.follow().and_then(|()| dispatch.send(&group.0, &device, memory)))?;
        Ok(Self { progress: Mutex::new(Some((Progress::Sent(sent), spare))), device: place.context.device()? })
    }

    /// Gives the rows and the tokens that there must be room for, and each local expert's count if the host has waited.
    fn arrive(&self, py: Python<'_>) -> PyResult<(usize, usize, Vec<u32>)> {
        let (progress, spare) = take(&self.progress)?;
        let arrival = self.arrival(py, progress)?;
        let (tokens, counts) = arrival.tokens_and_counts();
        let sizes = (arrival.rows(), tokens, counts.to_vec());
        *self.progress.lock().unwrap_or_else(PoisonError::into_inner) = Some((Progress::Arrived(arrival), spare));
        Ok(sizes)
    }

    /// `outputs` has been allocated either before the dispatch was sent, or after [`Self::arrive`].
    fn receive(&self, py: Python<'_>, scope: Scope<'_>, outputs: &DispatchOutputs) -> PyResult<Route> {
        let ((progress, mut spare), received) = (take(&self.progress)?, take(&outputs.0)?);
        let mut has_new_memory = matches!(progress, Progress::Arrived(_));
        let (arrival, place) = (self.arrival(py, progress)?, scope.place);
        if spare.len < arrival.route_bytes() {
            (spare, has_new_memory) = (scope.route_memory(arrival.route_bytes())?, true);
        }
        let memory = spare.take(arrival.route_bytes())?;
        let follow = || if has_new_memory { place.follow() } else { Ok(()) };
        waiting(py, || follow().and_then(|()| arrival.receive(&self.device, received, memory))).map(Route)
    }
}
