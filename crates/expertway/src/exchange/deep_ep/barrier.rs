//! Steps that move no rows: a barrier, and the stand-in for a call that has been refused.

use super::options::Watch;
use crate::{
    base::error::Result,
    exchange::{
        group::{ExpertGroup, call::Flight},
        layout::{Header, Kind, Operands, Parts, Step, Tables},
    },
    runtime::device::Device,
};

/// A step with no rows that has been sent. Dropping it ends the group.
#[derive(Debug)]
#[must_use = "every rank waits until this one has received the exchange"]
pub struct Signal(Flight);

impl Signal {
    /// Starts a barrier or, given the reason for a refusal, takes the refused call's place. If all ranks refuse it the
    /// group stays sound, and otherwise each learns the reason.
    ///
    /// # Safety
    /// The tensors of `watch` stay valid until the device has run both halves.
    pub unsafe fn send(group: &ExpertGroup, device: &Device, refusal: Option<&str>, watch: Watch<'_>) -> Result<Self> {
        group.0.send(device, |turn| {
            refusal.inspect(|reason| group.0.notices.explain_refusal(reason));
            let kind = if refusal.is_some() { Kind::Refusal } else { Kind::Barrier };
            let (header, parts) = (Header { kind: kind as u32, ..Header::default() }, Parts::default());
            let step = Step::new(group.0.world, Tables::default(), Parts { capacity: 1, ..parts }, header, 0);
            let step = turn.enrol(watch.apply(device, step)?)?;
            // SAFETY: the caller's promise, and there are neither tables nor rows.
            unsafe { turn.send_barrier(step) }.map(Self)
        })
    }

    /// Waits, on the device, until every rank has sent it.
    pub fn receive(mut self, device: &Device) -> Result<()> {
        self.0.group.clone().take_turn(device, |turn| {
            turn.approach(&mut self.0)?;
            // SAFETY: the flight has been approached, and has neither tables nor rows.
            unsafe { turn.land(&mut self.0, &Operands::none()) }
        })
    }
}
