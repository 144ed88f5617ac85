//! The rendezvous, in which the ranks of a node make their windows and map one another's.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::notifier::{FailureNotifier, Link};
use super::socket;
use super::status::StatusMemory;
use super::window::Window;
use crate::base::Result;
use crate::exchange::layout::Comm;
use crate::runtime::Device;

/// How long to wait for a window that was sent before the last all-gather.
const ALREADY_SENT: Duration = Duration::from_secs(1);

/// What ranks that are threads of this process offer one another, by password.
static OFFERS: Mutex<BTreeMap<u64, Offer>> = Mutex::new(BTreeMap::new());

type Offer = (Weak<Window>, Weak<FailureNotifier>);

/// How to reach a rank. A socket's name is public, and the password is known only inside the group.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub process: u64,
    pub socket: u64,
    pub password: u64,
    pub machine: u64,
}

/// One rank's side of the rendezvous. Ranks are numbered within the node.
pub(crate) struct Rendezvous<'a> {
    device: &'a Device,
    rank: usize,
    contacts: Vec<Contact>,
    window_bytes: usize,
    window: Arc<Window>,
    notifier: Arc<FailureNotifier>,
    sockets: BTreeMap<usize, UnixStream>,
}

pub(crate) struct Mapped {
    pub windows: Vec<Arc<Window>>,
    pub notifier: Arc<FailureNotifier>,
    pub links: Vec<Link>,
}

impl<'a> Rendezvous<'a> {
    /// Makes this rank's window, offers it to threads, and sends it to the processes of lower rank that it can reach.
    pub fn offer(
        device: &'a Device,
        (rank, members): (usize, &[usize]),
        contacts: Vec<Contact>,
        sizes: &Comm,
        timeout: Duration,
    ) -> Result<Self> {
        let window_bytes = sizes.window_bytes();
        let window = Arc::new(Window::new(device, window_bytes, sizes.first_buffer as usize)?);
        let notifier = Arc::new(FailureNotifier::new(rank, members.to_vec(), StatusMemory::new(device, timeout)?));
        let mut offers = OFFERS.lock().unwrap_or_else(PoisonError::into_inner);
        offers.retain(|_, (window, _)| window.strong_count() > 0);
        offers.insert(contacts[rank].password, (Arc::downgrade(&window), Arc::downgrade(&notifier)));
        drop(offers);
        let rendezvous = Self { device, rank, contacts, window_bytes, window, notifier, sockets: BTreeMap::new() };
        let send = |peer: usize| {
            let socket = socket::connect(rendezvous.contacts[peer].socket).ok()?;
            rendezvous.send_window(&socket).ok().map(|()| (peer, socket))
        };
        let sockets = (0..rank).filter(|&peer| !rendezvous.is_thread(peer)).filter_map(send).collect();
        Ok(Self { sockets, ..rendezvous })
    }

    fn is_thread(&self, peer: usize) -> bool {
        self.contacts[peer].process == self.contacts[self.rank].process
    }

    fn send_window(&self, socket: &UnixStream) -> io::Result<()> {
        socket::send_file(socket, self.contacts[self.rank].password, self.window.file())
    }

    /// Answers the processes of higher rank, and maps every window. The error lists the ranks whose windows it cannot
    /// map.
    pub fn collect(mut self, listener: &UnixListener, timeout: Duration) -> std::result::Result<Mapped, Vec<usize>> {
        let mut files = BTreeMap::new();
        while let Ok(Some(socket)) = socket::accept(listener) {
            let Ok((password, file)) = socket::receive_file(&socket, ALREADY_SENT) else { continue };
            let Some(peer) = self.contacts.iter().position(|contact| contact.password == password) else { continue };
            if self.send_window(&socket).is_ok() {
                self.sockets.insert(peer, socket);
                files.insert(peer, file);
            }
        }
        let (mut windows, mut links, mut missed) = (Vec::new(), Vec::new(), Vec::new());
        for peer in 0..self.contacts.len() {
            if peer == self.rank {
                windows.push(self.window.clone());
            } else if let Some((window, link)) = self.map(peer, files.remove(&peer), timeout) {
                windows.push(window);
                links.push(link);
            } else {
                missed.push(peer);
            }
        }
        if missed.is_empty() { Ok(Mapped { windows, notifier: self.notifier, links }) } else { Err(missed) }
    }

    fn map(&mut self, peer: usize, file: Option<OwnedFd>, timeout: Duration) -> Option<(Arc<Window>, Link)> {
        if self.is_thread(peer) {
            let offers = OFFERS.lock().unwrap_or_else(PoisonError::into_inner);
            let (window, notifier) = offers.get(&self.contacts[peer].password)?;
            let window = window.upgrade().filter(|window| window.admit(self.device).is_ok())?;
            return Some((window, Link::Thread(notifier.clone())));
        }
        let socket = self.sockets.remove(&peer)?;
        let file = file.or_else(|| Some(socket::receive_file(&socket, timeout).ok()?.1))?;
        let (window, end) = (Window::open(self.device, file, self.window_bytes).ok()?, socket::end_of_peer(&socket));
        Some((Arc::new(window), Link::Process(peer, socket, end)))
    }
}
