//! The inter-node part of one exchange, from its send phase to its receive phase.

use std::{collections::VecDeque, fmt, sync::Arc};

use expertway_jit::Event;

use super::kernels::NetworkKernel;
use super::layout::{EXACT, Granularity, NetworkContext, NetworkState};
use super::network::Network;
use super::plan::Segment;
use crate::base::{Memory, Result, Scratch};
use crate::exchange::intranode::Node;
use crate::exchange::layout::{BufferLayout, Header, Operands, Step, Tables};
use crate::exchange::transport::{Chunk, Mark};
use crate::exchange::waiter::call_out;
use crate::runtime::{Device, Owner};

/// With exact sizes, the most bytes of a send buffer in one transfer, and of a relay rank's batch in one round.
const CHUNK_BYTES: usize = 4 << 20;
const ROUND_BYTES: usize = 16 << 20;

/// The sizes of a route's send buffers in each [`Granularity`]: this rank's for each node, and those that it relays.
pub(super) struct SendBuffers {
    pub own: Vec<[u32; 3]>,
    pub relayed: Vec<[u32; 3]>,
    /// As in [`Header`].
    pub batch: u32,
    /// Owns the inner tables.
    pub _memory: Owner,
}

/// What a route across nodes has besides its outer tables.
#[derive(Clone)]
pub(crate) struct InternodeRoute {
    pub(super) buffers: Arc<SendBuffers>,
    pub(super) tables: Tables,
    pub(super) top_k: u32,
    pub(super) most_tokens: u32,
}

impl fmt::Debug for InternodeRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InternodeRoute").finish_non_exhaustive()
    }
}

pub(super) fn lengths(sizes: &[[u32; 3]], granularity: Granularity) -> Vec<usize> {
    sizes.iter().map(|sizes| sizes[granularity as usize] as usize).collect()
}

pub(super) fn total(sizes: &[[u32; 3]], granularity: Granularity) -> usize {
    lengths(sizes, granularity).iter().sum()
}

pub(crate) struct InternodeExchange {
    pub outer: Step,
    pub(super) network: Arc<Network>,
    pub(super) context: NetworkContext,
    pub(super) buffers: Option<Arc<SendBuffers>>,
    /// The kernel that ends a combine.
    pub sum: NetworkKernel,
    /// Transfers that the device has not waited for, each with the first of the relay rank's tokens that needs it.
    pub(super) marks: VecDeque<(usize, Mark)>,
    scratch: Vec<Owner>,
    has_ended: bool,
}

impl Drop for InternodeExchange {
    fn drop(&mut self) {
        if !self.has_ended {
            self.network.keep_alive(std::mem::take(&mut self.scratch));
        }
    }
}

impl InternodeExchange {
    pub(super) fn new(network: &Arc<Network>, outer: Step, batch: u32, granularity: Granularity) -> Self {
        let (context, (marks, scratch)) =
            (NetworkContext { granularity: granularity as u32, ..network.context }, Default::default());
        let outer = Step { header: Header { batch, ..outer.header }, ..outer };
        Self {
            outer,
            network: network.clone(),
            context,
            buffers: None,
            sum: NetworkKernel::Sum,
            marks,
            scratch,
            has_ended: false,
        }
    }

    /// Sends a step that moves no rows.
    pub fn barrier(device: &Device, network: &Arc<Network>, outer: Step) -> Result<Self> {
        let mut internode = Self::new(network, outer, EXACT, Granularity::Node);
        internode.shake_hands(device, [NetworkState::Handshake, NetworkState::Idle])?;
        internode.marks.push_back((0, network.mark()?));
        Ok(internode)
    }

    pub fn is_exact(&self) -> bool {
        self.outer.header.batch == EXACT
    }

    /// The node's step, before its tables are known.
    pub(super) fn inner(
        &self,
        node: &Node<'_>,
        top_k: u32,
        layout: impl FnOnce(&Step) -> Result<BufferLayout>,
    ) -> Result<Step> {
        let world = &self.outer.comm;
        let comm = node.comm.within(world, self.network.plan.node_experts(world.experts as usize));
        let header = Header { experts: comm.experts, top_k, ..self.outer.header };
        let step = Step { comm, header, likely_tokens: u32::MAX, ..self.outer };
        let mut layout = layout(&step)?;
        if self.is_exact() {
            layout.capacity = layout.capacity.min(ROUND_BYTES.div_ceil(layout.pitch as usize) as u32);
        }
        Ok(Step { layout, ..step })
    }

    /// Allocates memory that lives until the exchange has been received.
    pub(super) fn allocate<T>(&mut self, device: &Device, lay_out: impl Fn(&mut Scratch) -> T) -> Result<T> {
        let (address, owner) = call_out(|| device.allocate(Scratch::measure(&lay_out), false))?;
        self.scratch.push(owner);
        Ok(lay_out(&mut Scratch::at(address)))
    }

    fn shake_hands(&self, device: &Device, [state, next]: [NetworkState; 2]) -> Result<()> {
        let context = NetworkContext { state: state as u32, next_state: next as u32, ..self.context };
        self.network.follow(self.network.record(device)?.as_ref())?;
        // SAFETY: the tables are those of the route, which outlives the exchange unless that fails.
        unsafe { self.network.shake_hands(device, &self.outer, &context) }
    }

    /// Starts the handshake. The host waits for it if `waits`, and always on the CPU, where sizes must never differ.
    pub(super) fn open(&self, device: &Device, waits: bool) -> Result<()> {
        self.shake_hands(device, [NetworkState::Handshake, NetworkState::Transferring])?;
        if waits || device.memory() == Memory::Host { self.network.wait(&self.network.mark()?) } else { Ok(()) }
    }

    /// Starts transfers of scratch memory, once the device has reached the event `after`.
    pub(super) fn transfer(&self, after: Option<&Event>, transfers: &[Chunk]) -> Result<()> {
        self.network.follow(after)?;
        // SAFETY: the network keeps the memory alive if the exchange fails.
        unsafe { self.network.transfer(transfers) }
    }

    /// Sends the completion, which tells the peers that this rank has not failed. `first` is as in `marks`.
    pub(super) fn complete(&mut self, device: &Device, first: usize) -> Result<()> {
        self.shake_hands(device, [NetworkState::Completing, NetworkState::Idle])?;
        self.marks.push_back((first, self.network.mark()?));
        Ok(())
    }

    /// Cuts the send buffers into stages, so that the node can work during the transfers. Fixed sizes take one stage.
    pub(super) fn stages(&self, buffers: &SendBuffers, granularity: Granularity) -> Vec<Vec<Segment>> {
        let plan = &self.network.plan;
        let whole = plan.send_buffers(&lengths(&buffers.own, granularity), &lengths(&buffers.relayed, granularity));
        let chunk = CHUNK_BYTES.div_ceil(self.context.pitch as usize);
        if self.is_exact() { plan.stages(&whole, chunk) } else { vec![whole] }
    }

    /// This rank's chunks for `segments`, each send before its receive. `own` and `relayed` are the buffers' addresses.
    /// Their units are those of `granularity`, unless they have no padding.
    pub(super) fn chunks(
        &self,
        segments: &[Segment],
        [own, relayed]: [u64; 2],
        (unit_bytes, granularity): (usize, Option<Granularity>),
        outward: bool,
    ) -> Vec<Chunk> {
        let (plan, padded) = (&self.network.plan, granularity.filter(|_| !self.is_exact()));
        let ends = |&Segment { peer, count, own: own_at, relayed: relayed_at }: &Segment| {
            let end = |position: Option<usize>, start: u64, buffer: usize, sends| {
                let size = |granularity| self.outer.tables.used_sizes + 4 * (3 * buffer + granularity as usize) as u64;
                let (address, used) = (start as usize + position? * unit_bytes, padded.map(|g| (size(g), unit_bytes)));
                Some(Chunk { peer, sends, address, bytes: count * unit_bytes, used })
            };
            let own = end(own_at, own, plan.node_of(peer), outward);
            let relayed = end(relayed_at, relayed, plan.ranks() + peer, !outward);
            if outward { [own, relayed] } else { [relayed, own] }
        };
        segments.iter().flat_map(ends).flatten().collect()
    }

    /// Makes the device wait until the relay rank's first `tokens` have arrived.
    pub fn await_tokens(&mut self, device: &Device, tokens: usize) -> Result<()> {
        let needed = self.marks.iter().rposition(|&(first, _)| first < tokens);
        let last = needed.and_then(|last| self.marks.drain(..=last).next_back());
        last.map_or(Ok(()), |(_, mark)| self.network.join(device, &mark))
    }

    /// Makes it wait for all transfers.
    pub fn end(&mut self, device: &Device) -> Result<()> {
        self.marks.drain(..).next_back().map_or(Ok(()), |(_, mark)| self.network.join(device, &mark))?;
        self.has_ended = true;
        Ok(())
    }

    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the kernel.
    pub unsafe fn run(&self, kernel: NetworkKernel, device: &Device, step: &Step, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise, and the context points to the network's memory or to scratch.
        unsafe { kernel.run(device, step, operands, &self.context) }
    }

    /// The route of a dispatch whose inner step has been received.
    pub fn route(&self, inner: &Step) -> Option<InternodeRoute> {
        let Step { tables, header, most_tokens, .. } = *inner;
        Some(InternodeRoute { buffers: self.buffers.clone()?, tables, top_k: header.top_k, most_tokens })
    }
}
