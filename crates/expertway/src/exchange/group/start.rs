//! Forms a group: ranks compare their settings, find their nodes, and connect those.
//!
//! Each stage ends in an all-gather that carries its outcome, so a rank that fails takes the others with it.

use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::connect::connect;
use super::gather::{AllGather, all_succeed, share};
use super::guard::ThreadGuard;
use super::identity::{hash, introduce};
use super::nodes::{Nodes, form_nodes};
use super::shared::{Shared, State};
use crate::base::{Error, GroupError, Memory, Result, require};
use crate::exchange::config::GroupConfig;
use crate::exchange::internode::NetworkKernel;
use crate::exchange::intranode::cuda::{ExchangeKernel, StreamOrder};
use crate::exchange::intranode::overlap::OverlapKernel;
use crate::exchange::intranode::rendezvous::{Contact, Mapped};
use crate::exchange::layout::Comm;
use crate::exchange::transport::MakeTransport;
use crate::runtime::{Cuda, Device, Kernel, Target};

/// A rank's first message. Every release must be able to read it, to report that the versions differ.
#[derive(Serialize, Deserialize)]
struct Hello {
    /// The name and value of each setting that must be the same on all ranks.
    agreed: Vec<(String, String)>,
    rank: usize,
    #[serde(rename = "hello")]
    contact: Contact,
}

/// Returns every rank's contact details, once their settings are known to agree.
fn compare_settings(
    device: &Device,
    config: Result<GroupConfig>,
    rank: usize,
    all_gather: AllGather<'_>,
) -> Result<(GroupConfig, UnixListener, Vec<Contact>)> {
    let prepare = || {
        let config = config?;
        let (listener, contact) = introduce(device, config.node)?;
        let kind = if device.memory() == Memory::Host { "cpu" } else { "cuda" };
        let build = [("expertway.__version__", env!("CARGO_PKG_VERSION").into()), ("device", kind.into())];
        let agreed = build.into_iter().chain(config.agreed()).map(|(name, value)| (name.into(), value)).collect();
        Ok(((config, listener), Hello { agreed, rank, contact }))
    };
    let ((config, listener), hellos) = share(all_gather, prepare())?;
    for (peer, Hello { agreed, rank, .. }) in hellos.iter().enumerate() {
        require!(*rank == peer, "`rank` is {rank} on the rank that `all_gather` puts at {peer}");
        for ((name, first), (_, other)) in hellos[0].agreed.iter().zip(agreed) {
            require!(first == other, "`{name}` is {first} on rank 0 and {other} on rank {peer}, but must be the same");
        }
    }
    config.check(rank, hellos.len())?;
    Ok((config, listener, hellos.into_iter().map(|hello| hello.contact).collect()))
}

fn load_kernels(cuda: &Cuda, config: &GroupConfig, spans_nodes: bool) -> Result<StreamOrder> {
    let needed = |&kernel: &ExchangeKernel| {
        spans_nodes || !matches!(kernel, ExchangeKernel::Forward | ExchangeKernel::SumToFloats)
    };
    let mut sources: Vec<_> = ExchangeKernel::all(cuda.info()).into_iter().filter(needed).map(|k| k.source()).collect();
    let may_overlap = !spans_nodes && config.bytes.is_none();
    sources.extend(OverlapKernel::all(cuda.info()).iter().filter(|_| may_overlap).map(Kernel::source));
    sources.extend(config.more_kernels.into_iter().flat_map(|more| more()));
    sources.extend(NetworkKernel::all(cuda.info()).iter().filter(|_| spans_nodes).map(Kernel::source));
    cuda.load(&sources)?;
    StreamOrder::new(cuda)
}

/// `config` is an error on a rank that has refused its arguments already, and only has to tell the others.
pub(crate) fn join(
    device: &Device,
    config: Result<GroupConfig>,
    rank: usize,
    all_gather: AllGather<'_>,
    make_transport: MakeTransport<'_>,
) -> Result<Shared> {
    // All that can be checked without the number of ranks.
    let config = config.and_then(|config| config.check(0, 1).and_then(|()| config.with_variables()));
    let (config, listener, contacts) = compare_settings(device, config, rank, all_gather)?;
    let Nodes { plan, sizes, mapped: Mapped { windows, notifier, links }, why_split } =
        form_nodes(device, (&config, rank), (&listener, &contacts), all_gather)?;
    let (plan, spans_nodes, sized_in_bytes) = (Arc::new(plan), sizes.spans_nodes(), config.bytes.is_some());
    require!(
        !spans_nodes || !config.mask_failed,
        "`mask_failed` is set, but the ranks form {} nodes{why_split}; only those of one node can go on without each other",
        plan.nodes.len()
    );
    // The driver may wait for running kernels when it loads one, or first uses a stream or an event. Doing that later
    // could deadlock, since another rank's wait kernel may then be waiting for this rank.
    let stream_order =
        if let Target::Cuda(cuda) = &device.0 { load_kernels(cuda, &config, spans_nodes).map(Some) } else { Ok(None) };
    let stream_order = all_succeed(all_gather, stream_order)?;

    let (members, ranks) = (plan.members(), if spans_nodes { plan.ranks() } else { plan.members().len() });
    let comm = Comm {
        windows: std::array::from_fn(|peer| windows.get(peer).map_or(0, |window| window.address())),
        status: notifier.status.block().expose_provenance() as u64,
        rank: plan.index() as u32,
        ranks: members.len() as u32,
        masks: config.mask_failed.into(),
        sized_in_bytes: sized_in_bytes.into(),
        link_mb_per_s: config.link_mb_per_s,
        world_ranks: ranks as u32,
        members: std::array::from_fn(|peer| {
            members.get(peer).filter(|_| spans_nodes).map_or(peer, |&rank| rank) as u16
        }),
        ..sizes
    };
    let world = if spans_nodes { Comm { rank: rank as u32, ranks: ranks as u32, ..comm } } else { comm };
    let world = world.with_experts(config.experts);
    let node = if spans_nodes { comm.within(&world, plan.node_experts(config.experts)) } else { world };
    let name = hash(contacts[0].password);
    let network = spans_nodes
        .then(|| connect(device, (&plan, &node, &notifier), (name, &config), all_gather, make_transport))
        .transpose()
        .map_err(|error| explain(error, &why_split))?;
    // Groups that are sized in bytes and have the same nodes accept one another's routes. Ranks compare `route_group`.
    let id = if sized_in_bytes {
        hash((device.memory() == Memory::Host, &plan.nodes, rank))
    } else {
        contacts[rank].password
    };
    let watcher = notifier.watch(links)?;
    let (home, process, window_bytes) = (device.clone(), std::process::id(), windows[node.rank as usize].bytes());
    let state = Mutex::new(State { stream_order, windows, watcher: Some(watcher), ..State::default() });
    let guard = ThreadGuard::default();
    let has_link = config.link_mb_per_s != 0 || contacts.iter().any(|contact| contact.gpu != contacts[rank].gpu);
    Ok(Shared {
        id,
        name,
        config,
        node,
        world,
        plan,
        has_link,
        network,
        notifier,
        guard,
        home,
        process,
        window_bytes,
        why_split,
        state,
    })
}

/// Adds to an error of the network why the group has needed one.
fn explain(mut error: Error, why_split: &str) -> Error {
    if let Error::Value(message) | Error::Gpu(message) | Error::Group(GroupError { message, .. }) = &mut error {
        message.push_str(why_split);
    }
    error
}
