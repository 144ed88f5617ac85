//! Forms a group: ranks compare their settings, find their nodes, and connect those.
//!
//! Each stage ends in an all-gather that carries its outcome, so a rank that fails takes the others with it.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::net::UnixListener,
    sync::{Arc, LazyLock},
    thread::JoinHandle,
};

use rustix::{
    process::geteuid,
    rand::{GetRandomFlags, getrandom},
};
use serde_json::{Value, from_value, json};

use super::{
    GroupConfig,
    capacity::buffers,
    cuda::Queue,
    layout::Team,
    meeting::{Hello, Meeting, Met},
    network::{self, Connect, Lane, NetworkKernel, Plan, find_nodes},
    notices::Notices,
    socket,
    window::Window,
};
use crate::{
    base::{
        error::{Error, Result, require},
        tensor::Memory,
    },
    runtime::{
        cuda::Cuda,
        device::{Device, Target},
    },
};

/// Every message has this size, which suits all-gathers that take only equal parts.
const MESSAGE_BYTES: usize = 2048;
/// The most characters of an error that fit in a message, however JSON escapes them.
const ERROR_CHARS: usize = 320;

pub(super) type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

/// A rank's share of a group that has just formed.
pub(super) struct Member {
    pub id: u64,
    pub name: u64,
    pub team: Team,
    pub world: Team,
    pub plan: Arc<Plan>,
    pub lane: Option<Arc<Lane>>,
    pub windows: Vec<Arc<Window>>,
    pub notices: Arc<Notices>,
    pub watcher: JoinHandle<()>,
    pub queue: Option<Queue>,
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
pub(super) fn share<T>(all_gather: AllGather<'_>, outcome: Result<(T, Value)>) -> Result<(T, Vec<Value>)> {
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
        let said =
            json!({ "agreed": agreed, "rank": rank, "hello": [process_id(), socket, password, hash(machine_name())] });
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
        let [process, socket, password, machine] =
            [0, 1, 2, 3].map(|index| said["hello"][index].as_u64().unwrap_or_default());
        Hello { process, socket, password, machine }
    };
    Ok((config, listener, heard.iter().map(hello).collect()))
}

/// What ranks have in common if they may be able to share memory: `EXPERTWAY_NODE`, or else their kernel, network
/// namespace and user.
pub fn machine_name() -> String {
    env::var("EXPERTWAY_NODE").ok().filter(|name| !name.is_empty()).unwrap_or_else(|| {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        format!("{} {} uid:{}", boot.trim(), network.display(), geteuid().as_raw())
    })
}

/// Meets the ranks of each machine. Where two cannot share memory, their node is split and all meet again.
fn form_nodes(
    device: &Device,
    (config, rank): (&GroupConfig, usize),
    (listener, hellos): (&UnixListener, &[Hello]),
    all_gather: AllGather<'_>,
) -> Result<(Plan, Team, Met)> {
    let mut nodes = find_nodes(hellos.len(), |a, b| hellos[a].machine == hellos[b].machine);
    loop {
        let plan = Plan::new(nodes, rank);
        let sizes = buffers(config, &plan, device.memory());
        let own: Vec<Hello> = plan.members().iter().map(|&member| hellos[member]).collect();
        let meeting = Meeting::offer(device, &plan, own, &sizes, config.timeout);
        let (meeting, _) = share(all_gather, meeting.map(|meeting| (meeting, json!({}))))?;
        let met = meeting.collect(listener, config.timeout);
        let missed: Vec<usize> = met.as_ref().err().into_iter().flatten().map(|&peer| plan.members()[peer]).collect();
        let (met, heard) = share(all_gather, Ok((met, json!({ "missed": missed }))))?;
        let missed: Vec<Vec<usize>> =
            heard.iter().map(|said| from_value(said["missed"].clone()).unwrap_or_default()).collect();
        match met {
            Ok(met) if missed.iter().all(Vec::is_empty) => return Ok((plan, sizes, met)),
            _ => {}
        }
        let is_apart = |a: usize, b: usize| missed[a].contains(&b) || missed[b].contains(&a);
        nodes = find_nodes(hellos.len(), |a, b| plan.node_of(a) == plan.node_of(b) && !is_apart(a, b));
        require!(nodes != plan.nodes, "`all_gather` must return every rank's bytes unchanged");
    }
}

fn load_kernels(cuda: &Cuda, any_shape: bool, across: bool) -> Result<Queue> {
    let sides = any_shape.then(super::side::sources).into_iter().chain(across.then(NetworkKernel::sources));
    cuda.load(&super::cuda::sources(any_shape, across).into_iter().chain(sides.flatten()).collect::<Vec<_>>())?;
    Queue::new(cuda)
}

/// `config` is an error on a rank that has refused its arguments already, and only has to tell the others.
pub(super) fn join(
    device: &Device,
    config: Result<GroupConfig>,
    rank: usize,
    all_gather: AllGather<'_>,
    make_wire: Connect<'_>,
) -> Result<(GroupConfig, Member)> {
    // All that can be checked without the number of ranks.
    let config = config.and_then(|config| config.check(0, 1).map(|()| config));
    let (config, listener, hellos) = greet(device, config, rank, all_gather)?;
    let (plan, sizes, Met { windows, notices, links }) =
        form_nodes(device, (&config, rank), (&listener, &hellos), all_gather)?;
    let (plan, across, any_shape) = (Arc::new(plan), sizes.has_guests(), config.bytes.is_some());
    require!(
        !across || !config.mask_failed,
        "`mask_failed` is set, but the ranks form {} nodes; only those of one node can go on without each other",
        plan.nodes.len()
    );
    // The driver may wait for running kernels when it loads one, or first uses a stream or an event. Later, such a kernel
    // could be the gate of a rank that waits for this one.
    let queue =
        if let Target::Cuda(cuda) = &device.0 { load_kernels(cuda, any_shape, across).map(Some) } else { Ok(None) };
    let (queue, _) = share(all_gather, queue.map(|queue| (queue, json!({}))))?;

    let (members, sources) = (plan.members(), if across { plan.ranks() } else { plan.members().len() });
    let team = Team {
        windows: std::array::from_fn(|peer| windows.get(peer).map_or(0, |window| window.address())),
        panel: notices.panel.address() as u64,
        rank: plan.index() as u32,
        ranks: members.len() as u32,
        masks: config.mask_failed.into(),
        any_shape: any_shape.into(),
        sources: sources as u32,
        members: std::array::from_fn(|peer| members.get(peer).filter(|_| across).map_or(peer, |&rank| rank) as u16),
        ..sizes
    };
    let world = if across { Team { rank: rank as u32, ranks: sources as u32, ..team } } else { team };
    let world = world.with_experts(config.experts);
    let team = if across { team.within(&world, plan.node_experts(config.experts)) } else { world };
    let name = hash(hellos[0].password);
    let lane =
        across.then(|| network::connect(device, (&plan, &team, &notices), name, all_gather, make_wire)).transpose()?;
    // A route of one group that is sized in bytes suits any other of the same nodes. Ranks compare its maker's name.
    let id = if any_shape { hash((device.memory() == Memory::Host, &plan.nodes, rank)) } else { hellos[rank].password };
    let watcher = notices.watch(links)?;
    Ok((config, Member { id, name, team, world, plan, lane, windows, notices, watcher, queue }))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
