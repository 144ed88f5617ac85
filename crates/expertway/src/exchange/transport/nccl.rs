//! NCCL on a stream of its own, and the watchdog that stops it.

use std::ffi::c_void;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use expertway_jit::{Communicator, DeviceBuffer, Event, Gpu, Nccl, NcclId, OwnedStream, Transfer};

use super::swap::swaps;
use crate::base::{Error, Result};
use crate::exchange::layout::GRACE;
use crate::exchange::waiter::Waiter;
use crate::runtime::Device;

const RETRY_PERIOD: Duration = Duration::from_millis(10);
/// NCCL can take this long to start on a large cluster, however short the group's timeout is.
const START_TIME: Duration = Duration::from_secs(120);
/// Ending a communicator blocks for as long as a graph that has captured it lives.
const END_TIME: Duration = Duration::from_secs(2);

pub(crate) struct NcclTransport {
    gpu: Arc<Gpu>,
    stream: Arc<OwnedStream>,
    /// `None` once it has been taken, to be ended.
    communicator: Arc<Mutex<Option<Communicator>>>,
    /// Tells when the watchdog has ended it.
    ended: OnceLock<Mutex<Receiver<()>>>,
}

impl Drop for NcclTransport {
    fn drop(&mut self) {
        if self.ended.get().is_none()
            && let Some(communicator) = self.communicator.lock().unwrap_or_else(PoisonError::into_inner).take()
        {
            // SAFETY: only the thread that connects has a clone, and it makes no call after the one that this ends.
            let _ = spawn(move || unsafe { communicator.end(true) });
        }
    }
}

fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> Result<Receiver<T>> {
    let (sender, receiver) = mpsc::channel();
    let started = thread::Builder::new().name("expertway-nccl".into()).spawn(move || sender.send(body()).is_ok());
    started.map(|_| receiver).map_err(|error| Error::Group(format!("cannot start a thread for NCCL: {error}").into()))
}

impl NcclTransport {
    /// Every rank calls this at once. It connects to each peer, which NCCL would otherwise do in the first exchange.
    pub fn open(
        gpu: &Arc<Gpu>,
        id: NcclId,
        rank: usize,
        ranks: usize,
        peers: Vec<usize>,
        timeout: Duration,
    ) -> Result<Self> {
        let stream = Arc::new(OwnedStream::urgent(gpu)?);
        let transport =
            Self { gpu: gpu.clone(), stream: stream.clone(), communicator: Arc::default(), ended: OnceLock::new() };
        let (gpu, shared) = (gpu.clone(), Arc::downgrade(&transport.communicator));
        let connected = spawn(move || -> Result<()> {
            let bytes = DeviceBuffer::alloc(&gpu, 32)?;
            let transfers = swaps(peers, 16, |_, sends| bytes.address() as usize + 16 * usize::from(sends));
            let communicator = Nccl::get()?.connect(&gpu, id, rank, ranks)?;
            // SAFETY: the communicator is new, and the buffer outlives the wait.
            unsafe {
                let Some(shared) = shared.upgrade() else {
                    communicator.end(true);
                    return Ok(());
                };
                *shared.lock().unwrap_or_else(PoisonError::into_inner) = Some(communicator.clone());
                communicator.transfer(&transfers, stream.stream())?;
            }
            Ok(stream.synchronize()?)
        })?;
        let (limit, mut waiter, mut waited) = (timeout.max(START_TIME), Waiter::new(), Some(Duration::ZERO));
        while let Some(so_far) = waited.filter(|&waited| waited < limit) {
            if let Ok(outcome) = connected.try_recv() {
                return outcome.map(|()| transport);
            }
            waited = waiter.pause(so_far);
        }
        let late = format!("NCCL has not connected the nodes within {limit:?}");
        Err(Error::Group(if waited.is_some() { &late } else { "it was interrupted" }.into()))
    }

    pub fn upload(&self, words: &[u32]) -> Result<DeviceBuffer> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let buffer = DeviceBuffer::alloc(&self.gpu, bytes.len())?;
        buffer.upload(0, &bytes, &self.stream)?;
        Ok(buffer)
    }

    /// `device`, on this transport's stream.
    pub fn device(&self, device: &Device) -> Device {
        let stream: *mut c_void = self.stream.stream().0;
        // SAFETY: the stream is of the group's context, and callers use the result only while the transport lives.
        unsafe { device.clone().on_stream(stream) }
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
    pub unsafe fn transfer(
        &self,
        mut copies: impl Iterator<Item = (usize, usize, usize)>,
        transfers: &[Transfer],
    ) -> Result<()> {
        let (stream, communicator) =
            (self.stream.stream(), self.communicator.lock().unwrap_or_else(PoisonError::into_inner));
        let communicator = communicator.as_ref().ok_or_else(|| Error::Group("NCCL has been stopped".into()))?;
        // SAFETY: the caller's promise, and the lock keeps the communicator from ending.
        unsafe {
            copies.try_for_each(|(from, to, bytes)| self.gpu.copy(to as u64, from as u64, bytes, stream))?;
            Ok(communicator.transfer(transfers, stream)?)
        }
    }

    /// Starts the watchdog, which runs `monitor` and then ends the communicator. It aborts it unless `orderly` is set.
    ///
    /// # Safety
    /// No transfer starts once `monitor` has returned.
    pub unsafe fn watch(
        &self,
        orderly: Arc<AtomicBool>,
        monitor: impl FnOnce(&Communicator) + Send + 'static,
    ) -> Result<()> {
        let shared = self.communicator.clone();
        let Some(communicator) = shared.lock().unwrap_or_else(PoisonError::into_inner).clone() else { return Ok(()) };
        let ended = spawn(move || {
            monitor(&communicator);
            // A call that holds the lock for this long is blocked in NCCL, and only an abort releases it.
            let start = Instant::now();
            while shared.try_lock().map(|mut shared| shared.take()).is_err() && start.elapsed() < GRACE {
                thread::sleep(RETRY_PERIOD);
            }
            // SAFETY: the caller's promise.
            unsafe { communicator.end(!orderly.load(SeqCst)) }
        })?;
        self.ended.get_or_init(|| Mutex::new(ended));
        Ok(())
    }

    /// Gives the watchdog a while to end the communicator, and waits for the stream.
    pub fn close(&self) {
        if let Some(ended) = self.ended.get() {
            let _ = ended.lock().unwrap_or_else(PoisonError::into_inner).recv_timeout(END_TIME);
            // An error means that the context is lost, and with it every kernel.
            let _ = self.stream.synchronize();
        }
    }
}
