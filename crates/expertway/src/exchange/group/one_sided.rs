//! How ranks agree on the memory of a one-sided transport: NVSHMEM, or its simulation.

use std::sync::Arc;

use expertway_jit::{Gpu, NvshmemId, OwnedStream, PinnedBuffer};

use super::gather::{AllGather, all_succeed, share};
use crate::base::{Error, Result, require};
use crate::exchange::config::GroupConfig;
use crate::exchange::internode::Plan;
use crate::exchange::transport::mailbox::first_steps;
use crate::exchange::transport::nvshmem::{Job, NvshmemTransport, REGIONS, choose_region};
use crate::exchange::transport::simulated::{Region, SimulatedTransport};
use crate::exchange::transport::{GpuTransport, HostTransport, connect_in_time};

type Step = Box<dyn FnOnce(&NvshmemTransport) -> Result<()> + Send>;

/// Gives every rank the id of a library's communicator, which rank 0 has made.
pub(super) fn first_id(all_gather: AllGather<'_>, id: Result<Option<[u8; 128]>>) -> Result<[u8; 128]> {
    let ((), ids) = share(all_gather, id.map(|id| ((), id.map_or(Vec::new(), Vec::from))))?;
    Ok(std::array::from_fn(|index| ids[0].get(index).copied().unwrap_or(0)))
}

/// The most peers that any rank has, and each of this rank's peers with this rank's index among that one's peers.
fn find_peers(plan: &Plan, all_gather: AllGather<'_>) -> Result<(usize, Vec<(usize, usize)>)> {
    let ((), counts) = share(all_gather, Ok(((), plan.others().count())))?;
    let index_at = |peer| Plan::new(plan.nodes.clone(), peer).others().take_while(|&rank| rank < plan.rank).count();
    Ok((counts.into_iter().fold(1, usize::max), plan.others().map(|peer| (peer, index_at(peer))).collect()))
}

pub(super) fn simulated(plan: &Plan, all_gather: AllGather<'_>) -> Result<Box<dyn HostTransport>> {
    let (most_peers, peers) = find_peers(plan, all_gather)?;
    let layout = SimulatedTransport::layout(most_peers);
    let failed = |error| Error::Group(format!("cannot simulate a network between these ranks: {error}").into());
    let region = Region::new(layout.region_bytes()).map(|region| (region.path(), region)).map_err(failed);
    let (_region, paths) = share(all_gather, region.map(|(path, region)| (region, path)))?;
    Ok(Box::new(all_succeed(all_gather, SimulatedTransport::open(layout, &paths, plan.rank, &peers).map_err(failed))?))
}

/// The job that all ranks are in, and each rank's PE. The first group starts it.
fn join_job(
    gpu: &Arc<Gpu>,
    plan: &Plan,
    (name, config): (u64, &GroupConfig),
    all_gather: AllGather<'_>,
) -> Result<(&'static Job, Vec<u32>)> {
    let current = Job::current();
    let own = || {
        require!(
            current.is_none_or(|job| Arc::ptr_eq(&job.gpu, gpu)),
            "NVSHMEM serves one GPU in each process, and has started on another; use that one, or `transport` \"nccl\""
        );
        Ok((Job::prepare(gpu)?, current.map(|job| (job.name, job.pe))))
    };
    let (nvshmem, jobs) = share(all_gather, own())?;
    let job_of = |rank: usize| jobs[rank].map(|(name, _)| name);
    if let Some(other) = (0..jobs.len()).find(|&rank| job_of(rank) != job_of(0)) {
        return Err(Error::Value(format!(
            "NVSHMEM starts once in each process, among the ranks of the first group that uses it, and ranks 0 and \
             {other} did not start it together; make a group of all ranks first, or set `transport` to \"nccl\""
        )));
    }
    if let Some(job) = current {
        return Ok((job, jobs.iter().flatten().map(|&(_, pe)| pe).collect()));
    }
    let id = (plan.rank == 0).then(|| nvshmem.new_id().map(|id| id.0)).transpose();
    let (id, gpu, place) = (first_id(all_gather, id.map_err(Error::from))?, gpu.clone(), (plan.rank, plan.ranks()));
    let job = connect_in_time("NVSHMEM", config.timeout, move || Job::start(gpu, NvshmemId(id), name, place));
    Ok((all_succeed(all_gather, job)?, (0..plan.ranks() as u32).collect()))
}

pub(super) fn nvshmem(
    (gpu, stream): (&Arc<Gpu>, &Arc<OwnedStream>),
    plan: &Plan,
    (name, config): (u64, &GroupConfig),
    all_gather: AllGather<'_>,
) -> Result<Arc<dyn GpuTransport>> {
    let (job, pes) = join_job(gpu, plan, (name, config), all_gather)?;
    let (most_peers, peers) = find_peers(plan, all_gather)?;
    let ((), offers) = share(all_gather, Ok(((), job.offer(&pes))))?;
    let Some(region) = choose_region(&offers) else {
        return Err(Error::Value(format!(
            "NVSHMEM's heap has room for {REGIONS} groups, and all of it is taken, by open groups or by closed ones \
             with other ranks; close one on all its ranks, or set `transport` to \"nccl\""
        )));
    };
    let peers: Vec<_> = peers.into_iter().map(|(peer, index)| [peer, pes[peer] as usize, index]).collect();
    let lease = all_succeed(all_gather, job.lease(region, &pes))?;
    let (was_used, made) = (lease.was_used, NvshmemTransport::new(lease, stream.clone(), &peers, most_peers));
    let transport = Arc::new(all_succeed(all_gather, made)?);

    // Each step ends on every rank before the next starts on any.
    let mut step = |step: Step| {
        let own = transport.clone();
        all_succeed(all_gather, connect_in_time("NVSHMEM", config.timeout, move || step(&own)))
            .inspect_err(|_| transport.stop())
    };
    first_steps(was_used).try_for_each(|task| step(Box::new(move |own| own.run(task))))?;
    let (gpu, rank, bytes) = (gpu.clone(), plan.rank, 2 * plan.ranks() * size_of::<u64>());
    step(Box::new(move |own| own.prove(&PinnedBuffer::zeroed(&gpu, bytes)?, rank, name)))?;
    Ok(transport)
}
