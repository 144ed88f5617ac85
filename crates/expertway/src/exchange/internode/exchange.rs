//! An exchange's way across the network, from its sending half to its receiving one.

use std::{collections::VecDeque, fmt, sync::Arc};

use expertway_jit::{Event, Transfer};

use super::{
    kernels::NetworkKernel,
    layout::{EXACT, Grain, Phase, Relay},
    network::Lane,
    plan::Hop,
};
use crate::{
    base::{error::Result, scratch::Scratch, tensor::Memory},
    exchange::{
        intranode::Node,
        layout::{Header, Operands, Parts, Step, Tables},
        transport::Mark,
        waiter::call_out,
    },
    runtime::device::{Device, Owner},
};

/// With exact sizes, the most of one stream in one transfer, and of a host's batch in one round of its node.
const CHUNK_BYTES: usize = 4 << 20;
const ROUND_BYTES: usize = 16 << 20;

/// The size of a route's streams in each [`Grain`]: this rank's for each node, and those of its guests.
pub(super) struct Streams {
    pub own: Vec<[u32; 3]>,
    pub hosted: Vec<[u32; 3]>,
    /// As in [`Header`].
    pub batch: u32,
    /// Of the inner tables.
    pub _memory: Owner,
}

/// What a route across nodes has besides its outer tables.
#[derive(Clone)]
pub(crate) struct FarRoute {
    pub(super) streams: Arc<Streams>,
    pub(super) tables: Tables,
    pub(super) top_k: u32,
    pub(super) most_tokens: u32,
}

impl fmt::Debug for FarRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FarRoute").finish_non_exhaustive()
    }
}

pub(super) fn lengths(sizes: &[[u32; 3]], grain: Grain) -> Vec<usize> {
    sizes.iter().map(|sizes| sizes[grain as usize] as usize).collect()
}

pub(super) fn total(sizes: &[[u32; 3]], grain: Grain) -> usize {
    lengths(sizes, grain).iter().sum()
}

pub(crate) struct Crossing {
    pub outer: Step,
    pub(super) lane: Arc<Lane>,
    pub(super) relay: Relay,
    pub(super) streams: Option<Arc<Streams>>,
    /// Transfers that the device has not waited for, each with the first of the host's tokens that needs it.
    pub(super) marks: VecDeque<(usize, Mark)>,
    scratch: Vec<Owner>,
    has_ended: bool,
}

impl Drop for Crossing {
    fn drop(&mut self) {
        if !self.has_ended {
            self.lane.adopt(std::mem::take(&mut self.scratch));
        }
    }
}

impl Crossing {
    pub(super) fn new(lane: &Arc<Lane>, outer: Step, batch: u32, grain: Grain) -> Self {
        let (relay, (marks, scratch)) = (Relay { grain: grain as u32, ..lane.relay }, Default::default());
        let outer = Step { header: Header { batch, ..outer.header }, ..outer };
        Self { outer, lane: lane.clone(), relay, streams: None, marks, scratch, has_ended: false }
    }

    /// Sends a step that moves no rows.
    pub fn signal(device: &Device, lane: &Arc<Lane>, outer: Step) -> Result<Self> {
        let mut crossing = Self::new(lane, outer, EXACT, Grain::Node);
        crossing.greet(device, [Phase::Greeting, Phase::Idle])?;
        crossing.marks.push_back((0, lane.mark()?));
        Ok(crossing)
    }

    pub fn is_exact(&self) -> bool {
        self.outer.header.batch == EXACT
    }

    /// The node's step, before its tables are known.
    pub(super) fn inner(
        &self,
        node: &Node<'_>,
        top_k: u32,
        parts: impl FnOnce(&Step) -> Result<Parts>,
    ) -> Result<Step> {
        let world = &self.outer.team;
        let team = node.team.within(world, self.lane.plan.node_experts(world.experts as usize));
        let header = Header { experts: team.experts, top_k, ..self.outer.header };
        let step = Step { team, header, likely_tokens: u32::MAX, ..self.outer };
        let mut parts = parts(&step)?;
        if self.is_exact() {
            parts.capacity = parts.capacity.min(ROUND_BYTES.div_ceil(parts.pitch as usize) as u32);
        }
        Ok(Step { parts, ..step })
    }

    /// Memory until the exchange has been received.
    pub(super) fn allocate<T>(&mut self, device: &Device, lay_out: impl Fn(&mut Scratch) -> T) -> Result<T> {
        let (address, owner) = call_out(|| device.allocate(Scratch::measure(&lay_out), false))?;
        self.scratch.push(owner);
        Ok(lay_out(&mut Scratch::at(address)))
    }

    fn greet(&self, device: &Device, [phase, next]: [Phase; 2]) -> Result<()> {
        let relay = Relay { phase: phase as u32, next_phase: next as u32, ..self.relay };
        self.lane.follow(self.lane.note(device)?.as_ref())?;
        // SAFETY: the tables are those of the route, which outlives the exchange unless that fails.
        unsafe { self.lane.greet(device, &self.outer, &relay) }
    }

    /// Greets the peers, and waits for theirs if `waits`. So does the CPU, whose wire cannot bear sizes that differ.
    pub(super) fn open(&self, device: &Device, waits: bool) -> Result<()> {
        self.greet(device, [Phase::Greeting, Phase::Moving])?;
        if waits || device.memory() == Memory::Host { self.lane.wait(&self.lane.mark()?) } else { Ok(()) }
    }

    /// Starts transfers of scratch memory, once the device has come as far as has been noted.
    pub(super) fn transfer(&self, noted: Option<&Event>, transfers: &[Transfer]) -> Result<()> {
        self.lane.follow(noted)?;
        // SAFETY: the lane adopts the memory if the exchange fails.
        unsafe { self.lane.transfer(transfers) }
    }

    /// Tells the peers, after the last transfer, that this rank has not failed. `first` is as in `marks`.
    pub(super) fn seal(&mut self, device: &Device, first: usize) -> Result<()> {
        self.greet(device, [Phase::Sealing, Phase::Idle])?;
        self.marks.push_back((first, self.lane.mark()?));
        Ok(())
    }

    /// The streams' rows or terms, cut up so that the node can work while they cross. Fixed sizes are not.
    pub(super) fn stages(&self, streams: &Streams, grain: Grain) -> Vec<Vec<Hop>> {
        let whole = self.lane.plan.streams(&lengths(&streams.own, grain), &lengths(&streams.hosted, grain));
        let chunk = CHUNK_BYTES.div_ceil(self.relay.pitch as usize);
        if self.is_exact() { self.lane.plan.stages(&whole, chunk) } else { vec![whole] }
    }

    /// Makes the device wait until the host's first `tokens` have arrived.
    pub fn await_tokens(&mut self, device: &Device, tokens: usize) -> Result<()> {
        let needed = self.marks.iter().rposition(|&(first, _)| first < tokens);
        let last = needed.and_then(|last| self.marks.drain(..=last).next_back());
        last.map_or(Ok(()), |(_, mark)| self.lane.join(device, &mark))
    }

    /// Makes it wait for all transfers.
    pub fn end(&mut self, device: &Device) -> Result<()> {
        self.marks.drain(..).next_back().map_or(Ok(()), |(_, mark)| self.lane.join(device, &mark))?;
        self.has_ended = true;
        Ok(())
    }

    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the kernel.
    pub unsafe fn run(&self, kernel: NetworkKernel, device: &Device, step: &Step, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise, and the relay's memory is the lane's or scratch.
        unsafe { kernel.run(device, step, operands, &self.relay) }
    }

    /// The route of a dispatch whose inner step has been received.
    pub fn route(&self, inner: &Step) -> Option<FarRoute> {
        let Step { tables, header, most_tokens, .. } = *inner;
        Some(FarRoute { streams: self.streams.clone()?, tables, top_k: header.top_k, most_tokens })
    }
}

/// Both ends of each hop that are this rank's, the sending one first. `own` and `hosted` are where those streams start.
pub(super) fn transfers(hops: &[Hop], [own, hosted]: [u64; 2], unit_bytes: usize, outward: bool) -> Vec<Transfer> {
    let ends = |hop: &Hop| {
        let end = |place: Option<usize>, start: u64, sends| {
            Some(Transfer {
                peer: hop.peer,
                sends,
                address: start as usize + place? * unit_bytes,
                bytes: hop.count * unit_bytes,
            })
        };
        let [own, hosted] = [end(hop.own, own, outward), end(hop.hosted, hosted, !outward)];
        if outward { [own, hosted] } else { [hosted, own] }
    };
    hops.iter().flat_map(ends).flatten().collect()
}
