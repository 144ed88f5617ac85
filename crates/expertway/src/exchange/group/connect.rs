//! The last stage of forming a group: connecting its nodes by a transport.

use std::mem::offset_of;
use std::sync::Arc;

use expertway_jit::{Gpu, Nccl, NcclId, OwnedStream};

use super::gather::{AllGather, all_succeed};
use super::one_sided::{self, first_id};
use crate::base::{Error, Result};
use crate::exchange::config::{GroupConfig, Transport};
use crate::exchange::internode::{Network, Plan};
use crate::exchange::intranode::notifier::FailureNotifier;
use crate::exchange::layout::{Comm, Control};
use crate::exchange::transport::{AnyTransport, GpuTransport, MakeTransport, NcclTransport, SideStream};
use crate::runtime::{Device, Target};

/// Every rank calls this at once, with the `Comm` of its node.
pub(super) fn connect(
    device: &Device,
    (plan, comm, notifier): (&Arc<Plan>, &Comm, &Arc<FailureNotifier>),
    (name, config): (u64, &GroupConfig),
    all_gather: AllGather<'_>,
    make_transport: MakeTransport<'_>,
) -> Result<Arc<Network>> {
    // An error that `?` returns has reached every rank. One in `transport` has yet to be shared.
    let transport = match (&device.0, config.transport, make_transport) {
        (Target::Cuda(_), Some(Transport::Simulated), _) => {
            Err(Error::Value("`transport` is \"simulated\", but GPUs need \"nccl\" or \"nvshmem\"".into()))
        }
        (Target::Cuda(cuda), transport, _) => {
            let gpu = cuda.gpu();
            let stream = Arc::new(all_succeed(all_gather, OwnedStream::urgent(gpu).map_err(Error::from))?);
            let transport = match transport {
                Some(Transport::Nvshmem) => Ok(one_sided::nvshmem((gpu, &stream), plan, (name, config), all_gather)?),
                _ => nccl((gpu, &stream), plan, config, all_gather)?,
            };
            transport.map(|transport| AnyTransport::Gpu(SideStream::new(gpu.clone(), stream, transport)))
        }
        (Target::Cpu, Some(Transport::Simulated), _) => Ok(AnyTransport::Host(one_sided::simulated(plan, all_gather)?)),
        (Target::Cpu, _, Some(make_transport)) => make_transport(name, plan.ranks()).map(AnyTransport::Host),
        (Target::Cpu, _, None) => Err(Error::Value(format!(
            "the ranks form {} nodes, but CPU ranks cross nodes only over PyTorch's Gloo; keep them on one machine",
            plan.nodes.len()
        ))),
    };
    let failed = comm.windows[comm.rank as usize] + offset_of!(Control, failed) as u64;
    let network =
        transport.and_then(|transport| Network::new(device, plan.clone(), notifier.clone(), failed, transport));
    all_succeed(all_gather, network.map(Arc::new).and_then(|network| network.watch().map(|()| network)))
}

fn nccl(
    place: (&Arc<Gpu>, &Arc<OwnedStream>),
    plan: &Plan,
    config: &GroupConfig,
    all_gather: AllGather<'_>,
) -> Result<Result<Arc<dyn GpuTransport>>> {
    let id = Nccl::get().and_then(|nccl| (plan.rank == 0).then(|| nccl.new_id()).transpose());
    let id = NcclId(first_id(all_gather, id.map(|id| id.map(|id| id.0)).map_err(Error::from))?);
    let opened = NcclTransport::open(place, id, (plan.rank, plan.ranks()), plan.others().collect(), config.timeout);
    Ok(opened.map(|transport| Arc::new(transport) as _))
}
