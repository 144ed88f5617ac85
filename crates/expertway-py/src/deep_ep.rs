//! What the front's `deep_ep` offers beside dispatch and combine.

use std::sync::{Mutex, PoisonError, RwLock};

use expertway::internal::deep_ep::{self, DispatchLayout};
use pyo3::prelude::*;

use crate::callback::waiting;
use crate::error::{Error, exception};
use crate::extras::step_options;
use crate::group::{Group, take};
use crate::view::{Context, Input, Output};

/// `outputs` has the counts for ranks, nodes and experts, and then each token's destinations.
#[pyfunction]
pub fn get_dispatch_layout(
    py: Python<'_>,
    context: Context,
    ids: Input,
    outputs: (Output, Option<Output>, Output, Output),
) -> PyResult<()> {
    let (Output(per_rank), per_node, Output(per_expert), Output(destinations)) = outputs;
    let layout = DispatchLayout { per_rank, per_node: per_node.map(|counts| counts.0), per_expert, destinations };
    waiting(py, || layout.run(&context.open()?, ids.0))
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
