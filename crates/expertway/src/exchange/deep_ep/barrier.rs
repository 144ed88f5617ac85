//! Steps that move no rows: a barrier, or a placeholder for a call whose arguments were refused.

use super::options::StepOptions;
use crate::base::Result;
use crate::exchange::group::ExpertGroup;
use crate::exchange::group::call::{Crossing, PendingExchange};
use crate::exchange::layout::{BufferLayout, Header, Kind, Operands, Step, Tables};
use crate::runtime::Device;

/// A step with no rows that has been sent. Dropping it ends the group.
#[derive(Debug)]
#[must_use = "every rank waits until this one has received the exchange"]
pub struct Barrier(PendingExchange);

impl Barrier {
    /// Starts a barrier or, given a `refusal`, stands in for the refused call. The group survives if all ranks refuse
    /// the call. Otherwise it ends, and each rank learns the reason.
    ///
    /// # Safety
    /// The tensors of `options` stay valid until the device has run both phases.
    pub unsafe fn send(
        group: &ExpertGroup,
        device: &Device,
        refusal: Option<&str>,
        options: StepOptions<'_>,
    ) -> Result<Self> {
        group.0.send(device, |call| {
            refusal.inspect(|reason| group.0.notifier.explain_refusal(reason));
            let kind = if refusal.is_some() { Kind::Refusal } else { Kind::Barrier };
            let (header, layout) = (Header { kind: kind as u32, ..Header::default() }, BufferLayout::default());
            let step = Step::new(group.0.world, Tables::default(), BufferLayout { capacity: 1, ..layout }, header, 0);
            // SAFETY: the caller's promise, and there are neither tables nor rows.
            unsafe { call.send(options.apply(device, step)?, Operands::default(), Crossing::Barrier) }.map(Self)
        })
    }

    /// Waits, on the device, until every rank has sent it.
    pub fn receive(mut self, device: &Device) -> Result<()> {
        self.0.group.clone().with_call(device, |call| {
            call.begin_receive(&mut self.0)?;
            // SAFETY: `begin_receive` has run, and the step has neither tables nor rows.
            unsafe { call.finish_receive(&mut self.0, &Operands::default()) }
        })
    }
}
