//! Carries a rank's transfers beside its own work, and gives up on peers that are late or lost.

use std::{
    ptr::with_exposed_provenance_mut,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread,
    time::{Duration, Instant},
};

use expertway_jit::{Communicator, DeviceBuffer, Event, Transfer};

use super::{
    kernels::NetworkKernel,
    layout::{Board, Greeting, Phase, Relay},
    plan::Plan,
};
use crate::{
    base::error::{Error, Result},
    exchange::{
        fault::{Cause, late, rank_names},
        intranode::{notifier::Notices, status::HostMemory},
        layout::{Fault, GRACE, Operands, Step},
        transport::{Line, Mark, swaps},
        waiter::{Waiter, call_out},
    },
    runtime::device::{Device, Owner, Target},
};

/// After this long, a wait is worth asking whether some rank has left.
const STALL: Duration = Duration::from_millis(50);
const WATCH_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Books {
    batches: u64,
    /// Of the exchange that is being sent.
    bytes: u64,
    /// On the CPU, greetings that are under way: their batch, and what reads them.
    unread: Option<(u64, Step, Relay)>,
    /// The memory of exchanges that have failed, which a transfer may still be writing.
    orphans: Vec<Owner>,
}

pub(crate) struct Lane {
    pub plan: Arc<Plan>,
    notices: Arc<Notices>,
    line: Line,
    pub(super) relay: Relay,
    _tables: (Vec<u32>, Option<DeviceBuffer>),
    board: HostMemory,
    books: Mutex<Books>,
    stalled: AtomicBool,
    /// Whether the rank is closing with nothing under way.
    orderly: Arc<AtomicBool>,
}

/// A wait for the network that has seen no progress.
struct Stall {
    since: Instant,
    broken_since: Option<Instant>,
}

impl Stall {
    pub fn new() -> Self {
        Self { since: Instant::now(), broken_since: None }
    }
}

impl Lane {
    /// `failed` is the address of that word of this rank's control block.
    pub fn new(device: &Device, plan: Arc<Plan>, notices: Arc<Notices>, failed: u64, line: Line) -> Result<Self> {
        let first_members = plan.nodes.iter().scan(0, |end, node| {
            *end += node.len();
            Some(*end)
        });
        let lists = [plan.nodes.concat(), [0].into_iter().chain(first_members).collect(), plan.peers.clone()];
        let tables: Vec<u32> =
            plan.seats.concat().into_iter().chain(lists.concat().iter().map(|&n| n as u32)).collect();
        let on_gpu = if let Line::Nccl(line) = &line { Some(line.upload(&tables)?) } else { None };
        let seats = on_gpu.as_ref().map_or(tables.as_ptr().expose_provenance() as u64, DeviceBuffer::address);
        let (ranks, nodes) = (plan.ranks() as u64, plan.nodes.len() as u64);
        let board = HostMemory::new(device, size_of::<Board>() + 2 * plan.peers.len() * size_of::<Greeting>())?;
        let relay = Relay {
            seats,
            members: seats + 4 * 3 * ranks,
            first_member: seats + 4 * 4 * ranks,
            peers: seats + 4 * (4 * ranks + nodes + 1),
            board: board.address() as u64,
            failed,
            gone: notices.panel.gone(plan.index()).as_ptr().expose_provenance() as u64,
            nodes: nodes as u32,
            peer_count: plan.peers.len() as u32,
            ..Relay::default()
        };
        let (books, stalled, orderly) = Default::default();
        Ok(Self { plan, notices, line, relay, _tables: (tables, on_gpu), board, books, stalled, orderly })
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn board(&self) -> Board {
        // SAFETY: the memory starts with a board, whose fields are each written whole.
        unsafe { with_exposed_provenance_mut::<Board>(self.board.address()).read_volatile() }
    }

    /// All that this rank has sent to other nodes, in exchanges that have ended.
    pub fn sent_bytes(&self) -> u64 {
        self.board().sent_bytes
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled.load(Relaxed)
    }

    pub fn is_orderly(&self) -> bool {
        self.orderly.load(SeqCst)
    }

    fn greeting_address(&self, peer: usize, sends: bool) -> usize {
        let index =
            self.plan.peers.partition_point(|&other| other < peer) + if sends { 0 } else { self.plan.peers.len() };
        self.board.address() + size_of::<Board>() + index * size_of::<Greeting>()
    }

    /// The last one to or from `peer`.
    pub(super) fn greeting(&self, peer: usize, sends: bool) -> Greeting {
        // SAFETY: each peer has a place for both, which holds plain numbers.
        unsafe { with_exposed_provenance_mut::<Greeting>(self.greeting_address(peer, sends)).read_volatile() }
    }

    /// The present end of the work that is queued on a GPU.
    pub(super) fn note(&self, device: &Device) -> Result<Option<Event>> {
        let Target::Cuda(cuda) = &device.0 else { return Ok(None) };
        let event = Event::untimed(cuda.gpu())?;
        // SAFETY: a device's stream is live whenever it is used.
        unsafe { event.record_on(cuda.stream) }?;
        Ok(Some(event))
    }

    /// Makes later transfers wait for what has been noted.
    pub(super) fn follow(&self, noted: Option<&Event>) -> Result<()> {
        match (&self.line, noted) {
            (Line::Nccl(line), Some(event)) => line.follow(event),
            _ => Ok(()),
        }
    }

    /// Starts transfers. One to this rank itself is followed by its other end.
    ///
    /// # Safety
    /// Their memory is valid until they have ended, or until this lane has been closed.
    pub(super) unsafe fn transfer(&self, transfers: &[Transfer]) -> Result<()> {
        // The communicator ends once the rank has left.
        self.notices.check()?;
        let some = transfers.iter().copied().filter(|transfer| transfer.bytes > 0);
        let (own, others): (Vec<_>, Vec<_>) = some.partition(|transfer| transfer.peer == self.plan.rank);
        let mut books = self.books();
        books.bytes += others.iter().filter(|transfer| transfer.sends).map(|sent| sent.bytes as u64).sum::<u64>();
        books.batches += 1;
        drop(books);
        let copies = own.chunks_exact(2).map(|ends| (ends[0].address, ends[1].address, ends[0].bytes));
        // SAFETY: the caller's promise.
        unsafe {
            match &self.line {
                Line::Nccl(line) => line.transfer(copies, &others).or_else(|error| self.explain(error)),
                Line::Wire(wire) => {
                    let at = with_exposed_provenance_mut::<u8>;
                    copies.for_each(|(from, to, bytes)| at(to).copy_from_nonoverlapping(at(from), bytes));
                    call_out(|| wire.start(&others))
                }
            }
        }
    }

    /// NCCL refuses calls once a connection has broken. The watchdog soon knows more.
    fn explain(&self, error: Error) -> Result<()> {
        let (mut waiter, mut waited) = (Waiter::new(), Some(Duration::ZERO));
        while let Some(so_far) = waited.filter(|&waited| waited < 2 * GRACE) {
            self.notices.check()?;
            waited = waiter.pause(so_far);
        }
        Err(Error::Group(error.to_string()))
    }

    /// Swaps greetings with every peer.
    ///
    /// # Safety
    /// The step's tables are valid until that has ended, or this rank has left.
    pub(super) unsafe fn greet(&self, device: &Device, step: &Step, relay: &Relay) -> Result<()> {
        let earlier = self.books().unread.as_ref().map(|&(batches, ..)| Mark::Batches(batches));
        earlier.map_or(Ok(()), |earlier| self.join(device, &earlier))?;
        let side = if let Line::Nccl(line) = &self.line { line.device(device) } else { device.clone() };
        // SAFETY: the caller's promise. Greetings take turns on the board.
        unsafe {
            NetworkKernel::WriteGreetings.run(&side, step, &Operands::none(), relay)?;
            self.transfer(&swaps(self.plan.others(), size_of::<Greeting>(), |peer, sends| {
                self.greeting_address(peer, sends)
            }))?;
            let mut books = self.books();
            let relay = Relay { bytes: std::mem::take(&mut books.bytes), ..*relay };
            match self.line {
                Line::Nccl(_) => NetworkKernel::ReadGreetings.run(&side, step, &Operands::none(), &relay)?,
                Line::Wire(_) => books.unread = Some((books.batches, *step, relay)),
            }
        }
        Ok(())
    }

    /// The end of the transfers that have been started.
    pub(super) fn mark(&self) -> Result<Mark> {
        match &self.line {
            Line::Nccl(line) => line.mark().map(Mark::Event),
            Line::Wire(_) => Ok(Mark::Batches(self.books().batches)),
        }
    }

    /// Makes `device` wait for a mark.
    pub(super) fn join(&self, device: &Device, mark: &Mark) -> Result<()> {
        match (mark, &device.0) {
            // SAFETY: a device's stream is live whenever it is used.
            (Mark::Event(event), Target::Cuda(cuda)) => Ok(unsafe { event.hold_back(cuda.stream) }?),
            _ => self.wait(mark),
        }
    }

    /// Makes the host wait for it.
    pub(super) fn wait(&self, mark: &Mark) -> Result<()> {
        match (mark, &self.line) {
            (Mark::Event(event), _) => self.notices.wait_for(event)?,
            (&Mark::Batches(batches), Line::Wire(wire)) => {
                let (mut waiter, mut stall, mut last) = (Waiter::new(), Stall::new(), None);
                while let Some((peer, broken)) = call_out(|| wire.wait(batches))? {
                    if last.replace(peer).is_some_and(|last| last != peer)
                        && self.board().phase != Phase::Greeting as u32
                    {
                        stall = Stall::new();
                    }
                    self.judge(&mut stall, Some(peer), broken);
                    if waiter.pause(Duration::ZERO).is_none() {
                        self.notices.fail(&Fault::new(Cause::Interrupted, []));
                    }
                    self.notices.check()?;
                }
                self.rest();
                let unread = self.books().unread.take_if(|(needed, ..)| *needed <= batches);
                if let Some((_, step, relay)) = unread {
                    // SAFETY: it reads only the board, whose greetings have arrived.
                    unsafe { NetworkKernel::ReadGreetings.run(&Device::cpu(), &step, &Operands::none(), &relay) }?;
                }
            }
            _ => {}
        }
        self.notices.check()
    }

    /// On a GPU, starts the watchdog that checks the deadlines of waits until this rank has left.
    pub fn watch(self: &Arc<Self>) -> Result<()> {
        let (Line::Nccl(line), lane) = (&self.line, Arc::downgrade(self)) else { return Ok(()) };
        // SAFETY: the loop ends once the rank has left, and no call starts after that.
        unsafe { line.watch(self.orderly.clone(), move |communicator| judge_until_left(&lane, communicator)) }
    }

    fn rest(&self) {
        self.stalled.store(false, Relaxed);
    }

    /// Leaves the group if a wait has lasted too long.
    ///
    /// Only an opening greeting is late because of its own sender. Every other wait, and a broken connection, allows some
    /// time for news from a rank that is nearer to the cause.
    fn judge(&self, stall: &mut Stall, suspect: Option<usize>, broken: bool) {
        let (board, timeout, waited) = (self.board(), self.notices.panel.timeout(), stall.since.elapsed());
        self.stalled.store(broken || waited >= STALL, Relaxed);
        let is_lost = broken && stall.broken_since.get_or_insert_with(Instant::now).elapsed() >= GRACE;
        let opening = board.phase == Phase::Greeting as u32;
        if !is_lost && waited < timeout + if opening { Duration::ZERO } else { GRACE } {
            return;
        }
        let is_silent = |&peer: &usize| self.greeting(peer, false).header.number != board.number;
        let mut blamed: Vec<usize> = self.plan.others().filter(is_silent).collect();
        if let Some(suspect) = suspect.filter(|_| broken || !opening || blamed.is_empty()) {
            blamed = vec![suspect];
        }
        let names = if blamed.is_empty() { rank_names(self.plan.others(), " or ") } else { rank_names(blamed, ", ") };
        self.notices.leave(match broken {
            true => format!("rank {} has lost its connection to {names}", self.plan.rank),
            false => late(&names, timeout),
        });
    }

    pub(super) fn adopt(&self, orphans: Vec<Owner>) {
        self.books().orphans.extend(orphans);
    }

    /// Says that all has been sent and received, so that leaving need not cut off what is still on its way.
    pub fn prepare_to_close(&self) {
        self.orderly.store(true, SeqCst);
    }

    /// Comes after the rank has left.
    pub fn close(&self) {
        match &self.line {
            Line::Nccl(line) => line.close(),
            Line::Wire(wire) => wire.close(),
        }
        self.books().orphans.clear();
    }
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
