//! Failure notification: tells the ranks of a node that one has left, and why, so that none waits out its timeout.
//!
//! It reaches only the ranks of this machine. Those that share a node through an NVLink fabric are told by the
//! PyTorch front. In a Rust program they wait until their deadline, and then name the rank that they were waiting for.

use std::io::{ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use expertway_jit::Event;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SendFlags, send};

use super::status::StatusMemory;
use crate::base::{Error, GroupError, Result};
use crate::exchange::fault::Cause;
use crate::exchange::layout::{Fault, MAX_NODE_RANKS};
use crate::exchange::waiter::Waiter;

/// How soon a kernel's fault is passed on.
const WATCH_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const MAX_REASON_BYTES: usize = 2000;

/// A connection to another rank.
pub(crate) enum Link {
    Thread(Weak<FailureNotifier>),
    /// The rank, its socket, and a file that is readable once it has ended. A child of the process can keep the socket
    /// open after that.
    Process(usize, UnixStream, Option<OwnedFd>),
}

pub(crate) struct FailureNotifier {
    pub status: StatusMemory,
    /// This rank's index in `members`, which lists the group's numbers for the ranks of this node.
    rank: usize,
    members: Vec<usize>,
    /// Why each rank has left, this one included.
    reasons: [OnceLock<GroupError>; MAX_NODE_RANKS],
    /// The text lately received from each rank. A NUL ends the reason for a refusal. The rest is why it has left.
    inbox: [Mutex<Vec<u8>>; MAX_NODE_RANKS],
    links: OnceLock<Vec<Link>>,
}

impl FailureNotifier {
    pub fn new(rank: usize, members: Vec<usize>, status: StatusMemory) -> Self {
        let (reasons, inbox) =
            ([const { OnceLock::new() }; MAX_NODE_RANKS], [const { Mutex::new(Vec::new()) }; MAX_NODE_RANKS]);
        Self { status, rank, members, reasons, inbox, links: OnceLock::new() }
    }

    /// Starts a thread that watches the links and the status block until this rank leaves.
    pub fn watch(self: &Arc<Self>, links: Vec<Link>) -> Result<thread::JoinHandle<()>> {
        self.links.get_or_init(|| links);
        let notifier = self.clone();
        let watcher = thread::Builder::new().name("expertway-watch".into()).spawn(move || notifier.listen());
        watcher.map_err(|error| Error::Group(format!("cannot start a thread to watch the other ranks: {error}").into()))
    }

    fn links(&self) -> &[Link] {
        self.links.get().map_or(&[], Vec::as_slice)
    }

    fn listen(&self) {
        while self.why_left().is_none() {
            let mut live = Vec::new();
            for link in self.links() {
                if let Link::Process(peer, socket, end) = link
                    && self.reasons[*peer].get().is_none()
                {
                    let files = [socket.as_fd()].into_iter().chain(end.as_ref().map(AsFd::as_fd));
                    live.extend(files.map(|file| (*peer, socket, file)));
                }
            }
            let mut polled: Vec<_> = live.iter().map(|(.., file)| PollFd::new(file, PollFlags::IN)).collect();
            // A signal only ends this round early.
            let _ = poll(&mut polled, Some(&WATCH_PERIOD));
            for (&(peer, socket, file), _) in live.iter().zip(&polled).filter(|(_, fd)| !fd.revents().is_empty()) {
                if self.read_from(peer, socket) || file.as_raw_fd() != socket.as_raw_fd() {
                    let rank = self.members[peer];
                    let ended = || GroupError::new(rank, format!("the process of rank {rank} has ended"));
                    self.mark_gone(peer, self.message(peer, 0).and_then(decode).unwrap_or_else(ended));
                }
            }
        }
    }

    /// The text received from `peer`, without the refusals before its last.
    fn inbox(&self, peer: usize) -> MutexGuard<'_, Vec<u8>> {
        let mut inbox = self.inbox[peer].lock().unwrap_or_else(PoisonError::into_inner);
        let old = inbox.rsplitn(3, |&byte| byte == 0).nth(2).map_or(0, |old| old.len() + 1);
        inbox.drain(..old);
        inbox
    }

    /// Reads what has arrived, and returns whether the socket has closed.
    fn read_from(&self, peer: usize, mut socket: &UnixStream) -> bool {
        let _ = socket.set_nonblocking(true);
        !socket.read_to_end(&mut self.inbox(peer)).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// A message from `peer`. `age` counts back from the last.
    fn message(&self, peer: usize, age: usize) -> Option<String> {
        let inbox = self.inbox(peer);
        let text = inbox.rsplit(|&byte| byte == 0).nth(age).filter(|text| !text.is_empty())?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    /// Tells every rank why this one refuses a call, in case they do not refuse it too.
    pub fn explain_refusal(&self, reason: &str) {
        let text = [encode(reason), vec![0]].concat();
        self.inbox(self.rank).extend(&text);
        for link in self.links() {
            match link {
                Link::Thread(peer) => peer.upgrade().into_iter().for_each(|peer| peer.inbox(self.rank).extend(&text)),
                Link::Process(_, socket, _) => send_text(socket, &text),
            }
        }
    }

    fn why_refused(&self, rank: usize) -> String {
        for link in self.links() {
            if let Link::Process(peer, socket, _) = link
                && *peer == rank
            {
                self.read_from(rank, socket);
            }
        }
        self.message(rank, 1).unwrap_or_else(|| "its own error says why".into())
    }

    pub fn mark_gone(&self, peer: usize, reason: GroupError) {
        self.reasons[peer].get_or_init(|| reason);
        self.status.gone(peer).store(1, Ordering::Release);
    }

    /// Tells every rank that this one will send nothing more. The first reason stands.
    pub fn leave(&self, reason: GroupError) {
        if self.reasons[self.rank].set(reason.clone()).is_err() {
            return;
        }
        self.status.gone(self.rank).store(1, Ordering::Release);
        for link in self.links() {
            match link {
                Link::Thread(peer) => {
                    peer.upgrade().into_iter().for_each(|peer| peer.mark_gone(self.rank, reason.clone()))
                }
                Link::Process(_, socket, _) => {
                    let rank = reason.failed_rank.map(|rank| rank.to_string()).unwrap_or_default();
                    send_text(socket, &encode(&format!("{rank}:{reason}")));
                    let _ = socket.shutdown(Shutdown::Both);
                }
            }
        }
    }

    pub fn fail(&self, fault: &Fault) {
        let why_gone = |peer: usize| self.reasons[peer].get().cloned().unwrap_or_default();
        self.leave(
            fault.describe(self.rank, &self.members, self.status.timeout(), why_gone, |peer| self.why_refused(peer)),
        );
    }

    /// Leaves the group for a fault that this thread has met, and returns the reason.
    pub fn raise(&self, fault: &Fault) -> Result<()> {
        self.fail(fault);
        self.check()
    }

    /// Makes the host wait for a GPU. An interrupt makes the rank leave, which ends its kernels' waits.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        let (mut waiter, mut waited) = (Waiter::for_gpu(), Duration::ZERO);
        while !event.has_passed()? {
            match waiter.pause(waited) {
                Some(longer) => waited = longer,
                None => self.fail(&Fault::new(Cause::Interrupted, [])),
            }
        }
        Ok(())
    }

    /// Why this rank has left. If its status block shows a fault, it leaves now.
    pub fn why_left(&self) -> Option<&GroupError> {
        if self.reasons[self.rank].get().is_none()
            && let Some(fault) = self.status.fault()
        {
            self.fail(&fault);
        }
        self.reasons[self.rank].get()
    }

    pub fn check(&self) -> Result<()> {
        self.why_left().map_or(Ok(()), |reason| Err(Error::Group(reason.clone())))
    }
}

fn encode(reason: &str) -> Vec<u8> {
    reason.bytes().filter(|&byte| byte != 0).take(MAX_REASON_BYTES).collect()
}

/// Reads what [`FailureNotifier::leave`] sends: the failed rank if there is one, a colon, and the message.
fn decode(text: String) -> Option<GroupError> {
    text.split_once(':').map(|(rank, message)| GroupError::new(rank.parse::<usize>().ok(), message))
}

fn send_text(socket: &UnixStream, text: &[u8]) {
    // A peer that cannot be told has left already.
    let _ = send(socket, text, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}
