//! The orchestrator: takes an exchange from its send to its receive, within the node and across the network.

use std::fmt;
use std::sync::{Arc, MutexGuard};

use super::shared::{Shared, State};
use crate::base::{Error, Result, require};
use crate::exchange::internode::{Granularity, InternodeExchange, InternodeRoute, NetworkKernel};
use crate::exchange::intranode::Node;
use crate::exchange::layout::{DEPTH, Operands, Step, Totals};
use crate::exchange::protocol::Phase;
use crate::runtime::{Device, Target};

/// An exchange in flight. Dropping it unreceived ends the group.
pub(crate) struct PendingExchange {
    pub group: Arc<Shared>,
    pub step: Step,
    /// What it sends, for the rounds after the first.
    sent: Operands,
    /// Set across nodes. For a dispatch, `step` and `sent` are then those of the node's own exchange.
    pub internode: Option<InternodeExchange>,
    is_received: bool,
}

impl PendingExchange {
    /// The step of the whole group.
    pub fn outer(&self) -> &Step {
        self.internode.as_ref().map_or(&self.step, |internode| &internode.outer)
    }
}

impl Drop for PendingExchange {
    fn drop(&mut self) {
        if !self.is_received {
            self.group.give_up("it dropped an exchange that it had not received");
        }
    }
}

impl fmt::Debug for PendingExchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingExchange").field("ticket", &self.step.ticket).finish_non_exhaustive()
    }
}

/// What a step needs to cross the network, if the group has one. A dispatch without a route makes a new one.
pub(crate) enum Crossing<'a> {
    Dispatch { route: Option<&'a InternodeRoute>, exact: bool },
    Combine { route: Option<&'a InternodeRoute>, summed: &'a Operands, terms: (Granularity, bool) },
    Barrier,
}

/// Exclusive use of a group that has not failed, for the length of one call.
pub(crate) struct Call<'g> {
    pub group: &'g Arc<Shared>,
    pub device: &'g Device,
    /// Whether the call is being captured in a CUDA graph.
    pub captured: bool,
    state: MutexGuard<'g, State>,
}

impl Shared {
    /// Runs a call, and ends the group if it fails.
    pub fn with_call<T>(self: &Arc<Self>, device: &Device, body: impl FnOnce(&mut Call<'_>) -> Result<T>) -> Result<T> {
        let run = || {
            self.check_device(device)?;
            let _admission = self.guard.admit()?;
            let mut call = Call { group: self, device, captured: false, state: self.lock()? };
            self.notifier.check()?;
            if let (Some(stream_order), Target::Cuda(cuda)) = (&mut call.state.stream_order, &device.0) {
                call.captured = stream_order.enter(cuda)?;
            }
            let outcome = body(&mut call);
            if let (Some(stream_order), false) = (&call.state.stream_order, call.captured) {
                stream_order.mark()?;
            }
            outcome
        };
        run().inspect_err(|error| self.give_up(error))
    }

    /// The same for a call that sends. The group survives too many exchanges in flight, since every rank refuses that
    /// alike. A group that is sized in bytes survives any refusal, and its caller then tells the other ranks.
    pub fn send<T>(self: &Arc<Self>, device: &Device, body: impl FnOnce(&mut Call<'_>) -> Result<T>) -> Result<T> {
        self.with_call(device, |call| match call.require_free_buffer().map(|()| body(call)) {
            Ok(Err(refusal @ (Error::Value(_) | Error::Type(_)))) if self.node.sized_in_bytes != 0 => Ok(Err(refusal)),
            Ok(outcome) => outcome.map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        })?
    }
}

impl<'g> Call<'g> {
    fn node(&self) -> Node<'g> {
        Node { device: self.device, comm: &self.group.node, notifier: &self.group.notifier, captured: self.captured }
    }

    fn require_free_buffer(&self) -> Result<()> {
        let count = self.state.in_flight.len();
        require!(
            count < DEPTH,
            "{count} exchanges are in flight, which is the most; receive the first before sending another"
        );
        Ok(())
    }

    /// Gives a ticket to a step that is about to be sent. [`Self::track`] then counts it as in flight.
    pub fn assign_ticket(&mut self, step: Step) -> Result<Step> {
        require!(
            self.state.in_flight.iter().all(|&(_, alone)| !alone),
            "the exchange in flight goes in rounds, or is half received, and so cannot overlap another; finish it first"
        );
        self.state.tickets += 1;
        Ok(Step { ticket: self.state.tickets, ..step })
    }

    pub fn track(&mut self, step: Step, sent: Operands, internode: Option<InternodeExchange>) -> PendingExchange {
        let tokens = if step.most_tokens == u32::MAX { step.header.tokens } else { step.most_tokens };
        self.state.in_flight.push_back((step.ticket, internode.is_none() && tokens > step.layout.capacity));
        PendingExchange { group: self.group.clone(), step, sent, internode, is_received: false }
    }

    /// Gives a step its ticket, and sends its first round.
    ///
    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the exchange's last round.
    pub unsafe fn send(&mut self, step: Step, sent: Operands, crossing: Crossing<'_>) -> Result<PendingExchange> {
        let (step, node) = (self.assign_ticket(step)?, self.node());
        // SAFETY: the caller's promise.
        unsafe {
            match (&self.group.network, crossing) {
                (Some(network), Crossing::Dispatch { route, exact }) => {
                    let (internode, inner, batch) =
                        InternodeExchange::dispatch(&node, network, (step, &sent), route, exact)?;
                    Ok(self.track(inner, batch, Some(internode)))
                }
                (Some(network), Crossing::Combine { route: Some(route), summed, terms }) => {
                    let internode = InternodeExchange::combine(&node, network, (step, &sent, summed), route, terms)?;
                    Ok(self.track(step, sent, Some(internode)))
                }
                (Some(network), Crossing::Barrier) => {
                    let internode = InternodeExchange::barrier(self.device, network, step)?;
                    Ok(self.track(Step { comm: self.group.node, ..step }, sent, Some(internode)))
                }
                _ => node.run(&step, Phase::Send, &sent).map(|()| self.track(step, sent, None)),
            }
        }
    }

    /// Waits until every rank has sent the first round. Across nodes, a relay rank first passes it on in its node.
    pub fn begin_receive(&mut self, pending: &mut PendingExchange) -> Result<()> {
        let oldest = self.state.in_flight.front_mut().filter(|(ticket, _)| *ticket == pending.step.ticket);
        require!(oldest.is_some(), "an earlier exchange is still in flight; receive them in the order they were sent");
        oldest.into_iter().for_each(|(_, alone)| *alone = true);
        let (node, PendingExchange { step, sent, internode, .. }) = (self.node(), pending);
        // SAFETY: the promise made when it was sent.
        unsafe {
            match internode {
                None => node.open(step, Phase::Receive, sent),
                Some(_) if step.combines() => Ok(()),
                Some(internode) => {
                    let if_new = |internode: &InternodeExchange, kernel| match step.starts_route() {
                        true => internode.run(kernel, self.device, step, sent),
                        false => Ok(()),
                    };
                    internode.await_tokens(self.device, step.layout.capacity as usize)?;
                    if_new(internode, NetworkKernel::Unpack)?;
                    node.run(step, Phase::Send, sent)?;
                    node.open(step, Phase::Receive, sent)?;
                    if_new(internode, NetworkKernel::OrderSources)
                }
            }
        }
    }

    /// What a dispatch brings, after [`Self::begin_receive`], and each local expert's slots if the step reports them.
    /// On a GPU this is the only wait of the host.
    pub fn totals(&self, step: &Step) -> Result<(Totals, Vec<u32>)> {
        if let Some(stream_order) = &self.state.stream_order {
            stream_order.mark()?;
            stream_order.wait(&self.group.notifier)?;
            self.group.notifier.check()?;
        }
        let block = self.group.notifier.status.block();
        let experts = if step.tells_counts() { step.comm.local_experts as usize } else { 0 };
        // SAFETY: the wait kernel that wrote them has ended, and the next cannot start during this call.
        unsafe {
            let counts = (0..experts).map(|expert| (&raw const (*block).counts[expert]).read_volatile());
            Ok(((&raw const (*block).totals).read_volatile(), counts.collect()))
        }
    }

    /// Receives the first round, and then sends and receives any others.
    ///
    /// # Safety
    /// `begin_receive` has run. The step's tables and `received` are valid on the device until it has run the call.
    pub unsafe fn finish_receive(&mut self, pending: &mut PendingExchange, received: &Operands) -> Result<()> {
        let PendingExchange { step, ref sent, ref mut internode, .. } = *pending;
        let (node, device, exchanges) = (self.node(), self.device, &mut self.state.in_flight);
        exchanges.pop_front();
        require!(
            step.rounds() == 1 || exchanges.is_empty() || internode.is_some(),
            "a batch of {} tokens goes in rounds of {}, and so cannot overlap another exchange; receive each before \
             sending the next, or raise `max_tokens`",
            step.most_tokens,
            step.layout.capacity
        );
        // SAFETY: the caller's promise, and the one made when it was sent.
        unsafe {
            if let Some(internode) = internode.as_mut().filter(|_| step.combines()) {
                internode.end(device)?;
                internode.run(internode.sum, device, &step, received)?;
            } else {
                let next = step.layout.capacity as usize;
                let mut await_next =
                    |done| internode.as_mut().map_or(Ok(()), |internode| internode.await_tokens(device, done + next));
                node.work(&step, Phase::Receive, received)?;
                await_next(next)?;
                node.run_rounds(step, 1, sent, received, &mut await_next)?;
                if let Some(internode) = internode {
                    internode.end(device)?;
                    if internode.is_exact() && !step.is_barrier() {
                        internode.run(NetworkKernel::Verify, device, &step, received)?;
                    }
                }
            }
        }
        pending.is_received = true;
        Ok(())
    }
}
