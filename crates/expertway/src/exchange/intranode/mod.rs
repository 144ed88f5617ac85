//! The exchange within a node, whose ranks map one another's windows: NVLink between GPUs, shared memory between CPUs.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod notifier;
pub(crate) mod rendezvous;
pub(crate) mod socket;
pub(crate) mod status;
mod tables;
pub(crate) mod window;

use self::notifier::Notices;
use super::{
    layout::{Operands, Step, Team},
    protocol::Half,
};
use crate::{
    base::error::Result,
    runtime::device::{Device, Target},
};

/// Runs the steps of this rank's node, on either back end, for the length of one call.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    pub device: &'a Device,
    pub team: &'a Team,
    pub notices: &'a Notices,
    /// Whether the call is being captured in a CUDA graph.
    pub captured: bool,
}

impl Node<'_> {
    /// Waits until a half may use its buffers.
    ///
    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the half.
    pub unsafe fn open(&self, step: &Step, half: Half, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise. The windows are mapped, since the group has not left.
        unsafe {
            match &self.device.0 {
                Target::Cpu => cpu::open(step, half, operands, self.notices),
                Target::Cuda(cuda) => cuda::open(cuda, step, half, operands),
            }
        }
    }

    /// Moves a half's rows, and tells the other ranks.
    ///
    /// # Safety
    /// As for [`Self::open`], which came just before.
    pub unsafe fn work(&self, step: &Step, half: Half, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.device.0 {
                Target::Cpu => cpu::work(step, half, operands, self.notices),
                Target::Cuda(cuda) => cuda::work(cuda, step, half, operands)?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::open`].
    pub unsafe fn run(&self, step: &Step, half: Half, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.open(step, half, operands).and_then(|()| self.work(step, half, operands)) }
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
                        return cuda::run_late_rounds(cuda, &step, sent, received);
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
