//! The last stage of forming a group: connecting its nodes by a transport.

use std::mem::offset_of;
use std::sync::Arc;

use expertway_jit::{Nccl, NcclId};

use super::gather::{AllGather, all_succeed, share};
use crate::base::{Error, Result};
use crate::exchange::config::GroupConfig;
use crate::exchange::internode::{Network, Plan};
use crate::exchange::intranode::notifier::FailureNotifier;
use crate::exchange::layout::{Comm, Control};
use crate::exchange::transport::{MakeTransport, NcclTransport, SideStream, Transport};
use crate::runtime::{Device, Target};

/// Every rank calls this at once, with the `Comm` of its node.
pub(super) fn connect(
    device: &Device,
    (plan, comm, notifier): (&Arc<Plan>, &Comm, &Arc<FailureNotifier>),
    (name, config): (u64, &GroupConfig),
    all_gather: AllGather<'_>,
    make_transport: MakeTransport<'_>,
) -> Result<Arc<Network>> {
    let transport = match (&device.0, make_transport) {
        (Target::Cuda(cuda), _) => {
            let id = Nccl::get().and_then(|nccl| (plan.rank == 0).then(|| nccl.new_id()).transpose());
            let id = id.map(|id| ((), id.map_or(Vec::new(), |id| id.0.to_vec())));
            let ((), ids) = share(all_gather, id.map_err(Error::from))?;
            let id = NcclId(std::array::from_fn(|index| ids[0].get(index).copied().unwrap_or(0)));
            let (gpu, place, peers) = (cuda.gpu(), (plan.rank, plan.ranks()), plan.others().collect());
            SideStream::new(gpu, |stream| NcclTransport::open((gpu, stream), id, place, peers, config.timeout))
                .map(Transport::Gpu)
        }
        (Target::Cpu, Some(make_transport)) => make_transport(name, plan.ranks()).map(Transport::Host),
        (Target::Cpu, None) => Err(Error::Value(format!(
            "the ranks form {} nodes, but CPU ranks cross nodes only over PyTorch's Gloo; keep them on one machine",
            plan.nodes.len()
        ))),
    };
    let failed = comm.windows[comm.rank as usize] + offset_of!(Control, failed) as u64;
    let network =
        transport.and_then(|transport| Network::new(device, plan.clone(), notifier.clone(), failed, transport));
    all_succeed(all_gather, network.map(Arc::new).and_then(|network| network.watch().map(|()| network)))
}
