//! NCCL's sends and receives as a transport.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use expertway_jit::{Communicator, DeviceBuffer, Event, Gpu, Nccl, NcclId, OwnedStream, Stream, Transfer};

use super::chunk::{Chunk, swaps};
use super::gpu::{GpuTransport, connect_in_time};
use crate::base::{Error, Result};
use crate::exchange::layout::GRACE;
use crate::exchange::waiter::Waiter;

/// How often a start looks at its communicator.
const START_PERIOD: Duration = Duration::from_millis(1);
/// How long NCCL may take to put a batch into a graph, which waits for no other rank.
const CAPTURE_TIME: Duration = Duration::from_secs(120);

pub(crate) struct NcclTransport {
    gpu: Arc<Gpu>,
    /// Locked for one call at a time, and never during a wait. The end takes it.
    communicator: Mutex<Option<Communicator>>,
    /// Whether the end has returned.
    has_ended: AtomicBool,
}

fn transfers(chunks: &[Chunk]) -> Vec<Transfer> {
    chunks.iter().map(|&Chunk { peer, sends, address, bytes, .. }| Transfer { peer, sends, address, bytes }).collect()
}

fn stopped() -> Error {
    Error::Group("NCCL has been stopped".into())
}

impl NcclTransport {
    /// Every rank calls this at once. It connects to each peer, which NCCL would otherwise do in the first exchange.
    pub fn open(
        (gpu, stream): (&Arc<Gpu>, &Arc<OwnedStream>),
        id: NcclId,
        (rank, ranks): (usize, usize),
        peers: Vec<usize>,
        timeout: Duration,
    ) -> Result<Self> {
        // Nothing is sent on these. They close when this thread stops waiting, and when the other one has finished.
        let ((waiting, is_wanted), (running, has_finished)) = (mpsc::channel::<()>(), mpsc::channel::<()>());
        let (gpu, stream) = (gpu.clone(), stream.clone());
        let opened = connect_in_time("NCCL", timeout, move || {
            let _running = running;
            let until = |is_done: &mut dyn FnMut() -> Result<bool>| {
                while !is_done()? {
                    if is_wanted.recv_timeout(START_PERIOD) != Err(mpsc::RecvTimeoutError::Timeout) {
                        return Err(stopped());
                    }
                }
                Ok(())
            };
            let (bytes, swapped) = (DeviceBuffer::alloc(&gpu, 32)?, Event::untimed(&gpu)?);
            let chunks = swaps(peers, 16, |_, sends| bytes.address() as usize + 16 * usize::from(sends));
            let mut communicator = Nccl::get()?.connect(&gpu, id, rank, ranks)?;
            until(&mut || Ok(communicator.is_ready()?))?;
            // SAFETY: the stream is idle. After a failure the communicator is aborted before the buffer is freed.
            unsafe { communicator.transfer(&transfers(&chunks), stream.stream()) }?;
            until(&mut || Ok(communicator.is_ready()?))?;
            swapped.record(&stream)?;
            until(&mut || Ok(communicator.check().and_then(|()| swapped.has_passed())?))?;
            Ok(Self { gpu, communicator: Mutex::new(Some(communicator)), has_ended: AtomicBool::new(false) })
        });
        drop(waiting);
        let _ = has_finished.recv_timeout(GRACE);
        opened
    }

    fn communicator(&self) -> MutexGuard<'_, Option<Communicator>> {
        self.communicator.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until NCCL's thread has put the last batch on `stream`.
    ///
    /// Outside a capture, that can wait for earlier batches, and so for other ranks. The watchdog has their deadline.
    ///
    /// # Safety
    /// `stream` is live.
    unsafe fn wait_for_launch(&self, stream: Stream) -> Result<()> {
        let (mut waiter, mut waited, mut stopped_at) = (Waiter::new(), Duration::ZERO, None);
        loop {
            let is_ready = self.communicator().as_mut().map(Communicator::is_ready).transpose()?;
            if is_ready == Some(true) {
                return Ok(());
            }
            // The abort ends NCCL's thread, which until then may use the stream and this thread's variables.
            if is_ready.is_none() && (self.has_ended.load(SeqCst) || waited - *stopped_at.get_or_insert(waited) > GRACE)
            {
                return Err(stopped());
            }
            // SAFETY: the caller's promise.
            if waited > CAPTURE_TIME && unsafe { self.gpu.is_capturing(stream) }? {
                return Err(Error::Group(format!("NCCL has not captured a transfer within {CAPTURE_TIME:?}").into()));
            }
            waited = waiter.pause(waited).ok_or_else(|| Error::Group("it was interrupted".into()))?;
        }
    }
}

impl GpuTransport for NcclTransport {
    unsafe fn deliver(&self, chunks: &[Chunk], stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise, and the caller queues nothing more until this has returned.
        unsafe {
            self.communicator().as_mut().ok_or_else(stopped)?.transfer(&transfers(chunks), stream)?;
            self.wait_for_launch(stream)
        }
    }

    fn is_broken(&self) -> bool {
        // With `NCCL_COMM_BLOCKING=1` a call can hold the lock for long, and the watchdog must keep its deadlines.
        self.communicator.try_lock().is_ok_and(|mut live| live.as_mut().is_some_and(|live| live.check().is_err()))
    }

    fn end(&self, orderly: bool) {
        let communicator = self.communicator().take();
        match communicator {
            Some(communicator) if orderly => communicator.close(),
            aborted => drop(aborted),
        }
        self.has_ended.store(true, SeqCst);
    }
}
