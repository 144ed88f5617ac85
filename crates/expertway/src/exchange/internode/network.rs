//! A rank's connection to other nodes: runs handshakes and transfers on the transport, and enforces their deadlines.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use expertway_jit::{DeviceBuffer, Event};

use super::kernels::NetworkKernel;
use super::layout::{Handshake, NetworkContext, NetworkState, NetworkStatus};
use super::plan::Plan;
use crate::base::{Error, GroupError, Result};
use crate::exchange::fault::{Cause, late, rank_names};
use crate::exchange::intranode::notifier::FailureNotifier;
use crate::exchange::intranode::status::HostMemory;
use crate::exchange::layout::{Fault, GRACE, Operands, Step};
use crate::exchange::transport::{AnyTransport, Chunk, GpuTransport, Mark, swaps};
use crate::exchange::waiter::{Waiter, call_out};
use crate::runtime::{Device, Owner, Target};

/// After this long, a wait counts as stalled, and the front checks whether some rank has left.
const STALL: Duration = Duration::from_millis(50);
const WATCH_PERIOD: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Traffic {
    batches: u64,
    /// The bytes of the exchange that is being sent.
    bytes: u64,
    /// On the CPU, the handshakes that are under way: their batch, and the arguments to read them with.
    unread: Option<(u64, Step, NetworkContext)>,
    /// The memory of exchanges that have failed, which a transfer may still be writing.
    orphans: Vec<Owner>,
}

pub(crate) struct Network {
    pub plan: Arc<Plan>,
    notifier: Arc<FailureNotifier>,
    transport: AnyTransport,
    pub(super) context: NetworkContext,
    _tables: (Vec<u32>, Option<DeviceBuffer>),
    status: HostMemory,
    traffic: Mutex<Traffic>,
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

impl Network {
    /// `failed` is the address of `Control::failed` in this rank's window.
    pub fn new(
        device: &Device,
        plan: Arc<Plan>,
        notifier: Arc<FailureNotifier>,
        failed: u64,
        transport: AnyTransport,
    ) -> Result<Self> {
        let first_members = plan.nodes.iter().scan(0, |end, node| {
            *end += node.len();
            Some(*end)
        });
        let lists = [plan.nodes.concat(), [0].into_iter().chain(first_members).collect(), plan.peers.clone()];
        let tables: Vec<u32> =
            plan.locations.concat().into_iter().chain(lists.concat().iter().map(|&n| n as u32)).collect();
        let on_gpu =
            if let AnyTransport::Gpu(transport) = &transport { Some(transport.upload(&tables)?) } else { None };
        let locations = on_gpu.as_ref().map_or(tables.as_ptr().expose_provenance() as u64, DeviceBuffer::address);
        let (ranks, nodes) = (plan.ranks() as u64, plan.nodes.len() as u64);
        let status =
            HostMemory::new(device, size_of::<NetworkStatus>() + 2 * plan.peers.len() * size_of::<Handshake>())?;
        let context = NetworkContext {
            locations,
            members: locations + 4 * 3 * ranks,
            first_member: locations + 4 * 4 * ranks,
            peers: locations + 4 * (4 * ranks + nodes + 1),
            status: status.address() as u64,
            failed,
            gone: notifier.status.gone(plan.index()).as_ptr().expose_provenance() as u64,
            nodes: nodes as u32,
            peer_count: plan.peers.len() as u32,
            ..NetworkContext::default()
        };
        let (traffic, stalled, orderly) = Default::default();
        Ok(Self { plan, notifier, transport, context, _tables: (tables, on_gpu), status, traffic, stalled, orderly })
    }

    fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn status(&self) -> NetworkStatus {
        // SAFETY: the memory starts with a status block, whose fields are each written whole.
        unsafe { with_exposed_provenance_mut::<NetworkStatus>(self.status.address()).read_volatile() }
    }

    /// The bytes that this rank has sent to other nodes, in exchanges that have ended.
    pub fn sent_bytes(&self) -> u64 {
        self.transport.real_bytes().unwrap_or_else(|| self.status().sent_bytes)
    }

    /// Whether the padding of a send buffer crosses the network.
    pub(super) fn sends_padding(&self) -> bool {
        self.transport.real_bytes().is_none()
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled.load(Relaxed)
    }

    pub fn is_orderly(&self) -> bool {
        self.orderly.load(SeqCst)
    }

    fn handshake_address(&self, peer: usize, sends: bool) -> usize {
        let index =
            self.plan.peers.partition_point(|&other| other < peer) + if sends { 0 } else { self.plan.peers.len() };
        self.status.address() + size_of::<NetworkStatus>() + index * size_of::<Handshake>()
    }

    /// The last handshake to or from `peer`.
    pub(super) fn handshake(&self, peer: usize, sends: bool) -> Handshake {
        // SAFETY: the status block has both handshakes for each peer, and they are plain numbers.
        unsafe { with_exposed_provenance_mut::<Handshake>(self.handshake_address(peer, sends)).read_volatile() }
    }

    /// On a GPU, records an event after the work that is queued.
    pub(super) fn record(&self, device: &Device) -> Result<Option<Event>> {
        let Target::Cuda(cuda) = &device.0 else { return Ok(None) };
        let event = Event::untimed(cuda.gpu())?;
        // SAFETY: a device's stream is live whenever it is used.
        unsafe { event.record_on(cuda.stream) }?;
        Ok(Some(event))
    }

    /// Makes later transfers wait for the event `after`.
    pub(super) fn follow(&self, after: Option<&Event>) -> Result<()> {
        match (&self.transport, after) {
            (AnyTransport::Gpu(transport), Some(event)) => transport.follow(event),
            _ => Ok(()),
        }
    }

    /// Starts transfers. A send from this rank to itself must be followed by its receive.
    ///
    /// # Safety
    /// Their memory is valid until they have ended, or until the network has been closed.
    pub(super) unsafe fn transfer(&self, transfers: &[Chunk]) -> Result<()> {
        // The transport ends once the rank has left.
        self.notifier.check()?;
        let some = transfers.iter().copied().filter(|transfer| transfer.bytes > 0);
        let (own, others): (Vec<_>, Vec<_>) = some.partition(|transfer| transfer.peer == self.plan.rank);
        let mut traffic = self.traffic();
        traffic.bytes += others.iter().filter(|transfer| transfer.sends).map(|sent| sent.bytes as u64).sum::<u64>();
        traffic.batches += 1;
        drop(traffic);
        let copies = own.chunks_exact(2).map(|ends| (ends[0].address, ends[1].address, ends[0].bytes));
        // SAFETY: the caller's promise.
        unsafe {
            match &self.transport {
                AnyTransport::Gpu(transport) => transport.deliver(copies, &others).or_else(|error| self.explain(error)),
                AnyTransport::Host(host) => {
                    let at = with_exposed_provenance_mut::<u8>;
                    copies.for_each(|(from, to, bytes)| at(to).copy_from_nonoverlapping(at(from), bytes));
                    call_out(|| host.start(&others))
                }
            }
        }
    }

    /// NCCL refuses calls once a connection has broken. This gives the watchdog a moment to find the cause.
    fn explain(&self, error: Error) -> Result<()> {
        let (mut waiter, mut waited) = (Waiter::new(), Some(Duration::ZERO));
        while let Some(so_far) = waited.filter(|&waited| waited < 2 * GRACE) {
            self.notifier.check()?;
            waited = waiter.pause(so_far);
        }
        Err(Error::Group(error.to_string().into()))
    }

    /// Swaps handshakes with every peer.
    ///
    /// # Safety
    /// The step's tables are valid until that has ended, or this rank has left.
    pub(super) unsafe fn shake_hands(&self, device: &Device, step: &Step, context: &NetworkContext) -> Result<()> {
        let earlier = self.traffic().unread.as_ref().map(|&(batches, ..)| Mark::Batches(batches));
        earlier.map_or(Ok(()), |earlier| self.join(device, &earlier))?;
        let side =
            if let AnyTransport::Gpu(transport) = &self.transport { transport.device(device) } else { device.clone() };
        // SAFETY: the caller's promise. Only one handshake at a time uses the status block.
        unsafe {
            NetworkKernel::WriteHandshakes.run(&side, step, &Operands::default(), context)?;
            self.transfer(&swaps(self.plan.others(), size_of::<Handshake>(), |peer, sends| {
                self.handshake_address(peer, sends)
            }))?;
            let mut traffic = self.traffic();
            let context = NetworkContext { bytes: std::mem::take(&mut traffic.bytes), ..*context };
            match self.transport {
                AnyTransport::Gpu(_) => {
                    NetworkKernel::ReadHandshakes.run(&side, step, &Operands::default(), &context)?
                }
                AnyTransport::Host(_) => traffic.unread = Some((traffic.batches, *step, context)),
            }
        }
        Ok(())
    }

    /// The end of the transfers that have been started.
    pub(super) fn mark(&self) -> Result<Mark> {
        match &self.transport {
            AnyTransport::Gpu(transport) => transport.mark().map(Mark::Event),
            AnyTransport::Host(_) => Ok(Mark::Batches(self.traffic().batches)),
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

    /// Makes the host wait for a mark.
    pub(super) fn wait(&self, mark: &Mark) -> Result<()> {
        match (mark, &self.transport) {
            (Mark::Event(event), _) => self.notifier.wait_for(event)?,
            (&Mark::Batches(batches), AnyTransport::Host(host)) => {
                let (mut waiter, mut stall, mut last) = (Waiter::new(), Stall::new(), None);
                while let Some((peer, broken)) = call_out(|| host.wait(batches))? {
                    if last.replace(peer).is_some_and(|last| last != peer)
                        && self.status().state != NetworkState::Handshake as u32
                    {
                        stall = Stall::new();
                    }
                    self.check_deadline(&mut stall, Some(peer), broken);
                    if waiter.pause(Duration::ZERO).is_none() {
                        self.notifier.fail(&Fault::new(Cause::Interrupted, []));
                    }
                    self.notifier.check()?;
                }
                self.stalled.store(false, Relaxed);
                let unread = self.traffic().unread.take_if(|(needed, ..)| *needed <= batches);
                if let Some((_, step, context)) = unread {
                    // SAFETY: it reads only the status block, whose handshakes have arrived.
                    unsafe {
                        NetworkKernel::ReadHandshakes.run(&Device::cpu(), &step, &Operands::default(), &context)
                    }?;
                }
            }
            _ => {}
        }
        self.notifier.check()
    }

    /// On a GPU, starts the watchdog that checks the deadlines of waits until this rank has left.
    pub fn watch(self: &Arc<Self>) -> Result<()> {
        let (AnyTransport::Gpu(transport), network) = (&self.transport, Arc::downgrade(self)) else { return Ok(()) };
        transport.watch(self.orderly.clone(), move |transport| watch_until_left(&network, transport))
    }

    /// Leaves the group if a wait has lasted too long.
    ///
    /// A late handshake is its sender's fault. Later waits and broken connections may be caused by a third rank, so
    /// they get extra time for its failure notification to arrive.
    fn check_deadline(&self, stall: &mut Stall, suspect: Option<usize>, broken: bool) {
        let (status, timeout, waited) = (self.status(), self.notifier.status.timeout(), stall.since.elapsed());
        self.stalled.store(broken || waited >= STALL, Relaxed);
        let is_lost = broken && stall.broken_since.get_or_insert_with(Instant::now).elapsed() >= GRACE;
        let opening = status.state == NetworkState::Handshake as u32;
        if !is_lost && waited < timeout + if opening { Duration::ZERO } else { GRACE } {
            return;
        }
        let is_silent = |&peer: &usize| self.handshake(peer, false).header.number != status.number;
        let mut blamed: Vec<usize> = self.plan.others().filter(is_silent).collect();
        if let Some(suspect) = suspect.filter(|_| broken || !opening || blamed.is_empty()) {
            blamed = vec![suspect];
        }
        let blamed = if blamed.is_empty() { self.plan.others().collect() } else { blamed };
        // One missing rank can hold up the handshakes of the others, so of several suspects none is known to be at fault.
        let (failed_rank, names) = ((blamed.len() == 1).then(|| blamed[0]), rank_names(blamed, " or "));
        let lost = format!("rank {} has lost its connection to {names}", self.plan.rank);
        self.notifier.leave(GroupError::new(failed_rank, if broken { lost } else { late(&names, timeout) }));
    }

    pub(super) fn keep_alive(&self, orphans: Vec<Owner>) {
        self.traffic().orphans.extend(orphans);
    }

    /// Says that all has been sent and received, so that leaving need not cut off what is still on its way.
    pub fn prepare_to_close(&self) {
        self.orderly.store(true, SeqCst);
    }

    /// Call this after the rank has left.
    pub fn close(&self) {
        match &self.transport {
            AnyTransport::Gpu(transport) => transport.close(),
            AnyTransport::Host(host) => host.close(),
        }
        self.traffic().orphans.clear();
    }
}

fn watch_until_left(network: &Weak<Network>, transport: &dyn GpuTransport) {
    let (mut stall, mut seen) = (Stall::new(), (0, 0));
    while let Some(network) = network.upgrade().filter(|network| network.notifier.why_left().is_none()) {
        let status = network.status();
        if std::mem::replace(&mut seen, (status.number, status.state)) != seen
            || status.state == NetworkState::Idle as u32
        {
            stall = Stall::new();
            network.stalled.store(false, Relaxed);
        } else {
            let suspect = (status.broken as usize).checked_sub(1);
            network.check_deadline(&mut stall, suspect, suspect.is_some() || transport.is_broken());
        }
        drop(network);
        thread::sleep(WATCH_PERIOD);
    }
}
