//! The exchange between nodes: sources send their tokens to a host in each node, and hosts exchange them as their own.
//!
//! A rank's transfers all start in the sending half of an exchange, so they come in the same order on every rank. The
//! step of the whole group is the *outer* one, and that of a node the *inner* one.

mod combine;
mod cpu;
mod crossing;
mod dispatch;
mod kernels;
mod lane;
mod layout;
mod nccl;
mod plan;

use std::{mem::offset_of, sync::Arc};

use expertway_jit::{Nccl, NcclId};
use serde_json::json;

pub(crate) use self::kernels::NetworkKernel;
pub(super) use self::{
    crossing::{Crossing, FarRoute},
    lane::Lane,
    layout::{Grain, Note},
};
use self::{lane::Line, nccl::NcclLine};
pub use self::{
    lane::Wire,
    plan::{Plan, find_nodes},
};
use super::{
    layout::{Control, Team},
    notices::Notices,
    start::{AllGather, share},
};
use crate::{
    base::error::{Error, Result},
    runtime::device::{Device, Target},
};

/// Makes the wire of a CPU group, given a name that no other group has, and its number of ranks. Every rank calls it at once.
pub type Connect<'a> = Option<&'a mut dyn FnMut(u64, usize) -> Result<Box<dyn Wire>>>;

/// Connects the nodes. Every rank calls this at once, with the team of its node.
pub(super) fn connect(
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
            NcclLine::open(cuda.gpu(), id, plan, notices.panel.timeout()).map(Line::Nccl)
        }
        (Target::Cpu, Some(make_wire)) => make_wire(name, plan.ranks()).map(Line::Wire),
        (Target::Cpu, None) => Err(Error::Value(format!(
            "the ranks form {} nodes, but CPU ranks cross nodes only over PyTorch's Gloo; keep them on one machine",
            plan.nodes.len()
        ))),
    };
    let failed = team.windows[team.rank as usize] + offset_of!(Control, failed) as u64;
    let lane = line.and_then(|line| Lane::new(device, plan.clone(), notices.clone(), failed, line)).map(Arc::new);
    let watched = lane.and_then(|lane| nccl::watch(&lane).map(|()| (lane, json!({}))));
    Ok(share(all_gather, watched)?.0)
}
