//! Puts a fault into words.

use std::time::Duration;

use super::layout::{Fault, Kind};
use crate::cuda::params::DTYPE_CODES;

/// The values of [`Fault::kind`].
#[derive(Clone, Copy, Debug)]
pub(super) enum Cause {
    Late = 1,
    Gone,
    Disagreement,
    Evicted,
    /// A half ran out of turn, which only a graph replay or a second stream can bring about.
    Order,
    Interrupted,
}

impl Fault {
    pub fn new(cause: Cause, ranks: impl IntoIterator<Item = usize>) -> Box<Self> {
        let mut fault = Box::new(Self { kind: cause as u32, ..Self::default() });
        ranks.into_iter().for_each(|rank| fault.blamed[rank] = 1);
        fault
    }

    /// `why_gone` says why a rank that has left did so.
    pub fn describe(&self, rank: usize, timeout: Duration, why_gone: impl Fn(usize) -> String) -> String {
        let blamed: Vec<usize> = (0..self.blamed.len()).filter(|&peer| self.blamed[peer] != 0).collect();
        let names = blamed.iter().map(|peer| format!("rank {peer}")).collect::<Vec<_>>().join(", ");
        let is = |cause: Cause| self.kind == cause as u32;
        if is(Cause::Late) {
            format!("{names} did not reach an exchange within the timeout of {timeout:?}")
        } else if is(Cause::Gone) {
            // Ranks that left because of another repeat its reason.
            let mut reasons: Vec<String> = blamed.into_iter().map(why_gone).collect();
            reasons.sort();
            reasons.dedup();
            reasons.join("; ")
        } else if is(Cause::Disagreement) {
            let [mine, theirs] = [self.mine, self.theirs].map(|value| header_field(self.field, value));
            format!("ranks must make the same calls in the same order, but rank {rank} {mine} and {names} {theirs}")
        } else if is(Cause::Evicted) {
            format!("rank {rank} was late, and {names} has masked it")
        } else if is(Cause::Order) {
            format!("exchanges of rank {rank} ran out of order; finish those in flight before replaying a graph")
        } else {
            format!("rank {rank} was interrupted")
        }
    }
}

/// What a rank did, given one of the values of `Header::agreed`.
fn header_field(field: u32, value: u32) -> String {
    let is = |kind: Kind| value == kind as u32;
    match field {
        0 if is(Kind::Dispatch) => "dispatches".into(),
        0 if is(Kind::Redispatch) => "dispatches along a route".into(),
        0 if is(Kind::CombineRanks) => "combines a term for each rank".into(),
        0 => "combines a term for each slot".into(),
        1 => format!("sends {}", DTYPE_CODES[value as usize]),
        2 => format!("sends rows of {value} elements"),
        3 => format!("sends {value} scales a row"),
        4 => format!("has {value} slots a token"),
        5 => format!("sends {}`topk_weights`", if value == 0 { "no " } else { "" }),
        6 => format!("is in round {value} of a large batch"),
        _ => format!("follows the route of exchange {value}"),
    }
}
