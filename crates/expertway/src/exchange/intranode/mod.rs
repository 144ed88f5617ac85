//! The exchange within a node, whose ranks map one another's windows: NVLink between GPUs, shared memory between CPUs.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod notifier;
pub(crate) mod overlap;
pub(crate) mod proof;
pub(crate) mod rendezvous;
pub(crate) mod socket;
pub(crate) mod status;
mod tables;
pub(crate) mod window;

use self::notifier::FailureNotifier;
use super::layout::{Comm, Operands, Step};
use super::protocol::Phase;
use crate::base::Result;
use crate::runtime::{Device, Target};

/// Runs the steps of this rank's node, on either back end, for the length of one call.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    pub device: &'a Device,
    pub comm: &'a Comm,
    pub notifier: &'a FailureNotifier,
    /// Whether the call is being captured in a CUDA graph.
    pub captured: bool,
}

impl Node<'_> {
    /// Waits until a phase may use its buffers.
    ///
    /// # Safety
    /// The step's tables and the operands are valid on the device until it has run the phase.
    pub unsafe fn open(&self, step: &Step, phase: Phase, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise. The windows are mapped, since the group has not left.
        unsafe {
            match &self.device.0 {
                Target::Cpu => {
                    cpu::open(step, phase, operands, self.notifier).or_else(|fault| self.notifier.raise(&fault))
                }
                Target::Cuda(cuda) => cuda::open(cuda, step, phase, operands),
            }
        }
    }

    /// Moves a phase's rows, and tells the other ranks.
    ///
    /// # Safety
    /// As for [`Self::open`], which came just before.
    pub unsafe fn work(&self, step: &Step, phase: Phase, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.device.0 {
                Target::Cpu => cpu::work(step, phase, operands, self.notifier),
                Target::Cuda(cuda) if operands.output.defers_rows != 0 => overlap::pull_slots(cuda, step, operands)?,
                Target::Cuda(cuda) => cuda::work(cuda, step, phase, operands)?,
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`Self::open`].
    pub unsafe fn run(&self, step: &Step, phase: Phase, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.open(step, phase, operands).and_then(|()| self.work(step, phase, operands)) }
    }

    /// Sends and receives each round from `first` on, and tells `after_round` how many tokens of a batch have then
    /// gone.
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
                self.run(&step, Phase::Send, sent)?;
                self.run(&step, Phase::Receive, received)?;
            }
            after_round(step.first_token() + step.layout.capacity as usize)?;
        }
        Ok(())
    }
}
