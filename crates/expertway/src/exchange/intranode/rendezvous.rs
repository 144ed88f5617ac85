//! The rendezvous, in which the ranks of a node make their windows, map one another's, and prove the mappings.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::notifier::{FailureNotifier, Link};
use super::proof::{self, Miss};
use super::socket;
use super::status::StatusMemory;
use super::window::Window;
use crate::base::{Error, Result};
use crate::exchange::layout::Comm;
use crate::runtime::Device;

/// How long to wait for a window that was sent before the last all-gather.
const ALREADY_SENT: Duration = Duration::from_secs(1);

/// What ranks that are threads of this process lend one another, by password.
static LOANS: Mutex<BTreeMap<u64, Loan>> = Mutex::new(BTreeMap::new());

type Loan = (Weak<Window>, Weak<FailureNotifier>);

/// How to reach a rank. A socket's name is public, and the password is known only inside the group.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub process: u64,
    pub socket: u64,
    pub password: u64,
    pub machine: u64,
    /// Stands for `EXPERTWAY_NODE`.
    pub label: Option<u64>,
    /// Stands for the GPU's UUID.
    pub gpu: Option<u64>,
    /// The setting that forbids this rank peer access to other GPUs.
    pub ban: Option<String>,
    /// The NVLink domain in which this rank uses fabric handles.
    #[serde(skip)]
    pub domain: Option<u64>,
}

impl Contact {
    /// Whether the two share memory by fabric handle, having no socket to pass a file over.
    pub fn needs_fabric(&self, other: &Self) -> bool {
        self.machine != other.machine && self.domain.is_some() && self.domain == other.domain
    }
}

/// What a rank tells the others about the window that it has made.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// The value that its part of the proof moves.
    secret: u64,
    /// Empty unless the window has a fabric handle.
    fabric: Vec<u8>,
}

/// One rank's side of the rendezvous. Ranks are numbered within the node, and each step is followed by an all-gather.
pub(crate) struct Rendezvous<'a> {
    device: &'a Device,
    rank: usize,
    /// The group's numbers for the ranks.
    members: Vec<usize>,
    contacts: Vec<Contact>,
    window_bytes: usize,
    window: Arc<Window>,
    sockets: BTreeMap<usize, io::Result<UnixStream>>,
    /// Why the window lacks the fabric handle that it needs.
    refusal: Option<Error>,
    offers: Vec<Offer>,
    mapped: Mapped,
}

pub(crate) struct Mapped {
    pub windows: Vec<Arc<Window>>,
    pub notifier: Arc<FailureNotifier>,
    /// Ranks of other machines have none.
    pub links: Vec<Link>,
}

pub(crate) fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(u64::from_le_bytes(bytes))
}

fn failed(error: impl ToString) -> Error {
    Error::Group(error.to_string().into())
}

impl<'a> Rendezvous<'a> {
    /// Makes this rank's window, offers it to threads, and sends it to the processes of lower rank that it can reach.
    pub fn offer(
        device: &'a Device,
        (rank, members): (usize, &[usize]),
        contacts: Vec<Contact>,
        sizes: &Comm,
        timeout: Duration,
    ) -> Result<(Self, Offer)> {
        let window_bytes = sizes.window_bytes();
        let make = |on_fabric| Window::new(device, window_bytes, sizes.first_buffer as usize, on_fabric).map(Arc::new);
        let on_fabric = contacts.iter().any(|other| contacts[rank].needs_fabric(other));
        let (window, refusal) = match make(on_fabric) {
            Err(refusal) if on_fabric => (make(false)?, Some(refusal)),
            window => (window?, None),
        };
        // A new window holds zeros, which a secret must not be.
        let offer = Offer { secret: random().map_err(failed)? | 1, fabric: window.fabric_handle().to_vec() };
        if members.len() > 1 {
            proof::probe(device, (rank, &window, offer.secret), [(rank, &*window)])?;
        }
        let notifier = Arc::new(FailureNotifier::new(rank, members.to_vec(), StatusMemory::new(device, timeout)?));
        let mut loans = LOANS.lock().unwrap_or_else(PoisonError::into_inner);
        loans.retain(|_, (window, _)| window.strong_count() > 0);
        loans.insert(contacts[rank].password, (Arc::downgrade(&window), Arc::downgrade(&notifier)));
        drop(loans);
        let (members, mapped) = (members.to_vec(), Mapped { windows: Vec::new(), notifier, links: Vec::new() });
        let (sockets, offers) = Default::default();
        let rendezvous =
            Self { device, rank, members, contacts, window_bytes, window, sockets, refusal, offers, mapped };
        let send = |peer: usize| {
            let socket = socket::connect(rendezvous.contacts[peer].socket)?;
            rendezvous.send_window(&socket).map(|()| socket)
        };
        let lower = (0..rank).filter(|&peer| !rendezvous.is_thread(peer) && !rendezvous.is_remote(peer));
        let sockets = lower.map(|peer| (peer, send(peer))).collect();
        Ok((Self { sockets, ..rendezvous }, offer))
    }

    fn is_thread(&self, peer: usize) -> bool {
        self.contacts[peer].process == self.contacts[self.rank].process
    }

    fn is_remote(&self, peer: usize) -> bool {
        self.contacts[self.rank].needs_fabric(&self.contacts[peer])
    }

    fn send_window(&self, socket: &UnixStream) -> io::Result<()> {
        socket::send_file(socket, self.contacts[self.rank].password, self.window.file()?)
    }

    /// Answers the processes of higher rank, and maps every window. If none is missed, it probes them.
    pub fn collect(&mut self, listener: &UnixListener, offers: Vec<Offer>, timeout: Duration) -> Result<Vec<Miss>> {
        self.offers = offers;
        let mut files = BTreeMap::new();
        while let Ok(Some(socket)) = socket::accept(listener) {
            let Ok((password, file)) = socket::receive_file(&socket, ALREADY_SENT) else { continue };
            let Some(peer) = self.contacts.iter().position(|contact| contact.password == password) else { continue };
            self.sockets.insert(peer, self.send_window(&socket).map(|()| socket));
            files.insert(peer, file);
        }
        let mut misses = Vec::new();
        for peer in 0..self.contacts.len() {
            if let Err(error) = self.map(peer, files.remove(&peer), timeout) {
                let (own, other) = (self.members[self.rank], self.members[peer]);
                misses.push((peer, format!("rank {own} cannot share memory with rank {other}: {error}")));
            }
        }
        if misses.is_empty() && self.mapped.windows.len() == self.members.len() && self.members.len() > 1 {
            let others = self.mapped.windows.iter().map(Arc::as_ref).enumerate().filter(|&(peer, _)| peer != self.rank);
            proof::probe(self.device, (self.rank, &self.window, self.offers[self.rank].secret), others)?;
        }
        Ok(misses)
    }

    /// Adds the window of `peer`, and the link to it.
    fn map(&mut self, peer: usize, file: Option<OwnedFd>, timeout: Duration) -> Result<()> {
        let (window, link) = if peer == self.rank {
            (self.window.clone(), None)
        } else if self.is_thread(peer) {
            let loans = LOANS.lock().unwrap_or_else(PoisonError::into_inner);
            let loan = loans.get(&self.contacts[peer].password);
            let (window, notifier) = loan
                .and_then(|(window, notifier)| Some((window.upgrade()?, notifier.clone())))
                .ok_or_else(|| failed("its thread has left"))?;
            window.admit(self.device)?;
            (window, Some(Link::Thread(notifier)))
        } else if self.is_remote(peer) {
            self.refusal.as_ref().map_or(Ok(()), |refusal| Err(failed(refusal)))?;
            // A rank that has no handle reports that itself, with the driver's error.
            let Ok(handle) = self.offers[peer].fabric.as_slice().try_into() else { return Ok(()) };
            (Arc::new(Window::open_on_fabric(self.device, handle, self.window_bytes)?), None)
        } else {
            let socket = self.sockets.remove(&peer).ok_or_else(|| failed("it has not reached this rank's socket"))?;
            let socket = socket.map_err(|error| failed(format!("its socket cannot be reached: {error}")))?;
            let file = file.map_or_else(|| socket::receive_file(&socket, timeout).map(|(_, file)| file), Ok);
            let window = Window::open(self.device, file.map_err(failed)?, self.window_bytes)?;
            let end = socket::end_of_peer(&socket);
            (Arc::new(window), Some(Link::Process(peer, socket, end)))
        };
        self.mapped.windows.push(window);
        self.mapped.links.extend(link);
        Ok(())
    }

    /// Once every rank has probed: the ranks to or from which data has not moved. It zeroes the control block again.
    pub fn check(&self) -> Result<Vec<Miss>> {
        let secrets: Vec<_> = self.offers.iter().map(|offer| offer.secret).collect();
        proof::check(self.device, (self.rank, &self.members), &self.window, &secrets)
    }

    /// Once no rank has missed another.
    pub fn finish(self) -> Mapped {
        self.mapped
    }
}
