//! The orchestrator: takes an exchange from its send to its receive, within the node and across the network.

use std::{
    fmt,
    sync::{Arc, MutexGuard},
};

use super::shared::{Shared, State};
use crate::{
    base::error::{Error, Result, require},
    exchange::{
        internode::{Crossing, FarRoute, Grain, NetworkKernel},
        intranode::Node,
        layout::{Operands, Step, Totals},
        protocol::Half,
    },
    runtime::device::{Device, Target},
};

/// An exchange in flight. Dropping it unreceived ends the group.
pub(crate) struct Flight {
    pub group: Arc<Shared>,
    pub step: Step,
    /// What it sends, for the rounds after the first.
    sent: Operands,
    /// Across nodes. The step and the operands of a dispatch are then those of the node.
    pub crossing: Option<Crossing>,
    landed: bool,
}

impl Flight {
    /// The step of the whole group.
    pub fn outer(&self) -> &Step {
        self.crossing.as_ref().map_or(&self.step, |crossing| &crossing.outer)
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        if !self.landed {
            self.group.give_up("it dropped an exchange that it had not received");
        }
    }
}

impl fmt::Debug for Flight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flight").field("ticket", &self.step.ticket).finish_non_exhaustive()
    }
}

/// Sole use of a sound group, for one call.
pub(crate) struct Turn<'g> {
    pub group: &'g Arc<Shared>,
    pub device: &'g Device,
    /// Whether the call is being captured in a CUDA graph.
    pub captured: bool,
    state: MutexGuard<'g, State>,
}

impl Shared {
    /// Runs a call, and ends the group if it fails.
    pub fn take_turn<T>(self: &Arc<Self>, device: &Device, call: impl FnOnce(&mut Turn<'_>) -> Result<T>) -> Result<T> {
        let run = || {
            self.check_device(device)?;
            let _caller = self.caller.admit()?;
            let mut turn = Turn { group: self, device, captured: false, state: self.lock()? };
            self.notices.check()?;
            if let (Some(queue), Target::Cuda(cuda)) = (&mut turn.state.queue, &device.0) {
                turn.captured = queue.enter(cuda)?;
            }
            let outcome = call(&mut turn);
            if let (Some(queue), false) = (&turn.state.queue, turn.captured) {
                queue.mark()?;
            }
            outcome
        };
        run().inspect_err(|error| self.give_up(error))
    }

    /// The same for a call that sends. One too many is refused on every rank alike, so the group survives that. A group
    /// that is sized in bytes survives any refusal, of which its caller then tells the other ranks.
    pub fn send<T>(self: &Arc<Self>, device: &Device, call: impl FnOnce(&mut Turn<'_>) -> Result<T>) -> Result<T> {
        self.take_turn(device, |turn| match turn.state.in_flight.require_room().map(|()| call(turn)) {
            Ok(Err(refusal @ (Error::Value(_) | Error::Type(_)))) if self.team.any_shape != 0 => Ok(Err(refusal)),
            Ok(outcome) => outcome.map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        })?
    }
}

impl<'g> Turn<'g> {
    fn node(&self) -> Node<'g> {
        Node { device: self.device, team: &self.group.team, notices: &self.group.notices, captured: self.captured }
    }

    /// Gives a step that is about to be sent its ticket. [`Self::flight`] then counts it as in flight.
    pub fn enrol(&mut self, step: Step) -> Result<Step> {
        let in_flight = &mut self.state.in_flight;
        require!(
            in_flight.exchanges.iter().all(|&(_, alone)| !alone),
            "the exchange in flight goes in rounds, or is half received, and so cannot overlap another; finish it first"
        );
        in_flight.tickets += 1;
        Ok(Step { ticket: in_flight.tickets, ..step })
    }

    pub fn flight(&mut self, step: Step, sent: Operands, crossing: Option<Crossing>) -> Flight {
        let tokens = if step.most_tokens == u32::MAX { step.header.tokens } else { step.most_tokens };
        self.state.in_flight.exchanges.push_back((step.ticket, crossing.is_none() && tokens > step.parts.capacity));
        Flight { group: self.group.clone(), step, sent, crossing, landed: false }
    }

    /// Sends the first round of a step that has been enrolled.
    ///
    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the exchange's last round.
    unsafe fn take_off(&mut self, step: Step, operands: Operands) -> Result<Flight> {
        // SAFETY: the caller's promise.
        unsafe { self.node().run(&step, Half::Send, &operands) }?;
        Ok(self.flight(step, operands, None))
    }

    /// Sends a dispatch, along `route` or a new one.
    ///
    /// # Safety
    /// As for [`Self::take_off`].
    pub unsafe fn send_dispatch(
        &mut self,
        step: Step,
        operands: Operands,
        route: Option<&FarRoute>,
        exact: bool,
    ) -> Result<Flight> {
        // SAFETY: the caller's promise.
        unsafe {
            let Some(lane) = &self.group.lane else { return self.take_off(step, operands) };
            let (crossing, inner, batch) = Crossing::dispatch(&self.node(), lane, (step, &operands), route, exact)?;
            Ok(self.flight(inner, batch, Some(crossing)))
        }
    }

    /// # Safety
    /// As for [`Self::take_off`].
    pub unsafe fn send_combine(
        &mut self,
        (step, sent, summed): (Step, Operands, &Operands),
        route: Option<&FarRoute>,
        grain: Grain,
    ) -> Result<Flight> {
        // SAFETY: the caller's promise.
        unsafe {
            let Some((lane, route)) = self.group.lane.as_ref().zip(route) else { return self.take_off(step, sent) };
            let crossing = Crossing::combine(&self.node(), lane, (step, &sent, summed), route, grain)?;
            Ok(self.flight(step, sent, Some(crossing)))
        }
    }

    /// # Safety
    /// As for [`Self::take_off`].
    pub unsafe fn send_barrier(&mut self, step: Step) -> Result<Flight> {
        // SAFETY: the caller's promise.
        let Some(lane) = &self.group.lane else { return unsafe { self.take_off(step, Operands::none()) } };
        let crossing = Crossing::signal(self.device, lane, step)?;
        Ok(self.flight(Step { team: self.group.team, ..step }, Operands::none(), Some(crossing)))
    }

    /// Waits until every rank has sent the first round. Across nodes, a host first sends it.
    pub fn approach(&mut self, flight: &mut Flight) -> Result<()> {
        let oldest = self.state.in_flight.exchanges.front_mut().filter(|(ticket, _)| *ticket == flight.step.ticket);
        require!(oldest.is_some(), "an earlier exchange is still in flight; receive them in the order they were sent");
        oldest.into_iter().for_each(|(_, alone)| *alone = true);
        let (node, Flight { step, sent, crossing, .. }) = (self.node(), flight);
        // SAFETY: the promise made when it was sent.
        unsafe {
            match crossing {
                None => node.open(step, Half::Receive, sent),
                Some(_) if step.combines() => Ok(()),
                Some(crossing) => {
                    let if_new = |crossing: &Crossing, kernel| match step.starts_route() {
                        true => crossing.run(kernel, self.device, step, sent),
                        false => Ok(()),
                    };
                    crossing.await_tokens(self.device, step.parts.capacity as usize)?;
                    if_new(crossing, NetworkKernel::Unpack)?;
                    node.run(step, Half::Send, sent)?;
                    node.open(step, Half::Receive, sent)?;
                    if_new(crossing, NetworkKernel::OrderSources)
                }
            }
        }
    }

    /// What the dispatch that has just been approached brings. On a GPU this is the one wait of the host.
    pub fn totals(&self) -> Result<Totals> {
        if let Some(queue) = &self.state.queue {
            queue.mark()?;
            queue.wait(&self.group.notices)?;
            self.group.notices.check()?;
        }
        // SAFETY: the gate that wrote them has ended, and the next cannot start during this turn.
        Ok(unsafe { self.group.notices.panel.totals().read_volatile() })
    }

    /// Each local expert's slots, after [`Self::totals`] of a step that tells them.
    pub fn counts(&self, step: &Step) -> Vec<u32> {
        let experts = if step.tells_counts() { step.team.local_experts as usize } else { 0 };
        // SAFETY: as for the totals.
        (0..experts).map(|expert| unsafe { self.group.notices.panel.counts().add(expert).read_volatile() }).collect()
    }

    /// Receives the first round, and then sends and receives any others.
    ///
    /// # Safety
    /// The flight has been approached, and its tables and `received` are valid on the device until it has run the call.
    pub unsafe fn land(&mut self, flight: &mut Flight, received: &Operands) -> Result<()> {
        let Flight { step, ref sent, ref mut crossing, .. } = *flight;
        let (node, device, exchanges) = (self.node(), self.device, &mut self.state.in_flight.exchanges);
        exchanges.pop_front();
        require!(
            step.rounds() == 1 || exchanges.is_empty() || crossing.is_some(),
            "a batch of {} tokens goes in rounds of {}, and so cannot overlap another exchange; receive each before \
             sending the next, or raise `max_tokens`",
            step.most_tokens,
            step.parts.capacity
        );
        // SAFETY: the caller's promise, and the one made when it was sent.
        unsafe {
            if let Some(crossing) = crossing.as_mut().filter(|_| step.combines()) {
                crossing.end(device)?;
                crossing.run(NetworkKernel::Sum, device, &step, received)?;
            } else {
                let next = step.parts.capacity as usize;
                let mut await_next =
                    |done| crossing.as_mut().map_or(Ok(()), |crossing| crossing.await_tokens(device, done + next));
                node.work(&step, Half::Receive, received)?;
                await_next(next)?;
                node.run_rounds(step, 1, sent, received, &mut await_next)?;
                if let Some(crossing) = crossing {
                    crossing.end(device)?;
                    if crossing.is_exact() && !step.signals() {
                        crossing.run(NetworkKernel::Verify, device, &step, received)?;
                    }
                }
            }
        }
        flight.landed = true;
        Ok(())
    }
}
