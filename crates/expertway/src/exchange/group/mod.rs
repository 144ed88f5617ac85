//! A rank's membership of a group, from its start to its end.

pub(crate) mod call;
mod connect;
mod gather;
mod guard;
mod identity;
mod nodes;
mod one_sided;
mod shared;
pub(crate) mod sizing;
mod start;

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, mem};

use self::gather::AllGather;
use self::guard::Admission;
use self::shared::Shared;
use super::config::{GroupConfig, check_timeout};
use super::layout::{Control, Progress};
use super::transport::MakeTransport;
use crate::base::{Error, GroupError, Result};
use crate::runtime::{Device, MAX_EXPERTS};

pub use self::identity::machine_name;

/// Ranks that each hold some of a layer's experts. They may be processes or threads.
///
/// Those that can map one another's memory form a node. GPUs of several nodes need NCCL, and their calls need
/// [`Device::with_allocator`].
///
/// Every rank must make the same [`Dispatch`](crate::Dispatch) and [`Combine`](crate::Combine) calls in the same
/// order, from one thread at a time. An error in one of them, even a refused argument, ends the group for all. Dropping
/// the group closes it.
pub struct ExpertGroup(pub(crate) Arc<Shared>);

/// Totals since the group was made, as one rank has seen them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The slots that have named each of this rank's experts.
    pub expert_load: Vec<u64>,
    /// How long this rank has waited for each rank. It is 0 for ranks of other nodes.
    pub wait: Vec<Duration>,
    /// The ranks that this one goes on without.
    pub masked: Vec<usize>,
    /// The ranks of each node.
    pub nodes: Vec<Vec<usize>>,
    /// The bytes of rows that this rank has pulled from other ranks of its node, or pushed to them.
    pub node_bytes: u64,
    /// The bytes that this rank has sent to other nodes.
    pub network_bytes: u64,
}

/// As [`ExpertGroup::new`]. A rank whose `config` is an error only tells the others.
pub fn join_group(
    device: &Device,
    config: Result<GroupConfig>,
    rank: usize,
    all_gather: AllGather<'_>,
    make_transport: MakeTransport<'_>,
) -> Result<ExpertGroup> {
    Ok(ExpertGroup(Arc::new(start::join(device, config, rank, all_gather, make_transport)?)))
}

/// Ends the group, for a call that its caller has found to be wrong.
pub fn refuse(group: &ExpertGroup, reason: &str) {
    group.0.give_up(reason);
}

/// Keeps other threads out during a call that has several exchanges.
pub(crate) fn admit(group: &ExpertGroup) -> Result<Admission<'_>> {
    group.0.guard.admit()
}

impl ExpertGroup {
    /// Joins a group as `rank`. Every rank calls this at once, with a device of the same kind.
    ///
    /// `all_gather` is given the same number of bytes on every rank, and returns those of all ranks, joined in order.
    /// It is called only here.
    pub fn new(
        device: &Device,
        config: GroupConfig,
        rank: usize,
        mut all_gather: impl FnMut(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Self> {
        join_group(device, Ok(config), rank, &mut all_gather, None)
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.0.world.rank as usize
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.0.world.ranks as usize
    }

    /// This rank's experts. Each rank takes `num_experts / ranks`, rounded up, so the last may hold fewer or none.
    pub fn local_experts(&self) -> Range<usize> {
        self.0.world.experts_of(self.rank())
    }

    /// The memory that this rank holds for the exchange.
    pub fn window_bytes(&self) -> usize {
        self.0.window_bytes
    }

    /// How long this rank waits for another.
    pub fn timeout(&self) -> Duration {
        self.0.notifier.status.timeout()
    }

    /// Changes the timeout, also for waits under way and for captured graphs.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        check_timeout(timeout).map(|()| self.0.notifier.status.set_timeout(timeout))
    }

    /// Returns the error that has ended the group, if any. It does not wait: on a GPU, synchronise the stream first.
    pub fn check(&self) -> Result<()> {
        self.0.notifier.check()
    }

    /// Reads the totals, after the work that is queued on `device`. This works after a fault too.
    pub fn statistics(&self, device: &Device) -> Result<Statistics> {
        self.0.check_device(device)?;
        let (state, mut progress, mut load) = (self.0.lock()?, Progress::default(), [0u64; MAX_EXPERTS]);
        let window =
            state.windows.get(self.0.node.rank as usize).ok_or_else(|| Error::Group("the group is closed".into()))?;
        // SAFETY: both values are plain numbers. On the CPU only a holder of the lock writes these parts of a window.
        unsafe {
            window.read(device, offset_of!(Control, progress), &mut progress)?;
            window.read(device, offset_of!(Control, expert_load), &mut load)?;
        }
        let (members, mut wait) = (self.0.plan.members(), vec![Duration::ZERO; self.0.plan.ranks()]);
        members.iter().zip(progress.wait_ns).for_each(|(&rank, ns)| wait[rank] = Duration::from_nanos(ns));
        Ok(Statistics {
            expert_load: load[..self.local_experts().len()].to_vec(),
            wait,
            masked: (0..members.len()).filter(|&peer| progress.masked[peer] != 0).map(|peer| members[peer]).collect(),
            nodes: self.0.plan.nodes.clone(),
            node_bytes: progress.moved_bytes,
            network_bytes: self.0.network.as_ref().map_or(0, |network| network.sent_bytes()),
        })
    }

    /// The same on all ranks, and unlike that of any other group.
    #[doc(hidden)]
    pub fn name(&self) -> u64 {
        self.0.name
    }

    #[doc(hidden)]
    pub fn nodes(&self) -> &[Vec<usize>] {
        &self.0.plan.nodes
    }

    /// Why a node was split, as a clause that ends a message. It is empty if none was.
    #[doc(hidden)]
    pub fn why_split(&self) -> &str {
        &self.0.why_split
    }

    /// Whether this rank's node spans machines, whose ranks have no socket to tell one another that they have left.
    #[doc(hidden)]
    pub fn uses_fabric(&self) -> Result<bool> {
        let state = self.0.lock()?;
        Ok(state.windows.get(self.0.node.rank as usize).is_some_and(|window| !window.fabric_handle().is_empty()))
    }

    /// The ranks of this node that are known to have left.
    #[doc(hidden)]
    pub fn departed(&self) -> Vec<usize> {
        let is_gone = |peer| self.0.notifier.status.gone(peer).load(Ordering::Acquire) != 0;
        self.0.plan.members().iter().enumerate().filter_map(|(peer, &rank)| is_gone(peer).then_some(rank)).collect()
    }

    /// Learns that `rank` has left this node. Only a wait for that rank then fails, or masks it.
    #[doc(hidden)]
    pub fn notify_departure(&self, rank: usize, reason: GroupError) -> Result<()> {
        self.0.notify_departure(rank, reason)
    }

    /// Across nodes: the group's name, whether the network keeps this rank waiting, and whether it has closed with
    /// nothing under way.
    #[doc(hidden)]
    pub fn network(&self) -> Option<(u64, bool, bool)> {
        self.0.network.as_ref().map(|network| (self.0.name, network.is_stalled(), network.is_orderly()))
    }

    /// Keeps other threads out until the matching [`exit`](Self::exit). If one is inside already, the group ends.
    #[doc(hidden)]
    pub fn enter(&self) -> Result<()> {
        self.0.guard.enter().inspect_err(|error| self.0.give_up(error))
    }

    #[doc(hidden)]
    pub fn exit(&self) {
        self.0.guard.exit();
    }

    /// Leaves the group, for the reason that a rank of another node has given.
    #[doc(hidden)]
    pub fn notify_failure(&self, reason: GroupError) {
        self.0.notifier.leave(reason);
    }

    /// Lets this rank's queued exchanges finish, then leaves the group and frees its window. It does not wait for
    /// other ranks to close. Graphs that captured the group must not be replayed afterwards.
    pub fn close(&self) {
        if self.0.is_inherited() {
            return;
        }
        let rank = self.0.plan.rank;
        let leave = || self.0.notifier.leave(GroupError::new(rank, format!("rank {rank} has closed the group")));
        let idle = self.0.try_lock();
        if idle.is_none() {
            // This ends the wait of the call that holds the lock.
            leave();
        }
        // A signal handler cannot wait for the call that it has interrupted, so the window then lives until the drop.
        let Some(mut state) = idle.or_else(|| self.0.lock().ok()).filter(|state| !state.windows.is_empty()) else {
            return;
        };
        let stream_order = state.stream_order.take();
        // An error means that the context is lost, and with it every kernel.
        let _ = stream_order.as_ref().map(|stream_order| stream_order.finish(&self.0.notifier));
        if self.0.notifier.check().is_ok() && state.in_flight.is_empty() {
            self.0.network.iter().for_each(|network| network.prepare_to_close());
        }
        leave();
        let _ = stream_order.map(|stream_order| stream_order.gpu.synchronize());
        self.0.network.iter().for_each(|network| network.close());
        if let Some(watcher) = state.watcher.take() {
            let _ = watcher.join();
        }
        state.windows.clear();
    }
}

impl Drop for ExpertGroup {
    fn drop(&mut self) {
        // A forked child must touch neither its parent's sockets nor the driver, so it never frees the state.
        if self.0.is_inherited() { mem::forget(self.0.clone()) } else { self.close() }
    }
}

impl fmt::Debug for ExpertGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, ranks) = (self.rank(), self.ranks());
        f.debug_struct("ExpertGroup")
            .field("rank", &rank)
            .field("ranks", &ranks)
            .field("config", &self.0.config)
            .finish()
    }
}
