//! A transport between GPUs, the stream that it runs on, and the watchdog that stops it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use expertway_jit::{DeviceBuffer, Event, Gpu, OwnedStream, Stream};

use super::chunk::Chunk;
use crate::base::{Error, Result};
use crate::exchange::waiter::Waiter;
use crate::runtime::Device;

/// A library can take this long to connect a large cluster, however short the group's timeout is.
const START_TIME: Duration = Duration::from_secs(120);
/// Ending a transport may block, as NCCL does for as long as a graph that has captured it lives.
const END_TIME: Duration = Duration::from_secs(2);

/// Carries bytes between GPUs of different nodes.
pub(crate) trait GpuTransport: Send + Sync {
    /// Queues a batch whose chunks all make progress together. The stream goes on once the batch has ended here.
    ///
    /// # Safety
    /// `stream` is the same for every batch, and the chunks' memory is valid until it has run this one.
    unsafe fn deliver(&self, chunks: &[Chunk], stream: Stream) -> Result<()>;

    /// Whether a connection is known to have broken.
    fn is_broken(&self) -> bool {
        false
    }

    /// The bytes that it has sent, if it leaves out padding.
    fn real_bytes(&self) -> Option<u64> {
        None
    }

    /// Lets what has been sent arrive if `orderly`, and otherwise stops every batch. Later batches are refused.
    fn end(&self, orderly: bool);
}

pub(super) fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> Result<Receiver<T>> {
    let (sender, receiver) = mpsc::channel();
    let started = thread::Builder::new().name("expertway-net".into()).spawn(move || sender.send(body()).is_ok());
    let failed = |error| Error::Group(format!("cannot start a thread for the network: {error}").into());
    started.map(|_| receiver).map_err(failed)
}

/// Runs a step of `library` that waits for every rank. It gets a thread, so that it has a deadline and can be
/// interrupted.
pub(crate) fn connect_in_time<T: Send + 'static>(
    library: &str,
    timeout: Duration,
    step: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let connected = spawn(step)?;
    let (limit, mut waiter, mut waited) = (timeout.max(START_TIME), Waiter::new(), Some(Duration::ZERO));
    while let Some(so_far) = waited.filter(|&waited| waited < limit) {
        if let Ok(outcome) = connected.try_recv() {
            return outcome;
        }
        waited = waiter.pause(so_far);
    }
    let late = format!("{library} has not connected the nodes within {limit:?}");
    Err(Error::Group(if waited.is_some() { &late } else { "it was interrupted" }.into()))
}

/// A transport on a stream of its own.
pub(crate) struct SideStream {
    gpu: Arc<Gpu>,
    stream: Arc<OwnedStream>,
    pub(super) transport: Arc<dyn GpuTransport>,
    /// Tells when the watchdog has ended the transport.
    ended: OnceLock<Mutex<Receiver<()>>>,
}

impl Drop for SideStream {
    fn drop(&mut self) {
        if self.ended.get().is_none() {
            let transport = self.transport.clone();
            let _ = spawn(move || transport.end(false));
        }
    }
}

impl SideStream {
    pub fn new(gpu: Arc<Gpu>, stream: Arc<OwnedStream>, transport: Arc<dyn GpuTransport>) -> Self {
        Self { gpu, stream, transport, ended: OnceLock::new() }
    }

    pub fn upload(&self, words: &[u32]) -> Result<DeviceBuffer> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let buffer = DeviceBuffer::alloc(&self.gpu, bytes.len())?;
        buffer.upload(0, &bytes, &self.stream)?;
        Ok(buffer)
    }

    /// `device`, on this stream.
    pub fn device(&self, device: &Device) -> Device {
        // SAFETY: the stream is of the group's context, and callers use the result only while the transport lives.
        unsafe { device.clone().on_stream(self.stream.stream().0) }
    }

    pub fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: the stream is live.
        Ok(unsafe { event.hold_back(self.stream.stream()) }?)
    }

    pub fn mark(&self) -> Result<Event> {
        let event = Event::untimed(&self.gpu)?;
        event.record(&self.stream)?;
        Ok(event)
    }

    /// `copies` gives each one's source, target and size.
    ///
    /// # Safety
    /// All the memory is valid until the stream has run them.
    pub unsafe fn deliver(
        &self,
        mut copies: impl Iterator<Item = (usize, usize, usize)>,
        chunks: &[Chunk],
    ) -> Result<()> {
        let stream = self.stream.stream();
        // SAFETY: the caller's promise.
        unsafe {
            copies.try_for_each(|(from, to, bytes)| self.gpu.copy(to as u64, from as u64, bytes, stream))?;
            self.transport.deliver(chunks, stream)
        }
    }

    /// Starts the watchdog, which runs `monitor` and then ends the transport, in good order if `orderly` is set.
    pub fn watch(
        &self,
        orderly: Arc<AtomicBool>,
        monitor: impl FnOnce(&dyn GpuTransport) + Send + 'static,
    ) -> Result<()> {
        let transport = self.transport.clone();
        let ended = spawn(move || {
            monitor(&*transport);
            transport.end(orderly.load(SeqCst));
        })?;
        self.ended.get_or_init(|| Mutex::new(ended));
        Ok(())
    }

    /// Gives the watchdog a while to end the transport, and waits for the stream.
    pub fn close(&self) {
        if let Some(ended) = self.ended.get() {
            let _ = ended.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(END_TIME);
            // An error means that the context is lost, and with it every kernel.
            let _ = self.stream.synchronize();
        }
    }
}
