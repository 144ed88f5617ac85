//! The ranks of a node make their windows and map one another's.

use std::{
    collections::BTreeMap,
    io,
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use super::{
    notifier::{Link, Notices},
    socket,
    status::PanelMemory,
    window::Window,
};
use crate::{base::error::Result, exchange::layout::Team, runtime::device::Device};

/// How long to wait for a window that was sent before the last all-gather.
const ALREADY_SENT: Duration = Duration::from_secs(1);

/// What ranks that are threads of this process offer one another, by password.
static OFFERS: Mutex<BTreeMap<u64, Offer>> = Mutex::new(BTreeMap::new());

type Offer = (Weak<Window>, Weak<Notices>);

/// What a rank says first. A socket's name is public, and the password is known only inside the group.
#[derive(Clone, Copy)]
pub(crate) struct Hello {
    pub process: u64,
    pub socket: u64,
    pub password: u64,
    pub machine: u64,
}

/// One rank, while its node meets. Ranks are numbered within the node.
pub(crate) struct Meeting<'a> {
    device: &'a Device,
    rank: usize,
    hellos: Vec<Hello>,
    window_bytes: usize,
    window: Arc<Window>,
    notices: Arc<Notices>,
    sockets: BTreeMap<usize, UnixStream>,
}

pub(crate) struct Met {
    pub windows: Vec<Arc<Window>>,
    pub notices: Arc<Notices>,
    pub links: Vec<Link>,
}

impl<'a> Meeting<'a> {
    /// Makes this rank's window, offers it to threads, and sends it to the processes of lower rank that it can reach.
    pub fn offer(
        device: &'a Device,
        (rank, members): (usize, &[usize]),
        hellos: Vec<Hello>,
        sizes: &Team,
        timeout: Duration,
    ) -> Result<Self> {
        let window_bytes = sizes.window_bytes();
        let window = Arc::new(Window::new(device, window_bytes, sizes.first_buffer as usize)?);
        let notices = Arc::new(Notices::new(rank, members.to_vec(), PanelMemory::new(device, timeout)?));
        let mut offers = OFFERS.lock().unwrap_or_else(PoisonError::into_inner);
        offers.retain(|_, (window, _)| window.strong_count() > 0);
        offers.insert(hellos[rank].password, (Arc::downgrade(&window), Arc::downgrade(&notices)));
        drop(offers);
        let meeting = Self { device, rank, hellos, window_bytes, window, notices, sockets: BTreeMap::new() };
        let send = |peer: usize| {
            let socket = socket::connect(meeting.hellos[peer].socket).ok()?;
            meeting.send_window(&socket).ok().map(|()| (peer, socket))
        };
        let sockets = (0..rank).filter(|&peer| !meeting.is_thread(peer)).filter_map(send).collect();
        Ok(Self { sockets, ..meeting })
    }

    fn is_thread(&self, peer: usize) -> bool {
        self.hellos[peer].process == self.hellos[self.rank].process
    }

    fn send_window(&self, socket: &UnixStream) -> io::Result<()> {
        socket::send_file(socket, self.hellos[self.rank].password, self.window.file())
    }

    /// Answers the processes of higher rank, and maps every window. Otherwise returns the ranks whose windows it cannot.
    pub fn collect(mut self, listener: &UnixListener, timeout: Duration) -> std::result::Result<Met, Vec<usize>> {
        let mut files = BTreeMap::new();
        while let Ok(Some(socket)) = socket::accept(listener) {
            let Ok((password, file)) = socket::receive_file(&socket, ALREADY_SENT) else { continue };
            let Some(peer) = self.hellos.iter().position(|hello| hello.password == password) else { continue };
            if self.send_window(&socket).is_ok() {
                self.sockets.insert(peer, socket);
                files.insert(peer, file);
            }
        }
        let (mut windows, mut links, mut missed) = (Vec::new(), Vec::new(), Vec::new());
        for peer in 0..self.hellos.len() {
            if peer == self.rank {
                windows.push(self.window.clone());
            } else if let Some((window, link)) = self.map(peer, files.remove(&peer), timeout) {
                windows.push(window);
                links.push(link);
            } else {
                missed.push(peer);
            }
        }
        if missed.is_empty() { Ok(Met { windows, notices: self.notices, links }) } else { Err(missed) }
    }

    fn map(&mut self, peer: usize, file: Option<OwnedFd>, timeout: Duration) -> Option<(Arc<Window>, Link)> {
        if self.is_thread(peer) {
            let offers = OFFERS.lock().unwrap_or_else(PoisonError::into_inner);
            let (window, notices) = offers.get(&self.hellos[peer].password)?;
            let window = window.upgrade().filter(|window| window.admit(self.device).is_ok())?;
            return Some((window, Link::Thread(notices.clone())));
        }
        let socket = self.sockets.remove(&peer)?;
        let file = file.or_else(|| Some(socket::receive_file(&socket, timeout).ok()?.1))?;
        let (window, end) = (Window::open(self.device, file, self.window_bytes).ok()?, socket::end_of_peer(&socket));
        Some((Arc::new(window), Link::Process(peer, socket, end)))
    }
}
