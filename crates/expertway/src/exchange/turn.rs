//! Runs the halves of steps in their turn, on either back end.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, MutexGuard},
};

use super::{
    cpu,
    group::{Shared, State},
    layout::{DEPTH, Step, Totals},
    network::{Crossing, NetworkKernel},
    operands::Operands,
    protocol::Half,
};
use crate::{
    base::error::{Error, Result, require},
    runtime::device::{Device, Target},
};

/// The exchanges that have been sent and not yet received.
#[derive(Default)]
pub(super) struct InFlight {
    /// Oldest first: each one's ticket, and whether it must finish before another is sent.
    exchanges: VecDeque<(u64, bool)>,
    tickets: u64,
}

impl InFlight {
    pub fn is_empty(&self) -> bool {
        self.exchanges.is_empty()
    }

    fn require_room(&self) -> Result<()> {
        let count = self.exchanges.len();
        require!(
            count < DEPTH,
            "{count} exchanges are in flight, which is the most; receive the first before sending another"
        );
        Ok(())
    }
}

/// An exchange in flight. Dropping it unreceived ends the group.
pub(super) struct Flight {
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
pub(super) struct Turn<'g> {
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

impl Turn<'_> {
    /// Waits until a half may use its buffers.
    ///
    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the half.
    unsafe fn open(&self, step: &Step, half: Half, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise. The windows are mapped, since the group has not left.
        unsafe {
            match &self.device.0 {
                Target::Cpu => cpu::open(step, half, operands, &self.group.notices),
                Target::Cuda(cuda) => super::cuda::open(cuda, step, half, operands),
            }
        }
    }

    /// Moves a half's rows, and tells the other ranks.
    ///
    /// # Safety
    /// As for [`Self::open`], which came just before.
    unsafe fn work(&self, step: &Step, half: Half, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.device.0 {
                Target::Cpu => cpu::work(step, half, operands, &self.group.notices),
                Target::Cuda(cuda) => super::cuda::work(cuda, step, half, operands)?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::open`].
    unsafe fn run(&self, step: &Step, half: Half, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.open(step, half, operands).and_then(|()| self.work(step, half, operands)) }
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
    pub unsafe fn take_off(&mut self, step: Step, operands: Operands) -> Result<Flight> {
        // SAFETY: the caller's promise.
        unsafe { self.run(&step, Half::Send, &operands) }?;
        Ok(self.flight(step, operands, None))
    }

    /// Waits until every rank has sent the first round. Across nodes, a host first sends it.
    pub fn approach(&mut self, flight: &mut Flight) -> Result<()> {
        let oldest = self.state.in_flight.exchanges.front_mut().filter(|(ticket, _)| *ticket == flight.step.ticket);
        require!(oldest.is_some(), "an earlier exchange is still in flight; receive them in the order they were sent");
        oldest.into_iter().for_each(|(_, alone)| *alone = true);
        let Flight { step, sent, crossing, .. } = flight;
        // SAFETY: the promise made when it was sent.
        unsafe {
            match crossing {
                None => self.open(step, Half::Receive, sent),
                Some(_) if step.combines() => Ok(()),
                Some(crossing) => {
                    let if_new = |crossing: &Crossing, kernel| match step.starts_route() {
                        true => crossing.run(kernel, self.device, step, sent),
                        false => Ok(()),
                    };
                    crossing.await_tokens(self.device, step.parts.capacity as usize)?;
                    if_new(crossing, NetworkKernel::Unpack)?;
                    self.run(step, Half::Send, sent)?;
                    self.open(step, Half::Receive, sent)?;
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
        let (device, exchanges) = (self.device, &mut self.state.in_flight.exchanges);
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
                self.work(&step, Half::Receive, received)?;
                await_next(next)?;
                self.run_rounds(step, 1, sent, received, &mut await_next)?;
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

    /// Sends and receives each round from `first` on, and tells `after_round` how many tokens of a batch have then gone.
    ///
    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the last round.
    pub unsafe fn run_rounds(
        &self,
        mut step: Step,
        first: u32,
        sent: &Operands,
        received: &Operands,
        after_round: &mut dyn FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        for round in first..step.rounds() {
            step.header.round = round;
            // SAFETY: the caller's promise.
            unsafe {
                match &self.device.0 {
                    Target::Cpu if round > 0 && cpu::is_idle_round(&step) => break,
                    Target::Cuda(cuda) if round == step.likely_rounds() => {
                        return super::cuda::run_late_rounds(cuda, &step, sent, received);
                    }
                    _ => {}
                }
                self.run(&step, Half::Send, sent)?;
                self.run(&step, Half::Receive, received)?;
            }
            after_round(step.first_token() + step.parts.capacity as usize)?;
        }
        Ok(())
    }
}
