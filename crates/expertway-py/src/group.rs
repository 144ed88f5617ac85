//! An expert group and its exchanges. The front keeps every tensor alive for as long as an exchange or route uses it.

use std::{sync::Mutex, time::Duration};

use expertway::internal::network::HostTransport;
use expertway::internal::{DTYPE_CODES, across, join_group, refuse, set_interrupt};
use expertway::{Combine, Dispatch, ExchangeRoute, ExpertGroup, GroupError, Received, Statistics};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::callback::{ExchangeMemory, call_back, waiting};
use crate::error::{Error, exception};
use crate::extras::{combine_extras, dispatch_extras};
use crate::network::FrontTransport;
use crate::settings::{Settings, seconds};
use crate::view::{Context, Output, View, optional, output};

/// Lets Ctrl-C end a wait for other ranks.
pub fn stop_waits_on_signals() {
    set_interrupt(|| {
        Python::try_attach(|py| py.check_signals().map_err(|error| error.restore(py)).is_err()) == Some(true)
    });
}

#[pyclass(frozen, module = "expertway._native")]
pub struct Group(pub ExpertGroup);

#[pyclass(frozen, module = "expertway._native")]
pub struct Route(pub ExchangeRoute<'static>);

/// The rows that a dispatch has left to a pass of the layer.
#[pyclass(frozen, module = "expertway._native")]
pub struct LateRows(pub Mutex<Option<across::LateRows>>);

#[derive(FromPyObject)]
enum Routing<'py> {
    Route(Bound<'py, Route>),
    Ids(View<'py>),
}

impl Group {
    /// Tells the other ranks if this one's arguments cannot even be read.
    fn or_refuse<T>(&self, read: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        read().inspect_err(|error| refuse(&self.0, &error.to_string()))
    }
}

#[pymethods]
impl Group {
    #[new]
    fn join(
        py: Python<'_>,
        context: Context,
        settings: Settings,
        rank: usize,
        all_gather: Py<PyAny>,
        make_transport: Py<PyAny>,
    ) -> PyResult<Self> {
        let (device, config) = match context.open() {
            Ok(device) => (device, settings.parse()),
            Err(error) => (expertway::Device::cpu(), Err(error)),
        };
        let mut all_gather =
            |message: &[u8]| call_back(|py| all_gather.call1(py, (PyBytes::new(py, message),))?.extract(py));
        let mut make_transport = |name: u64, ranks: usize| {
            call_back(|py| {
                Ok(Box::new(FrontTransport(make_transport.call1(py, (name, ranks))?)) as Box<dyn HostTransport>)
            })
        };
        waiting(py, || join_group(&device, config, rank, &mut all_gather, Some(&mut make_transport))).map(Self)
    }

    #[getter]
    fn name(&self) -> u64 {
        self.0.name()
    }

    #[getter]
    fn nodes(&self) -> Vec<Vec<usize>> {
        self.0.nodes().to_vec()
    }

    #[getter]
    fn network(&self) -> Option<(u64, bool, bool)> {
        self.0.network()
    }

    #[getter]
    fn why_split(&self) -> &str {
        self.0.why_split()
    }

    fn uses_fabric(&self, py: Python<'_>) -> PyResult<bool> {
        waiting(py, || self.0.uses_fabric())
    }

    fn departed(&self) -> Vec<usize> {
        self.0.departed()
    }

    fn notify_departure(&self, rank: usize, failed_rank: Option<usize>, message: String) -> PyResult<()> {
        self.0.notify_departure(rank, GroupError::new(failed_rank, message)).map_err(exception)
    }

    fn notify_failure(&self, failed_rank: Option<usize>, message: String) {
        self.0.notify_failure(GroupError::new(failed_rank, message));
    }

    fn __enter__(&self) -> PyResult<()> {
        self.0.enter().map_err(exception)
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.0.exit();
    }

    #[getter]
    fn local_experts(&self) -> (usize, usize) {
        (self.0.local_experts().start, self.0.local_experts().end)
    }

    #[getter]
    fn may_overlap(&self) -> bool {
        self.0.may_overlap()
    }

    #[getter]
    fn window_bytes(&self) -> usize {
        self.0.window_bytes()
    }

    #[getter]
    fn timeout(&self) -> f64 {
        self.0.timeout().as_secs_f64()
    }

    fn set_timeout(&self, timeout: f64) -> PyResult<()> {
        seconds(timeout).and_then(|timeout| self.0.set_timeout(timeout)).map_err(exception)
    }

    fn check(&self) -> PyResult<()> {
        self.0.check().map_err(exception)
    }

    fn refuse(&self, reason: &str) {
        refuse(&self.0, reason);
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        waiting(py, || {
            self.0.close();
            Ok(())
        })
    }

    /// The fields of the front's `Statistics`.
    fn statistics<'py>(&self, py: Python<'py>, context: Context) -> PyResult<Bound<'py, PyTuple>> {
        let Statistics { expert_load, wait, masked, nodes, node_bytes, network_bytes, .. } =
            waiting(py, || self.0.statistics(&context.open()?))?;
        let wait: Vec<f64> = wait.iter().map(Duration::as_secs_f64).collect();
        (expert_load, wait, masked, nodes, node_bytes, network_bytes).into_pyobject(py)
    }

    fn send_dispatch(
        &self,
        py: Python<'_>,
        context: Context,
        inputs: (View<'_>, Routing<'_>, Option<View<'_>>, Option<View<'_>>),
        options: (bool, Option<usize>, Option<Bound<'_, PyAny>>),
        memory: ExchangeMemory,
    ) -> PyResult<SentDispatch> {
        let ((x, routing, topk_weights, scales), (cast, alignment, extras)) = (inputs, options);
        let (device, dispatch, route_memory) = self.or_refuse(|| {
            let dispatch = match routing {
                Routing::Ids(ids) => Dispatch::new(x.tensor()?, ids.tensor()?),
                Routing::Route(route) => Dispatch::along(x.tensor()?, &route.get().0),
            };
            let dispatch = dispatch.topk_weights(optional(topk_weights)?).scales(optional(scales)?).cast(cast);
            let dispatch = alignment.into_iter().fold(dispatch, Dispatch::by_expert).extras(dispatch_extras(extras)?);
            let route_memory = memory.take(py, context, dispatch.route_bytes(&self.0), true)?;
            Ok((memory.device(py, context)?, dispatch, route_memory))
        })?;
        let sent = waiting(py, || dispatch.send(&self.0, &device, route_memory))?;
        Ok(SentDispatch(Mutex::new(Some(sent))))
    }

    fn send_combine(
        &self,
        context: Context,
        inputs: (View<'_>, Bound<'_, Route>, String),
        operands: [Option<View<'_>>; 4],
        extras: Option<Bound<'_, PyAny>>,
        memory: ExchangeMemory,
    ) -> PyResult<SentCombine> {
        let (rows, route, terms) = inputs;
        let (device, combine) = self.or_refuse(|| {
            let [row_weights, topk_weights, first, second] = operands.map(optional);
            let combine = Combine::new(rows.tensor()?, &route.get().0).terms(terms.parse().map_err(exception)?);
            let combine = combine.row_weights(row_weights?).topk_weights(topk_weights?).biases(first?, second?);
            Ok((memory.device(route.py(), context)?, combine.extras(combine_extras(extras)?)))
        })?;
        let sent = waiting(route.py(), || combine.send(&self.0, &device))?;
        Ok(SentCombine(Mutex::new(Some(sent))))
    }
}

pub fn take<T>(sent: &Mutex<Option<T>>) -> PyResult<T> {
    sent.lock().ok().and_then(|mut sent| sent.take()).ok_or_else(|| Error::new_err("the exchange has been received"))
}

#[pyclass(frozen, module = "expertway._native")]
pub struct SentDispatch(Mutex<Option<expertway::SentDispatch<'static, 'static>>>);

#[pymethods]
impl SentDispatch {
    /// `outputs` is given the rows, their type, their scales, the tokens and any counts. It returns the rows, scales,
    /// ids, weights, counts and offsets to write. If it is given the group, the rows may be late.
    fn receive(
        &self,
        context: Context,
        outputs: Bound<'_, PyAny>,
        memory: ExchangeMemory,
        group: Option<Py<Group>>,
    ) -> PyResult<(Route, Option<LateRows>)> {
        let (py, sent, device) = (outputs.py(), take(&self.0)?, context.device()?);
        let arrival = waiting(py, || sent.arrive(&device))?;
        let dtype = DTYPE_CODES.iter().position(|&dtype| dtype == arrival.dtype());
        let (tokens, counts) = arrival.tokens_and_counts();
        let (Output(x), scales, ids, weights, counts, offsets) =
            outputs.call1((arrival.rows(), dtype, arrival.scales(), tokens, counts))?.extract()?;
        let received = Received::new(x).scales(output(scales)?).ids(output(ids)?).topk_weights(output(weights)?);
        let received = received.counts(output(counts)?).offsets(output(offsets)?);
        let route_memory = memory.take(py, context, arrival.route_bytes(), true)?;
        let (route, late_rows) = waiting(py, || match &group {
            // SAFETY: the front keeps the results until it has run the pass that pulls the rows.
            Some(group) => unsafe { arrival.receive_ahead((&group.get().0, &device), received, route_memory) },
            None => arrival.receive(&device, received, route_memory).map(|route| (route, None)),
        })?;
        Ok((Route(route), late_rows.map(|rows| LateRows(Mutex::new(Some(rows))))))
    }
}

#[pyclass(frozen, module = "expertway._native")]
pub struct SentCombine(Mutex<Option<expertway::SentCombine<'static>>>);

#[pymethods]
impl SentCombine {
    fn receive(&self, py: Python<'_>, context: Context, out: View<'_>) -> PyResult<()> {
        let (sent, device, out) = (take(&self.0)?, context.device()?, out.tensor_mut()?);
        waiting(py, || sent.receive(&device, out))
    }
}
