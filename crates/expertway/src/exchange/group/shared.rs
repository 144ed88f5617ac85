//! The state of a rank's group, which its exchanges in flight keep alive.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::JoinHandle;
use std::{fmt, process};

use super::guard::ThreadGuard;
use crate::base::{Error, GroupError, Result, require};
use crate::exchange::config::GroupConfig;
use crate::exchange::internode::{Network, Plan};
use crate::exchange::intranode::cuda::StreamOrder;
use crate::exchange::intranode::notifier::FailureNotifier;
use crate::exchange::intranode::window::Window;
use crate::exchange::layout::Comm;
use crate::exchange::waiter::is_interrupting;
use crate::runtime::Device;

/// What a group has in common with its exchanges in flight.
pub(crate) struct Shared {
    /// Identifies the routes that this group accepts.
    pub id: u64,
    /// The same on all ranks, and unlike that of any other group.
    pub name: u64,
    pub config: GroupConfig,
    /// This rank's node, and the whole group.
    pub node: Comm,
    pub world: Comm,
    pub plan: Arc<Plan>,
    /// Whether rows cross a link, real or paced. They do not where all ranks share one GPU.
    pub has_link: bool,
    /// `None` in a group of one node.
    pub network: Option<Arc<Network>>,
    pub notifier: Arc<FailureNotifier>,
    pub guard: ThreadGuard,
    pub(super) home: Device,
    pub(super) process: u32,
    pub(super) window_bytes: usize,
    /// Why a node was split, as a clause that ends a message. It is empty if none was.
    pub(super) why_split: String,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    /// The exchanges that have been sent and not yet received, oldest first: each one's ticket, and whether it must
    /// finish before another is sent.
    pub(super) in_flight: VecDeque<(u64, bool)>,
    pub(super) tickets: u64,
    /// `None` on the CPU.
    pub stream_order: Option<StreamOrder>,
    /// Empty once the group is closed.
    pub windows: Vec<Arc<Window>>,
    pub(super) watcher: Option<JoinHandle<()>>,
}

impl Shared {
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(state)) => Some(state.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, State>> {
        if is_interrupting() {
            let busy =
                || Error::Group("a signal handler can only close a group that is in the middle of a call".into());
            return self.try_lock().ok_or_else(busy);
        }
        Ok(self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.process != process::id()
    }

    pub fn check_device(&self, device: &Device) -> Result<()> {
        require!(
            !self.is_inherited(),
            "the group belongs to the process that this one was forked from; make a new one"
        );
        require!(
            self.home.is_on(device),
            "the call is on {device:?}, but must be on the device that the group was made with"
        );
        Ok(())
    }

    pub fn require_one_node(&self, what: &str) -> Result<()> {
        let (nodes, why_split) = (self.plan.nodes.len(), &self.why_split);
        require!(self.network.is_none(), "{what} stays within a node, but the ranks form {nodes}{why_split}");
        Ok(())
    }

    /// Records that `rank` has left, as its socket would. The first reason stands.
    pub(super) fn notify_departure(&self, rank: usize, reason: GroupError) -> Result<()> {
        let members = self.plan.members();
        let Some(peer) = members.iter().position(|&member| member == rank && rank != self.plan.rank) else {
            return Err(Error::Value(format!(
                "`rank` is {rank}, but must be another of the node's ranks, {members:?}"
            )));
        };
        self.notifier.mark_gone(peer, reason);
        Ok(())
    }

    /// Leaves the group, so that no rank waits for a call that will not come.
    pub fn give_up(&self, reason: impl fmt::Display) {
        if !self.is_inherited() && self.notifier.check().is_ok() {
            let rank = self.plan.rank;
            self.notifier.leave(GroupError::new(rank, format!("rank {rank} has left the group: {reason}")));
        }
    }
}
