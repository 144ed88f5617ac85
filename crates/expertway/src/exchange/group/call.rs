//! The orchestrator: takes an exchange from its send to its receive, within the node and across the network.

use std::fmt;
use std::sync::{Arc, MutexGuard};

use super::shared::{Shared, State};
use crate::base::{Error, Result, require};
use crate::exchange::internode::{Granularity, InternodeExchange, InternodeRoute, NetworkKernel};
use crate::exchange::intranode::Node;
use crate::exchange::layout::{Operands, Step, Totals};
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
        self.with_call(device, |call| match call.state.in_flight.require_free_buffer().map(|()| body(call)) {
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

    /// Gives a ticket to a step that is about to be sent. [`Self::track`] then counts it as in flight.
    pub fn assign_ticket(&mut self, step: Step) -> Result<Step> {
        let in_flight = &mut self.state.in_flight;
        require!(
            in_flight.exchanges.iter().all(|&(_, alone)| !alone),
            "the exchange in flight goes in rounds, or is half received, and so cannot overlap another; finish it first"
        );
        in_flight.tickets += 1;
        Ok(Step { ticket: in_flight.tickets, ..step })
    }

    pub fn track(&mut self, step: Step, sent: Operands, internode: Option<InternodeExchange>) -> PendingExchange {
        let tokens = if step.most_tokens == u32::MAX { step.header.tokens } else { step.most_tokens };
        self.state.in_flight.exchanges.push_back((step.ticket, internode.is_none() && tokens > step.layout.capacity));
        PendingExchange { group: self.group.clone(), step, sent, internode, is_received: false }
    }

    /// Sends the first round of a step that has its ticket, in a group of one node.
    ///
    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the exchange's last round.
    unsafe fn send_in_node(&mut self, step: Step, operands: Operands) -> Result<PendingExchange> {
        // SAFETY: the caller's promise.
        unsafe { self.node().run(&step, Phase::Send, &operands) }?;
        Ok(self.track(step, operands, None))
    }

    /// Sends a dispatch, along `route` or a new one.
    ///
    /// # Safety
    /// As for [`Self::send_in_node`].
    pub unsafe fn send_dispatch(
        &mut self,
        step: Step,
        operands: Operands,
        route: Option<&InternodeRoute>,
        exact: bool,
    ) -> Result<PendingExchange> {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(network) = &self.group.network else { return self.send_in_node(step, operands) };
            let (internode, inner, batch) =
                InternodeExchange::dispatch(&self.node(), network, (step, &operands), route, exact)?;
            Ok(self.track(inner, batch, Some(internode)))
        }
    }

    /// # Safety
    /// As for [`Self::send_in_node`].
    pub unsafe fn send_combine(
        &mut self,
        (step, sent, summed): (Step, Operands, &Operands),
        route: Option<&InternodeRoute>,
        granularity: Granularity,
    ) -> Result<PendingExchange> {
        // SAFETY: the caller's promise.
        unsafe {
            let Some((network, route)) = self.group.network.as_ref().zip(route) else {
                return self.send_in_node(step, sent);
            };
            let internode =
                InternodeExchange::combine(&self.node(), network, (step, &sent, summed), route, granularity)?;
            Ok(self.track(step, sent, Some(internode)))
        }
    }

    /// # Safety
    /// As for [`Self::send_in_node`].
    pub unsafe fn send_barrier(&mut self, step: Step) -> Result<PendingExchange> {
        // SAFETY: the caller's promise.
        let Some(network) = &self.group.network else { return unsafe { self.send_in_node(step, Operands::none()) } };
        let internode = InternodeExchange::barrier(self.device, network, step)?;
        Ok(self.track(Step { comm: self.group.node, ..step }, Operands::none(), Some(internode)))
    }

    /// Waits until every rank has sent the first round. Across nodes, a relay rank first passes it on in its node.
    pub fn begin_receive(&mut self, pending: &mut PendingExchange) -> Result<()> {
        let oldest = self.state.in_flight.exchanges.front_mut().filter(|(ticket, _)| *ticket == pending.step.ticket);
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

    /// What a dispatch brings, after [`Self::begin_receive`]. On a GPU this is the only wait of the host.
    pub fn totals(&self) -> Result<Totals> {
        if let Some(stream_order) = &self.state.stream_order {
            stream_order.mark()?;
            stream_order.wait(&self.group.notifier)?;
            self.group.notifier.check()?;
        }
        // SAFETY: the wait kernel that wrote them has ended, and the next cannot start during this call.
        Ok(unsafe { self.group.notifier.status.totals().read_volatile() })
    }

    /// Each local expert's slots, after [`Self::totals`], if the step reports them.
    pub fn counts(&self, step: &Step) -> Vec<u32> {
        let experts = if step.tells_counts() { step.comm.local_experts as usize } else { 0 };
        // SAFETY: as for the totals.
        (0..experts).map(|expert| unsafe { self.group.notifier.status.counts().add(expert).read_volatile() }).collect()
    }

    /// Receives the first round, and then sends and receives any others.
    ///
    /// # Safety
    /// `begin_receive` has run. The step's tables and `received` are valid on the device until it has run the call.
    pub unsafe fn finish_receive(&mut self, pending: &mut PendingExchange, received: &Operands) -> Result<()> {
        let PendingExchange { step, ref sent, ref mut internode, .. } = *pending;
        let (node, device, exchanges) = (self.node(), self.device, &mut self.state.in_flight.exchanges);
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
                internode.run(NetworkKernel::Sum, device, &step, received)?;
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
