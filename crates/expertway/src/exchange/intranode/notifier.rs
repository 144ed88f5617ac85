//! Tells the ranks of a node that one of them has left, and why, so that none sits out a timeout for a rank that cannot come.

use std::{
    io::{ErrorKind, Read},
    net::Shutdown,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak, atomic::Ordering},
    thread,
    time::Duration,
};

use expertway_jit::Event;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{SendFlags, send},
};

use super::status::PanelMemory;
use crate::{
    base::error::{Error, Result},
    exchange::{
        fault::Cause,
        layout::{Fault, MAX_NODE_RANKS},
        waiter::Waiter,
    },
};

/// How soon the news of a kernel's fault is passed on.
const WATCH_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const MAX_REASON_BYTES: usize = 2000;

/// The way to another rank.
pub(crate) enum Link {
    Thread(Weak<Notices>),
    /// The rank, its socket, and a file that is readable once it has ended. A child of the process can keep the socket
    /// open after that.
    Process(usize, UnixStream, Option<OwnedFd>),
}

pub(crate) struct Notices {
    pub panel: PanelMemory,
    /// This rank's place among `members`, which are the numbers that its node's ranks have in the group.
    rank: usize,
    members: Vec<usize>,
    /// Why each rank has left, this one included.
    reasons: [OnceLock<String>; MAX_NODE_RANKS],
    /// What each rank has said lately. A NUL ends why it refused a call; what follows the last is why it has left.
    heard: [Mutex<Vec<u8>>; MAX_NODE_RANKS],
    links: OnceLock<Vec<Link>>,
}

impl Notices {
    pub fn new(rank: usize, members: Vec<usize>, panel: PanelMemory) -> Self {
        let (reasons, heard) =
            ([const { OnceLock::new() }; MAX_NODE_RANKS], [const { Mutex::new(Vec::new()) }; MAX_NODE_RANKS]);
        Self { panel, rank, members, reasons, heard, links: OnceLock::new() }
    }

    /// Starts a thread that watches the links and the panel until this rank leaves.
    pub fn watch(self: &Arc<Self>, links: Vec<Link>) -> Result<thread::JoinHandle<()>> {
        self.links.get_or_init(|| links);
        let notices = self.clone();
        let watcher = thread::Builder::new().name("expertway-watch".into()).spawn(move || notices.listen());
        watcher.map_err(|error| Error::Group(format!("cannot start a thread to watch the other ranks: {error}")))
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
                if self.hear(peer, socket) || file.as_raw_fd() != socket.as_raw_fd() {
                    let said = self.said(peer, 0);
                    self.note(
                        peer,
                        said.unwrap_or_else(|| format!("the process of rank {} has ended", self.members[peer])),
                    );
                }
            }
        }
    }

    /// What `peer` has said, less all but its last refusal.
    fn heard(&self, peer: usize) -> MutexGuard<'_, Vec<u8>> {
        let mut heard = self.heard[peer].lock().unwrap_or_else(PoisonError::into_inner);
        let old = heard.rsplitn(3, |&byte| byte == 0).nth(2).map_or(0, |old| old.len() + 1);
        heard.drain(..old);
        heard
    }

    /// Takes in what has arrived, and returns whether nothing more will.
    fn hear(&self, peer: usize, mut socket: &UnixStream) -> bool {
        let _ = socket.set_nonblocking(true);
        !socket.read_to_end(&mut self.heard(peer)).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// One of the things that `peer` has said, counted from the last.
    fn said(&self, peer: usize, age: usize) -> Option<String> {
        let heard = self.heard(peer);
        let text = heard.rsplit(|&byte| byte == 0).nth(age).filter(|text| !text.is_empty())?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    /// Tells every rank why this one refuses a call, in case they do not.
    pub fn explain_refusal(&self, reason: &str) {
        let text = [wire(reason), vec![0]].concat();
        self.heard(self.rank).extend(&text);
        for link in self.links() {
            match link {
                Link::Thread(peer) => peer.upgrade().into_iter().for_each(|peer| peer.heard(self.rank).extend(&text)),
                Link::Process(_, socket, _) => tell(socket, &text),
            }
        }
    }

    fn why_refused(&self, rank: usize) -> String {
        for link in self.links() {
            if let Link::Process(peer, socket, _) = link
                && *peer == rank
            {
                self.hear(rank, socket);
            }
        }
        self.said(rank, 1).unwrap_or_default()
    }

    fn note(&self, peer: usize, reason: String) {
        self.reasons[peer].get_or_init(|| reason);
        self.panel.gone(peer).store(1, Ordering::Release);
    }

    /// Tells every rank that this one will send nothing more. The first reason stands.
    pub fn leave(&self, reason: String) {
        if self.reasons[self.rank].set(reason.clone()).is_err() {
            return;
        }
        self.panel.gone(self.rank).store(1, Ordering::Release);
        for link in self.links() {
            match link {
                Link::Thread(peer) => peer.upgrade().into_iter().for_each(|peer| peer.note(self.rank, reason.clone())),
                Link::Process(_, socket, _) => {
                    tell(socket, &wire(&reason));
                    let _ = socket.shutdown(Shutdown::Both);
                }
            }
        }
    }

    pub fn fail(&self, fault: &Fault) {
        let why_gone = |peer: usize| self.reasons[peer].get().cloned().unwrap_or_default();
        self.leave(
            fault.describe(self.rank, &self.members, self.panel.timeout(), why_gone, |peer| self.why_refused(peer)),
        );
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

    /// Why this rank has left, which a fault on its panel makes it do.
    pub fn why_left(&self) -> Option<&String> {
        if self.reasons[self.rank].get().is_none()
            && let Some(fault) = self.panel.fault()
        {
            self.fail(&fault);
        }
        self.reasons[self.rank].get()
    }

    pub fn check(&self) -> Result<()> {
        self.why_left().map_or(Ok(()), |reason| Err(Error::Group(reason.clone())))
    }
}

fn wire(reason: &str) -> Vec<u8> {
    reason.bytes().filter(|&byte| byte != 0).take(MAX_REASON_BYTES).collect()
}

fn tell(socket: &UnixStream, text: &[u8]) {
    // A peer that cannot be told has left already.
    let _ = send(socket, text, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}
