//! What the front's `deep_ep` calls. Its dispatches and combines read tensors and allocate results here, to save the
//! host's time.

mod combine;
mod dispatch;
mod scope;

use std::sync::{Mutex, PoisonError, RwLock};

use expertway::internal::deep_ep::{self, DispatchLayout, Signals};
use expertway::{DType, TensorMut};
use pyo3::prelude::*;

use self::scope::{Object, Scope};
use crate::callback::waiting;
use crate::error::{Error, exception};
use crate::extras::step_options;
use crate::group::{Group, take};
use crate::view::{Context, Input, Output};

pub use self::combine::Combining;
pub use self::dispatch::{DispatchOutputs, Dispatching};
pub use self::scope::wait_stream;

/// `sizes` is the numbers of ranks, of any nodes and of experts. It gives the counts for those, and each token's
/// destinations, which have the type `boolean`.
#[pyfunction]
pub fn get_dispatch_layout<'py>(
    scope: Scope<'py>,
    ids: Object<'py>,
    sizes: (usize, Option<usize>, usize),
    boolean: Object<'py>,
) -> PyResult<(Object<'py>, Option<Object<'py>>, Object<'py>, Object<'py>)> {
    let ((ranks, nodes, experts), ids, place) = (sizes, scope.dense("topk_idx", &ids, None)?, scope.place);
    let (per_rank, per_expert) = (scope.empty(DType::I32, &[ranks])?, scope.empty(DType::I32, &[experts])?);
    let (per_node, shape) = (scope.empty_if(nodes.is_some(), DType::I32, nodes.as_slice())?, [ids.shape()[0], ranks]);
    let in_rank = scope.allocate(&boolean, &shape, None)?;
    // SAFETY: a boolean is a byte.
    let destinations = unsafe { in_rank.view(TensorMut::from_raw, DType::U8, &shape) }?;
    let layout = DispatchLayout { per_rank: per_rank.1, per_node: per_node.1, per_expert: per_expert.1, destinations };
    waiting(scope.py(), || place.follow().and_then(|()| layout.run(&place.context.open()?, ids)))?;
    Ok((per_rank.0, per_node.0, per_expert.0, in_rank.tensor))
}

/// `rows` is each expert's count, and the rows that a signal stands for.
#[pyfunction]
pub fn wait_for_signals(
    py: Python<'_>,
    group: &Group,
    context: Context,
    values: Input,
    rows: Option<(Input, usize)>,
    threshold: u32,
) -> PyResult<()> {
    let signals = Signals { values: values.0, rows: rows.map(|(counts, block)| (counts.0, block)), threshold };
    waiting(py, || signals.wait(&group.0, &context.open()?))
}

#[pyclass(frozen, module = "expertway._native")]
pub struct Barrier(Mutex<Option<deep_ep::Barrier>>);

#[pymethods]
impl Barrier {
    #[new]
    fn send(
        py: Python<'_>,
        group: &Group,
        context: Context,
        refusal: Option<&str>,
        options: Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let options = step_options(Some(options))?;
        // SAFETY: the front keeps the tensors alive.
        let sent = waiting(py, || unsafe { deep_ep::Barrier::send(&group.0, &context.open()?, refusal, options) })?;
        Ok(Self(Mutex::new(Some(sent))))
    }

    fn receive(&self, py: Python<'_>, context: Context) -> PyResult<()> {
        let sent = take(&self.0)?;
        waiting(py, || sent.receive(&context.open()?))
    }
}

#[pyclass(frozen, module = "expertway._native")]
pub struct Pipe(deep_ep::Pipe);

#[pymethods]
impl Pipe {
    #[new]
    fn new(most_bytes: usize, depth: usize) -> PyResult<Self> {
        deep_ep::Pipe::new(most_bytes, depth).map(Self).map_err(exception)
    }

    #[getter]
    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn send(&self, py: Python<'_>, group: &Group, context: Context, data: Input, peer: usize) -> PyResult<()> {
        waiting(py, || self.0.send(&group.0, &context.open()?, data.0, peer))
    }

    fn receive(&self, py: Python<'_>, group: &Group, context: Context, data: Output, peer: usize) -> PyResult<()> {
        waiting(py, || self.0.receive(&group.0, &context.open()?, data.0, peer))
    }
}

#[pyclass(frozen, module = "expertway._native")]
pub struct Table(RwLock<Option<deep_ep::Table>>);

impl Table {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&deep_ep::Table) -> expertway::Result<T> + Send,
    ) -> PyResult<T> {
        let run = || self.0.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(call).transpose();
        waiting(py, run)?.ok_or_else(|| Error::new_err("the table has been closed"))
    }
}

#[pymethods]
impl Table {
    #[new]
    fn new(py: Python<'_>, group: &Group, context: Context, entries: usize, row_bytes: usize) -> PyResult<Self> {
        let table = waiting(py, || deep_ep::Table::new(&group.0, &context.open()?, entries, row_bytes))?;
        Ok(Self(RwLock::new(Some(table))))
    }

    #[getter]
    fn own_shard(&self, py: Python<'_>) -> PyResult<usize> {
        self.with(py, |table| Ok(table.own_shard()))
    }

    fn fetch(
        &self,
        py: Python<'_>,
        context: Context,
        views: (Input, Output),
        scales: Option<(Input, Output)>,
    ) -> PyResult<()> {
        let ends = |(Input(given), Output(out))| (given, out);
        self.with(py, |table| table.fetch(&context.open()?, ends(views), scales.map(ends)))
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.write().unwrap_or_else(PoisonError::into_inner).take().map(drop));
    }
}
