//! Tells ranks that one of them has left, and why, so that none sits out a timeout for a rank that cannot come.

use std::{
    io::Read,
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, OnceLock, Weak, atomic::Ordering},
    thread,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{SendFlags, send},
};

use super::{
    layout::{Fault, MAX_RANKS},
    window::PanelMemory,
};
use crate::error::{Error, Result};

/// How soon the news of a kernel's fault is passed on.
const WATCH_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const MAX_REASON_BYTES: usize = 2000;

/// The way to another rank.
pub(super) enum Link {
    Thread(Weak<Notices>),
    /// The rank, its socket, and a file that is readable once it has ended. A child of the process can keep the socket
    /// open after that.
    Process(usize, UnixStream, Option<OwnedFd>),
}

pub(super) struct Notices {
    pub panel: PanelMemory,
    rank: usize,
    /// Why each rank has left, this one included.
    reasons: [OnceLock<String>; MAX_RANKS],
    links: OnceLock<Vec<Link>>,
}

impl Notices {
    pub fn new(rank: usize, panel: PanelMemory) -> Self {
        Self { panel, rank, reasons: [const { OnceLock::new() }; MAX_RANKS], links: OnceLock::new() }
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
            for (&(peer, mut socket, _), _) in live.iter().zip(&polled).filter(|(_, fd)| !fd.revents().is_empty()) {
                let _ = socket.set_nonblocking(true);
                let mut text = Vec::new();
                let _ = socket.read_to_end(&mut text);
                let said = (!text.is_empty()).then(|| String::from_utf8_lossy(&text).into_owned());
                self.note(peer, said.unwrap_or_else(|| format!("the process of rank {peer} has ended")));
            }
        }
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
                    // A peer that cannot be told has left already.
                    let text = &reason.as_bytes()[..reason.len().min(MAX_REASON_BYTES)];
                    let _ = send(socket, text, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
                    let _ = socket.shutdown(Shutdown::Both);
                }
            }
        }
    }

    pub fn fail(&self, fault: &Fault) {
        let why_gone = |peer: usize| self.reasons[peer].get().cloned().unwrap_or_default();
        self.leave(fault.describe(self.rank, self.panel.timeout(), why_gone));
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
