//! Streams, events and graphs.

use std::{ffi::c_uint, sync::Arc, time::Duration};

use super::api::{Driver, Stream};
use super::owned::Owned;
use crate::{Error, Gpu, Result};

const STREAM_NON_BLOCKING: c_uint = 1;
const CAPTURE_MODE_THREAD_LOCAL: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const ERROR_NOT_READY: i32 = 600;

impl Gpu {
    /// Whether work that is queued on `stream` goes into a graph.
    ///
    /// # Safety
    /// `stream` is live, and of this context.
    pub unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the caller's promise; writes one integer.
        self.with_context(|driver| unsafe { driver.cuStreamIsCapturing(stream.0, &mut status) })?;
        Ok(status != 0)
    }

    /// Queues a copy within the GPU's memory.
    ///
    /// # Safety
    /// `stream` is live, and both ranges are valid until it has run the copy.
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: usize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with_context(|driver| unsafe { driver.cuMemcpyDtoDAsync(to, from, bytes, stream.0) })
    }

    /// Waits for the work that is queued on `stream`.
    ///
    /// # Safety
    /// `stream` is live, and of this context.
    pub unsafe fn wait_for(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.with_context(|driver| unsafe { driver.cuStreamSynchronize(stream.0) })
    }

    /// Waits for every stream of the context.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context is current.
        self.with_context(|driver| unsafe { driver.cuCtxSynchronize() })
    }
}

/// A stream of our own, which does not synchronise with the default stream.
#[derive(Debug)]
pub struct OwnedStream(Owned);

impl OwnedStream {
    /// Creates a stream in `gpu`'s context.
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: the two calls are a pair.
        unsafe {
            Owned::new(gpu, Driver::cuStreamDestroy, |driver, new| driver.cuStreamCreate(new, STREAM_NON_BLOCKING))
        }
        .map(Self)
    }

    /// The same, with the highest priority.
    pub fn urgent(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: the two calls are a pair, and the driver clamps a priority to its range.
        unsafe {
            Owned::new(gpu, Driver::cuStreamDestroy, |driver, new| {
                driver.cuStreamCreateWithPriority(new, STREAM_NON_BLOCKING, -100)
            })
        }
        .map(Self)
    }

    /// The handle, valid while `self` lives.
    pub fn stream(&self) -> Stream {
        Stream(self.0.handle)
    }

    /// Waits for all queued work, and reports a kernel's fault.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.0.gpu.with_context(|driver| unsafe { driver.cuStreamSynchronize(self.0.handle) })
    }

    /// Records the work that `queue` puts on this stream as a graph, without running it.
    ///
    /// The outer result is the capture's own; the inner is `queue`'s.
    pub fn capture<E>(&self, queue: impl FnOnce() -> Result<(), E>) -> Result<Result<Graph, E>, Error> {
        let Owned { gpu, handle: stream, .. } = &self.0;
        // SAFETY: the stream is live.
        gpu.with_context(|driver| unsafe { driver.cuStreamBeginCapture(*stream, CAPTURE_MODE_THREAD_LOCAL) })?;
        let queued = queue();
        // SAFETY: ending a capture makes a graph.
        let graph =
            unsafe { Owned::new(gpu, Driver::cuGraphDestroy, |driver, new| driver.cuStreamEndCapture(*stream, new)) };
        if let Err(error) = queued {
            return Ok(Err(error));
        }
        let graph = graph?;
        // SAFETY: instantiating makes an executable graph, which does not need the original.
        let executable = unsafe {
            Owned::new(gpu, Driver::cuGraphExecDestroy, |driver, new| {
                driver.cuGraphInstantiateWithFlags(new, graph.handle, 0)
            })
        };
        Ok(Ok(Graph(executable?)))
    }
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event(Owned);

impl Event {
    /// Creates an event in `gpu`'s context.
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: the two calls are a pair.
        unsafe { Owned::new(gpu, Driver::cuEventDestroy, |driver, new| driver.cuEventCreate(new, 0)) }.map(Self)
    }

    /// Creates an event that costs less, and has no time.
    pub fn untimed(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: the two calls are a pair.
        unsafe {
            Owned::new(gpu, Driver::cuEventDestroy, |driver, new| driver.cuEventCreate(new, EVENT_DISABLE_TIMING))
        }
        .map(Self)
    }

    /// Marks the end of the work queued so far.
    pub fn record(&self, stream: &OwnedStream) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.record_on(stream.stream()) }
    }

    /// The same, on the caller's stream.
    ///
    /// # Safety
    /// `stream` is live.
    pub unsafe fn record_on(&self, stream: Stream) -> Result<()> {
        // SAFETY: both handles are live.
        self.0.gpu.with_context(|driver| unsafe { driver.cuEventRecord(self.0.handle, stream.0) })
    }

    /// Makes the later work of `stream` wait for this event.
    ///
    /// # Safety
    /// `stream` is live.
    pub unsafe fn hold_back(&self, stream: Stream) -> Result<()> {
        // SAFETY: both handles are live.
        self.0.gpu.with_context(|driver| unsafe { driver.cuStreamWaitEvent(stream.0, self.0.handle, 0) })
    }

    /// Whether the stream has reached it.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the handle is live.
        match self.0.gpu.with_context(|driver| unsafe { driver.cuEventQuery(self.0.handle) }) {
            Err(Error::Driver { code: ERROR_NOT_READY, .. }) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Waits for this event, and gives the device time from `start` to it.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are live.
        self.0.gpu.with_context(|driver| unsafe {
            driver.cuEventSynchronize(self.0.handle)?;
            driver.cuEventElapsedTime(&mut milliseconds, start.0.handle, self.0.handle)
        })?;
        Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3)
            .map_err(|_| Error::invalid("start", format!("{} ms later", -milliseconds), "recorded first"))
    }
}

/// Work recorded by [`OwnedStream::capture`].
#[derive(Debug)]
pub struct Graph(Owned);

impl Graph {
    /// Queues the recorded work.
    ///
    /// # Safety
    /// All memory that the work uses must stay valid until it ends, and no other thread is replaying it.
    pub unsafe fn replay(&self, stream: &OwnedStream) -> Result<()> {
        // SAFETY: both handles are live; the rest is the caller's promise.
        self.0.gpu.with_context(|driver| unsafe { driver.cuGraphLaunch(self.0.handle, stream.0.handle) })
    }
}
