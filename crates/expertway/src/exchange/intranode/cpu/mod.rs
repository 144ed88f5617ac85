//! The exchange between CPU ranks, over shared memory.

mod combine;
mod dispatch;
mod job;
mod records;
mod wait;

use self::job::Job;
pub(crate) use self::{
    combine::sum_token,
    dispatch::put_row,
    job::{entry, entry_mut, fill_rows, for_each_row},
    wait::{open, rank},
};
use super::notifier::Notices;
use crate::exchange::{
    layout::{Operands, Step},
    protocol::Half,
};

/// Moves a half's rows, and tells the other ranks.
///
/// # Safety
/// The half has been opened, and the step's tables and the operands are valid host memory.
pub(crate) unsafe fn work(step: &Step, half: Half, operands: &Operands, notices: &Notices) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut rank = wait::rank(&step.team, notices);
        let number = if half == Half::Send { rank.progress.sent } else { rank.progress.received };
        let job = Job { step, operands, number, masked: &rank.progress.masked };
        match (step.combines(), half) {
            _ if step.signals() => {}
            (false, Half::Send) => job.stage(),
            (false, Half::Receive) => job.pull(),
            (true, Half::Send) => job.push(),
            (true, Half::Receive) => job.sum(),
        }
        if step.header.round == 0 && !step.signals() && step.combines() == (half == Half::Send) {
            rank.progress.moved_bytes += job.moved_bytes();
        }
        rank.close(half);
    }
}

/// Whether no rank has tokens in this round. Where ranks' bounds may differ, all leave out such rounds.
///
/// # Safety
/// The route's first round has been received.
pub(crate) unsafe fn is_idle_round(step: &Step) -> bool {
    // SAFETY: the caller's promise.
    step.team.any_shape != 0 && step.first_token() >= unsafe { entry::<u32>(step.tables.id, 1, 1)[0] } as usize
}
