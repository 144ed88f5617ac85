//! NCCL on a stream of its own, and the watchdog that stops it.

use std::{
    ffi::c_void,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Receiver},
    },
    thread,
    time::{Duration, Instant},
};

use expertway_jit::{Communicator, DeviceBuffer, Event, Gpu, Nccl, NcclId, OwnedStream, Stream, Transfer};

use super::{
    Plan,
    lane::{Lane, Line, Stall},
    layout::Phase,
};
use crate::{
    device::Device,
    error::{Error, Result},
    exchange::layout::GRACE,
};

const WATCH_PERIOD: Duration = Duration::from_millis(10);
/// NCCL can take this long to start on a large cluster, however short the group's timeout is.
const START_TIME: Duration = Duration::from_secs(120);
/// Ending a communicator blocks for as long as a graph that has captured it lives.
const END_TIME: Duration = Duration::from_secs(2);

pub(super) struct NcclLine {
    gpu: Arc<Gpu>,
    stream: OwnedStream,
    /// `None` once the watchdog has taken it.
    communicator: Arc<Mutex<Option<Communicator>>>,
    spared: Arc<AtomicBool>,
    ended: Mutex<Option<Receiver<()>>>,
}

fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> Result<Receiver<T>> {
    let (sender, receiver) = mpsc::channel();
    let started = thread::Builder::new().name("expertway-nccl".into()).spawn(move || sender.send(body()).is_ok());
    started.map(|_| receiver).map_err(|error| Error::Group(format!("cannot start a thread for NCCL: {error}")))
}

impl NcclLine {
    /// Every rank calls this at once. It connects to each peer, which NCCL would otherwise do in the first exchange.
    pub fn open(gpu: &Arc<Gpu>, id: NcclId, plan: &Plan, timeout: Duration) -> Result<Self> {
        let (gpu, rank, ranks, peers) = (gpu.clone(), plan.rank, plan.ranks(), plan.peers.clone());
        let connect = move || -> Result<Self> {
            let (communicator, stream) = (Nccl::get()?.connect(&gpu, id, rank, ranks)?, OwnedStream::urgent(&gpu)?);
            let bytes = DeviceBuffer::alloc(&gpu, 32)?;
            let one = |peer, sends| Transfer {
                peer,
                sends,
                address: bytes.address() as usize + 16 * usize::from(sends),
                bytes: 16,
            };
            let others = peers.into_iter().filter(|&peer| peer != rank);
            let transfers: Vec<_> = others.flat_map(|peer| [one(peer, true), one(peer, false)]).collect();
            // SAFETY: the communicator is new, and the buffer outlives the wait.
            unsafe { communicator.transfer(&transfers, stream.stream()) }?;
            stream.synchronize()?;
            let (spared, ended) = Default::default();
            Ok(Self { gpu, stream, communicator: Arc::new(Mutex::new(Some(communicator))), spared, ended })
        };
        let limit = timeout.max(START_TIME);
        let late = |_| Err(Error::Group(format!("NCCL has not connected the nodes within {limit:?}")));
        spawn(connect)?.recv_timeout(limit).unwrap_or_else(late)
    }

    pub fn upload(&self, words: &[u32]) -> Result<DeviceBuffer> {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let buffer = DeviceBuffer::alloc(&self.gpu, bytes.len())?;
        buffer.upload(0, &bytes, &self.stream)?;
        Ok(buffer)
    }

    /// `device`, on this line's stream.
    pub fn device(&self, device: &Device) -> Device {
        let stream: *mut c_void = self.stream.stream().0;
        // SAFETY: the stream is of the group's context, and callers use the result only during a call of the lane.
        unsafe { device.clone().on_stream(stream) }
    }

    pub fn follow(&self, stream: Stream) -> Result<()> {
        let event = Event::untimed(&self.gpu)?;
        // SAFETY: both streams are live.
        Ok(unsafe { event.record_on(stream).and_then(|()| event.hold_back(self.stream.stream())) }?)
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

    pub fn spare(&self) {
        self.spared.store(true, SeqCst);
    }

    /// Gives the watchdog a while to end the communicator, and waits for the stream.
    pub fn close(&self) {
        if let Some(ended) = self.ended.lock().unwrap_or_else(PoisonError::into_inner).take() {
            let _ = ended.recv_timeout(END_TIME);
            // An error means that the context is lost, and with it every kernel.
            let _ = self.stream.synchronize();
        }
    }
}

/// Starts a thread that judges waits until the rank has left, and then ends the communicator.
pub(super) fn watch(lane: &Arc<Lane>) -> Result<()> {
    let Line::Nccl(line) = &lane.line else { return Ok(()) };
    let (shared, spared, lane) = (line.communicator.clone(), line.spared.clone(), Arc::downgrade(lane));
    let Some(communicator) = shared.lock().unwrap_or_else(PoisonError::into_inner).clone() else { return Ok(()) };
    let ended = spawn(move || {
        judge_until_left(&lane, &communicator);
        // A call that holds the lock for this long is blocked in NCCL, and only an abort releases it.
        let start = Instant::now();
        while shared.try_lock().map(|mut shared| shared.take()).is_err() && start.elapsed() < GRACE {
            thread::sleep(WATCH_PERIOD);
        }
        // SAFETY: the rank has left, so no call starts any more.
        unsafe { communicator.end(!spared.load(SeqCst)) }
    })?;
    *line.ended.lock().unwrap_or_else(PoisonError::into_inner) = Some(ended);
    Ok(())
}

fn judge_until_left(lane: &Weak<Lane>, communicator: &Communicator) {
    let (mut stall, mut seen) = (Stall::new(), (0, 0));
    while let Some(lane) = lane.upgrade().filter(|lane| lane.notices.why_left().is_none()) {
        let board = lane.board();
        if std::mem::replace(&mut seen, (board.number, board.phase)) != seen || board.phase == Phase::Idle as u32 {
            stall = Stall::new();
            lane.rest();
        } else {
            let suspect = (board.broken as usize).checked_sub(1);
            // SAFETY: only this thread ends the communicator.
            lane.judge(&mut stall, suspect, suspect.is_some() || unsafe { communicator.check() }.is_err());
        }
        drop(lane);
        thread::sleep(WATCH_PERIOD);
    }
}
