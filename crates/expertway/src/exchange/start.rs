//! Forms a group: ranks compare their settings, make their windows and map one another's.
//!
//! Each stage ends in an all-gather that carries its outcome, so a rank that fails takes the others with it.

use std::{
    collections::BTreeMap,
    io,
    os::unix::net::{UnixListener, UnixStream},
    sync::{Arc, LazyLock, Mutex, PoisonError, Weak},
    time::Duration,
};

use rustix::rand::{GetRandomFlags, getrandom};
use serde_json::{Value, json};

use super::{
    GroupConfig,
    cuda::Queue,
    layout::{self, DEPTH, Team},
    notices::{Link, Notices},
    socket,
    window::{PanelMemory, Window},
};
use crate::{
    device::{Device, Target},
    error::{Error, Result, require},
    tensor::Memory,
};

/// Every message has this size, which suits all-gathers that take only equal parts.
const MESSAGE_BYTES: usize = 2048;
/// The most characters of an error that fit in a message, however JSON escapes them.
const ERROR_CHARS: usize = 320;
/// How long to wait for a window that was sent before the last all-gather.
const ALREADY_SENT: Duration = Duration::from_secs(1);

/// What ranks that are threads of this process offer one another, by password.
static OFFERS: Mutex<BTreeMap<u64, Offer>> = Mutex::new(BTreeMap::new());

type Offer = (Weak<Window>, Weak<Notices>);
pub(super) type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

/// A rank's share of a group that has just formed.
pub(super) struct Member {
    pub id: u64,
    pub name: u32,
    pub team: Team,
    pub windows: Vec<Arc<Window>>,
    pub notices: Arc<Notices>,
    pub links: Vec<Link>,
    pub queue: Option<Queue>,
}

/// What a rank says first. A socket's name is public, and the password is known only inside the group.
#[derive(Clone, Copy)]
struct Hello {
    process: u64,
    socket: u64,
    password: u64,
}

fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(u64::from_le_bytes(bytes))
}

/// A number that no other process has, not even a forked child or one in another container.
fn process_id() -> u64 {
    static SALT: LazyLock<u64> = LazyLock::new(|| random().unwrap_or_default());
    *SALT ^ u64::from(std::process::id())
}

/// Shares an outcome. If every rank succeeded, returns this one's, and what each had to say.
fn share<T>(all_gather: AllGather<'_>, outcome: Result<(T, Value)>) -> Result<(T, Vec<Value>)> {
    let said = match &outcome {
        Ok((_, said)) => said.clone(),
        Err(error) => json!({ "error": error.to_string().chars().take(ERROR_CHARS).collect::<String>() }),
    };
    let mut message = said.to_string().into_bytes();
    message.resize(MESSAGE_BYTES, b' ');
    let gathered = all_gather(&message);
    let (own, gathered) = (outcome?.0, gathered?);
    let heard = gathered.chunks(MESSAGE_BYTES).map(|message| serde_json::from_slice(message).ok());
    let Some(heard) = heard.collect::<Option<Vec<Value>>>().filter(|heard| heard.contains(&said)) else {
        return Err(Error::Value("`all_gather` must return every rank's bytes, joined in the order of ranks".into()));
    };
    match heard.iter().enumerate().find_map(|(rank, said)| Some((rank, said["error"].as_str()?))) {
        Some((rank, error)) => Err(Error::Group(format!("rank {rank} could not join the group: {error}"))),
        None => Ok((own, heard)),
    }
}

/// Returns every rank's hello, once they are known to agree.
fn greet(
    device: &Device,
    config: Result<GroupConfig>,
    rank: usize,
    all_gather: AllGather<'_>,
) -> Result<(GroupConfig, UnixListener, Vec<Hello>)> {
    let prepare = || {
        let config = config?;
        let open = || -> io::Result<_> {
            let name = random()?;
            Ok((socket::listen(name)?, name, random()?))
        };
        let (listener, socket, password) =
            open().map_err(|error| Error::Group(format!("cannot open a local socket: {error}")))?;
        let place = if device.memory() == Memory::Host { "cpu" } else { "cuda" };
        let mut agreed = vec![("expertway.__version__", env!("CARGO_PKG_VERSION").into()), ("device", place.into())];
        agreed.extend(config.agreed());
        let said = json!({ "agreed": agreed, "rank": rank, "hello": [process_id(), socket, password] });
        Ok(((config, listener), said))
    };
    let ((config, listener), heard) = share(all_gather, prepare())?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    for (peer, said) in heard.iter().enumerate() {
        require!(said["rank"] == peer, "`rank` is {} on the rank that `all_gather` puts at {peer}", said["rank"]);
        for (index, first) in heard[0]["agreed"].as_array().into_iter().flatten().enumerate() {
            let (name, first, other) = (text(&first[0]), text(&first[1]), text(&said["agreed"][index][1]));
            require!(first == other, "`{name}` is {first} on rank 0 and {other} on rank {peer}, but must be the same");
        }
    }
    config.check(rank, heard.len())?;
    let hello = |said: &Value| {
        let [process, socket, password] = [0, 1, 2].map(|index| said["hello"][index].as_u64().unwrap_or_default());
        Hello { process, socket, password }
    };
    Ok((config, listener, heard.iter().map(hello).collect()))
}

fn unreachable(peer: usize, error: impl ToString) -> Error {
    Error::Group(format!(
        "cannot share memory with rank {peer}: {}. Ranks must be one user's, on one machine and in one network \
         namespace, and their GPUs need peer access",
        error.to_string()
    ))
}

/// One rank, while its group forms.
struct Joining<'a> {
    device: &'a Device,
    rank: usize,
    hellos: Vec<Hello>,
    window_bytes: usize,
    window: Arc<Window>,
    notices: Arc<Notices>,
    sockets: BTreeMap<usize, UnixStream>,
}

impl Joining<'_> {
    fn is_thread(&self, peer: usize) -> bool {
        self.hellos[peer].process == self.hellos[self.rank].process
    }

    fn send_window(&self, socket: &UnixStream) -> io::Result<()> {
        socket::send_file(socket, self.hellos[self.rank].password, self.window.file())
    }

    /// Offers this rank's window to threads, and sends it to the processes of lower rank.
    fn offer(mut self) -> Result<Self> {
        let offer = (Arc::downgrade(&self.window), Arc::downgrade(&self.notices));
        let mut offers = OFFERS.lock().unwrap_or_else(PoisonError::into_inner);
        offers.retain(|_, (window, _)| window.strong_count() > 0);
        offers.insert(self.hellos[self.rank].password, offer);
        drop(offers);
        for peer in 0..self.rank {
            if !self.is_thread(peer) {
                let socket = socket::connect(self.hellos[peer].socket).map_err(|error| unreachable(peer, error))?;
                self.send_window(&socket).map_err(|error| unreachable(peer, error))?;
                self.sockets.insert(peer, socket);
            }
        }
        Ok(self)
    }

    /// Answers the processes of higher rank, and maps every window.
    fn collect(&mut self, listener: UnixListener, timeout: Duration) -> Result<(Vec<Arc<Window>>, Vec<Link>)> {
        let mut files = BTreeMap::new();
        while let Some(socket) = socket::accept(&listener).map_err(|error| unreachable(self.rank + 1, error))? {
            let Ok((password, file)) = socket::receive_file(&socket, ALREADY_SENT) else { continue };
            let Some(peer) = self.hellos.iter().position(|hello| hello.password == password) else { continue };
            self.send_window(&socket).map_err(|error| unreachable(peer, error))?;
            self.sockets.insert(peer, socket);
            files.insert(peer, file);
        }
        let (mut windows, mut links) = (Vec::new(), Vec::new());
        for peer in 0..self.hellos.len() {
            if self.is_thread(peer) {
                let offers = OFFERS.lock().unwrap_or_else(PoisonError::into_inner);
                let offer = offers.get(&self.hellos[peer].password);
                let offer = offer.and_then(|(window, notices)| Some((window.upgrade()?, notices.clone())));
                let (window, notices) = offer.ok_or_else(|| unreachable(peer, "it has left"))?;
                window.admit(self.device).map_err(|error| unreachable(peer, error))?;
                windows.push(window);
                links.extend((peer != self.rank).then_some(Link::Thread(notices)));
                continue;
            }
            let socket = self.sockets.remove(&peer).ok_or_else(|| unreachable(peer, "its window did not arrive"))?;
            let file = match files.remove(&peer) {
                Some(file) => file,
                None => socket::receive_file(&socket, timeout).map_err(|error| unreachable(peer, error))?.1,
            };
            let window =
                Window::open(self.device, file, self.window_bytes).map_err(|error| unreachable(peer, error))?;
            windows.push(Arc::new(window));
            let end = socket::end_of_peer(&socket);
            links.push(Link::Process(peer, socket, end));
        }
        Ok((windows, links))
    }
}

/// `config` is an error on a rank that has refused its arguments already, and only has to tell the others.
pub(super) fn join(
    device: &Device,
    config: Result<GroupConfig>,
    rank: usize,
    all_gather: AllGather<'_>,
) -> Result<(GroupConfig, Member)> {
    // All that can be checked without the number of ranks.
    let config = config.and_then(|config| config.check(0, 1).map(|()| config));
    let (config, listener, hellos) = greet(device, config, rank, all_gather)?;
    let (ranks, name, any_shape) = (hellos.len(), hellos[0].socket as u32, config.bytes.is_some());
    // A route of one group that is sized in bytes suits any other. Ranks compare its maker's name.
    let kind = u64::from(device.memory() == Memory::Host) << 32 | (ranks << 16 | rank) as u64;
    let id = if any_shape { kind } else { hellos[rank].password };
    let (first_buffer, buffer_bytes) = layout::buffers(&config, ranks, device.memory());
    let window_bytes = first_buffer + DEPTH * buffer_bytes;

    let mut queue = None;
    let prepare = (|| {
        if let Target::Cuda(cuda) = &device.0 {
            // The driver may wait for running kernels when it loads one, or first uses a stream or an event. Later, such
            // a kernel could be the gate of a rank that waits for this one.
            cuda.load(
                &[super::cuda::sources(any_shape), if any_shape { super::side::sources() } else { Vec::new() }]
                    .concat(),
            )?;
            queue = Some(Queue::new(cuda)?);
        }
        let window = Arc::new(Window::new(device, window_bytes, first_buffer)?);
        let notices = Arc::new(Notices::new(rank, PanelMemory::new(device, config.timeout)?));
        Joining { device, rank, hellos, window_bytes, window, notices, sockets: BTreeMap::new() }.offer()
    })();
    let (mut joining, _) = share(all_gather, prepare.map(|joining| (joining, json!({}))))?;
    let mapped = joining.collect(listener, config.timeout);
    let ((windows, links), _) = share(all_gather, mapped.map(|mapped| (mapped, json!({}))))?;

    let team = Team {
        windows: std::array::from_fn(|peer| windows.get(peer).map_or(0, |window| window.address())),
        panel: joining.notices.panel.address() as u64,
        first_buffer: first_buffer as u64,
        buffer_bytes: buffer_bytes as u64,
        rank: rank as u32,
        ranks: ranks as u32,
        masks: config.mask_failed.into(),
        any_shape: any_shape.into(),
        ..Team::default()
    };
    let team = team.with_experts(config.experts);
    Ok((config, Member { id, name, team, windows, notices: joining.notices, links, queue }))
}
