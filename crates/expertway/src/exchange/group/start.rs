//! Forms a group: ranks compare their settings, find their nodes, and connect those.
//!
//! Each stage ends in an all-gather that carries its outcome, so a rank that fails takes the others with it.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    mem::offset_of,
    os::unix::net::UnixListener,
    sync::{Arc, LazyLock, Mutex},
};

use expertway_jit::{Nccl, NcclId};
use rustix::{
    process::geteuid,
    rand::{GetRandomFlags, getrandom},
};
use serde_json::{Value, from_value, json};

use super::{
    gather::{AllGather, share},
    guard::Caller,
    shared::{InFlight, Shared, State},
    sizing::buffers,
};
use crate::{
    base::{
        error::{Error, Result, require},
        tensor::Memory,
    },
    exchange::{
        config::GroupConfig,
        internode::{Lane, NetworkKernel, Plan, find_nodes},
        intranode::{
            self,
            cuda::Queue,
            notifier::Notices,
            rendezvous::{Hello, Meeting, Met},
            socket,
        },
        layout::{Control, Team},
        transport::{Connect, Line, NcclLine},
    },
    runtime::{
        cuda::Cuda,
        device::{Device, Target},
    },
};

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
        let meeting = Meeting::offer(device, (plan.index(), plan.members()), own, &sizes, config.timeout);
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

fn load_kernels(cuda: &Cuda, config: &GroupConfig, across: bool) -> Result<Queue> {
    let mut sources = intranode::cuda::sources(config.bytes.is_some(), across);
    sources.extend(
        config.more_kernels.map(|sources| sources()).into_iter().chain(across.then(NetworkKernel::sources)).flatten(),
    );
    cuda.load(&sources)?;
    Queue::new(cuda)
}

/// Connects the nodes. Every rank calls this at once, with the team of its node.
fn connect(
    device: &Device,
    (plan, team, notices): (&Arc<Plan>, &Team, &Arc<Notices>),
    name: u64,
    all_gather: AllGather<'_>,
    make_wire: Connect<'_>,
) -> Result<Arc<Lane>> {
    let line = match (&device.0, make_wire) {
        (Target::Cuda(cuda), _) => {
            let id = Nccl::get().and_then(|nccl| (plan.rank == 0).then(|| nccl.new_id()).transpose());
            let id = id.map(|id| ((), json!({ "id": id.map(|id| id.0.to_vec()) })));
            let (_, heard) = share(all_gather, id.map_err(Error::from))?;
            let id = NcclId(std::array::from_fn(|index| heard[0]["id"][index].as_u64().unwrap_or(0) as u8));
            NcclLine::open(cuda.gpu(), id, (plan.rank, plan.ranks()), plan.others().collect(), notices.panel.timeout())
                .map(Line::Nccl)
        }
        (Target::Cpu, Some(make_wire)) => make_wire(name, plan.ranks()).map(Line::Wire),
        (Target::Cpu, None) => Err(Error::Value(format!(
            "the ranks form {} nodes, but CPU ranks cross nodes only over PyTorch's Gloo; keep them on one machine",
            plan.nodes.len()
        ))),
    };
    let failed = team.windows[team.rank as usize] + offset_of!(Control, failed) as u64;
    let lane = line.and_then(|line| Lane::new(device, plan.clone(), notices.clone(), failed, line)).map(Arc::new);
    let watched = lane.and_then(|lane| lane.watch().map(|()| (lane, json!({}))));
    Ok(share(all_gather, watched)?.0)
}

/// `config` is an error on a rank that has refused its arguments already, and only has to tell the others.
pub(crate) fn join(
    device: &Device,
    config: Result<GroupConfig>,
    rank: usize,
    all_gather: AllGather<'_>,
    make_wire: Connect<'_>,
) -> Result<Shared> {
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
        if let Target::Cuda(cuda) = &device.0 { load_kernels(cuda, &config, across).map(Some) } else { Ok(None) };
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
    let lane = across.then(|| connect(device, (&plan, &team, &notices), name, all_gather, make_wire)).transpose()?;
    // A route of one group that is sized in bytes suits any other of the same nodes. Ranks compare its maker's name.
    let id = if any_shape { hash((device.memory() == Memory::Host, &plan.nodes, rank)) } else { hellos[rank].password };
    let watcher = notices.watch(links)?;
    let (home, process, window_bytes) = (device.clone(), std::process::id(), windows[team.rank as usize].bytes());
    let state = Mutex::new(State { in_flight: InFlight::default(), queue, windows, watcher: Some(watcher) });
    let caller = Caller::default();
    Ok(Shared { id, name, config, team, world, plan, lane, notices, caller, home, process, window_bytes, state })
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
