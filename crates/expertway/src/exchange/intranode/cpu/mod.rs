//! The exchange between CPU ranks, over shared memory.

mod combine;
mod dispatch;
mod job;
mod records;
mod wait;

pub(crate) use self::combine::sum_token;
pub(crate) use self::dispatch::put_row;
use self::job::Job;
pub(crate) use self::job::{entry, entry_mut, fill_rows, for_each_row};
pub(crate) use self::wait::{open, rank};
use super::notifier::FailureNotifier;
use crate::exchange::layout::{Operands, Step};
use crate::exchange::protocol::Phase;

/// Moves a phase's rows, and tells the other ranks.
///
/// # Safety
/// The phase has been opened, and the step's tables and the operands are valid host memory.
pub(crate) unsafe fn work(step: &Step, phase: Phase, operands: &Operands, notifier: &FailureNotifier) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut rank = wait::rank(&step.comm, notifier);
        let number = if phase == Phase::Send { rank.progress.sent } else { rank.progress.received };
        let job = Job { step, operands, number, masked: &rank.progress.masked };
        match (step.combines(), phase) {
            _ if step.is_barrier() => {}
            (false, Phase::Send) => job.stage(),
            (false, Phase::Receive) => job.pull(),
            (true, Phase::Send) => job.push(),
            (true, Phase::Receive) => job.sum(),
        }
        if step.header.round == 0 && !step.is_barrier() && step.combines() == (phase == Phase::Send) {
            rank.progress.moved_bytes += job.moved_bytes();
        }
        rank.close(phase);
    }
}

/// Whether no rank has tokens in this round. A group that is sized in bytes skips such rounds.
///
/// # Safety
/// The route's first round has been received.
pub(crate) unsafe fn is_idle_round(step: &Step) -> bool {
    // SAFETY: the caller's promise.
    step.comm.sized_in_bytes != 0 && step.first_token() >= unsafe { entry::<u32>(step.tables.id, 1, 1)[0] } as usize
}
