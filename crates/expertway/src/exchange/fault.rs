//! Puts a fault into words.

use std::{collections::BTreeSet, time::Duration};

use super::layout::{Fault, Header, Kind};
use crate::base::{ACTIVATIONS, GroupError};
use crate::numeric::DTYPE_CODES;
pub(crate) use crate::params::{Cause, Excess};
use crate::runtime::valid_ids;

/// The [`Fault::field`] of a disagreement on the size of a pipe's message, in units of 16 bytes.
pub(crate) const MESSAGE_SIZE: u32 = Header::AGREED_FIELDS as u32;
/// The [`Fault::field`] of a disagreement on the granularity of an inter-node combine.
pub(crate) const GRANULARITY: u32 = MESSAGE_SIZE + 1;

impl Fault {
    pub fn new(cause: Cause, ranks: impl IntoIterator<Item = usize>) -> Box<Self> {
        let mut fault = Box::new(Self { kind: cause as u32, ..Self::default() });
        ranks.into_iter().for_each(|rank| fault.blamed[rank] = 1);
        fault
    }

    pub fn disagreement(peer: usize, field: u32, mine: u32, theirs: u32) -> Box<Self> {
        Box::new(Self { field, mine, theirs, ..*Self::new(Cause::Disagreement, [peer]) })
    }

    pub fn overflow(excess: Excess, capacity: u32, needed: u32) -> Box<Self> {
        Box::new(Self { field: excess as u32, mine: capacity, theirs: needed, ..*Self::new(Cause::Overflow, []) })
    }

    /// The error of rank `members[own]`, where `members` are its node's ranks. Given an index into them, `why_gone`
    /// says why that rank has left, and `why_refused` why it has refused its arguments.
    pub fn describe(
        &self,
        own: usize,
        members: &[usize],
        timeout: Duration,
        why_gone: impl Fn(usize) -> GroupError,
        why_refused: impl Fn(usize) -> String,
    ) -> GroupError {
        let (rank, blamed): (_, Vec<usize>) =
            (members[own], (0..members.len()).filter(|&peer| self.blamed[peer] != 0).collect());
        let ranks = blamed.iter().map(|&peer| members[peer]).chain((self.remote as usize).checked_sub(1));
        let (first, names) = (ranks.clone().min(), rank_names(ranks, ", "));
        let is = |cause: Cause| self.kind == cause as u32;
        if is(Cause::Late) {
            GroupError::new(first, late(&names, timeout))
        } else if is(Cause::Gone) && self.remote != 0 {
            GroupError::new(first, format!("{names} has left the group"))
        } else if is(Cause::Gone) {
            // Ranks that left because of another repeat its reason.
            let reasons: Vec<GroupError> = blamed.into_iter().map(why_gone).collect();
            let messages: BTreeSet<&str> = reasons.iter().map(|reason| reason.message.as_str()).collect();
            let first = reasons.iter().filter_map(|reason| reason.failed_rank).min();
            GroupError::new(first, Vec::from_iter(messages).join("; "))
        } else if is(Cause::Disagreement) && self.field == 0 && [self.mine, self.theirs].contains(&REFUSAL) {
            let (failed, name, refuser) = match self.mine {
                REFUSAL => (Some(rank), format!("rank {rank}"), Some(&own)),
                _ => (first, names, blamed.first()),
            };
            let reason = refuser.map(|&refuser| format!(": {}", why_refused(refuser))).unwrap_or_default();
            GroupError::new(failed, format!("{name} has refused a call that other ranks have made{reason}"))
        } else if is(Cause::Disagreement) {
            let [mine, theirs] = [self.mine, self.theirs].map(|value| header_field(self.field, value));
            format!("ranks must make the same calls in the same order, but rank {rank} {mine} and {names} {theirs}")
                .into()
        } else {
            let message = if is(Cause::Evicted) {
                format!("rank {rank} was late, and {names} has masked it")
            } else if is(Cause::Order) {
                format!("exchanges of rank {rank} ran out of order; finish those in flight before replaying a graph")
            } else if is(Cause::Overflow) {
                format!("rank {rank} {}", excess(self.field, self.mine, self.theirs))
            } else if is(Cause::Stale) {
                format!("rank {rank} follows a route from before a masked rank came back; dispatch again")
            } else if is(Cause::Unsignalled) {
                format!(
                    "rank {rank} combines with `overlap`, but a signal of its expert {} is {} after {timeout:?}, and \
                     must reach {}",
                    self.field, self.theirs, self.mine
                )
            } else {
                format!("rank {rank} was interrupted")
            };
            GroupError::new(rank, message)
        }
    }
}

pub(crate) fn rank_names(ranks: impl IntoIterator<Item = usize>, link: &str) -> String {
    ranks.into_iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>().join(link)
}

pub(crate) fn late(names: &str, timeout: Duration) -> String {
    format!("{names} did not reach an exchange within the timeout of {timeout:?}")
}

const REFUSAL: u32 = Kind::Refusal as u32;

fn excess(field: u32, capacity: u32, needed: u32) -> String {
    let is = |excess: Excess| field == excess as u32;
    let remedy = "raise the bound on tokens, and name no expert twice in a token";
    if is(Excess::Tokens) {
        format!("receives {needed} tokens, but has room for {capacity}; raise the bound on tokens")
    } else if is(Excess::Rows) {
        format!("receives {needed} rows, but has room for {capacity}; {remedy}")
    } else if is(Excess::ExpertRows) {
        format!("receives {needed} rows for one expert, but has room for {capacity}; {remedy}")
    } else if is(Excess::Batch) {
        format!("allows for batches of {capacity} tokens, but another rank sends {needed}; raise the bound on tokens")
    } else if is(Excess::Id) {
        let id = match needed {
            0 | u32::MAX => "too large an id".into(),
            id => id.to_string(),
        };
        format!("has {id} in `ids`, but {}", valid_ids(capacity as usize))
    } else {
        format!("sends a token to more than {capacity} ranks, which is the most")
    }
}

/// What a rank did, given the value of a field on which ranks must agree.
fn header_field(field: u32, value: u32) -> String {
    let is = |kind: Kind| value == kind as u32;
    match field {
        0 if is(Kind::Dispatch) => "dispatches".into(),
        0 if is(Kind::Redispatch) => "dispatches along a route".into(),
        0 if is(Kind::CombineRanks) => "combines a partial sum for each rank".into(),
        0 if is(Kind::Barrier) => "is at a barrier".into(),
        0 => "combines a partial sum for each slot".into(),
        1 => format!("sends {}", DTYPE_CODES[value as usize % DTYPE_CODES.len()]),
        2 => format!("sends rows of {value} elements"),
        3 => format!("sends {value} scales a row"),
        4 => format!("has {value} slots a token"),
        5 => format!("sends {}`topk_weights`", if value == 0 { "no " } else { "" }),
        6 => format!("is in round {value} of a large batch"),
        7 => format!("follows the route of exchange {value}"),
        8 => format!("has {value} experts in all"),
        9 => format!("carries {value} slots with each row"),
        10 => format!("makes {} scales", ["plain", "power-of-two", "packed"][value as usize % 3]),
        11 => format!("follows a route of group {value:x}"),
        // Autograd uses small labels, and `deep_ep` uses checksums.
        12 if value < 8 => {
            let needs =
                [(1, "`x`"), (2, "`topk_weights`"), (4, "its experts")].into_iter().filter(|(bit, _)| value & bit != 0);
            let needs: Vec<_> = needs.map(|(_, name)| name).collect();
            format!("tracks gradients for {}", if needs.is_empty() { "nothing".into() } else { needs.join(" and ") })
        }
        12 if value < 1 << 16 => {
            let weights = if value & 2 != 0 { ", for `topk_weights` too" } else { "" };
            format!("is in the backward pass of call {} along the route{weights}", value / 8)
        }
        12 => format!("sends data whose type and size have the checksum {value:x}"),
        13 if value == u32::MAX => "sends exact sizes".into(),
        13 => format!("pads its batch to {value} tokens"),
        14 => format!("is at exchange {value}"),
        15 => format!("dispatches by {}", if value == 0 { "token" } else { "expert" }),
        16 => format!("runs layer number {value}"),
        17 => format!("applies {}", ACTIVATIONS.get(value as usize - 1).map_or("?", |kind| kind.name)),
        18 => format!("clamps its activation at {}", f32::from_bits(!value)),
        19 => format!("has an `alpha` of {}", f32::from_bits(!value)),
        MESSAGE_SIZE => format!("has a message of {} bytes", 16 * u64::from(value)),
        _ => format!(
            "wants a partial sum for each {}",
            ["node", "rank", "slot", "node, in FP32"].get(value as usize).unwrap_or(&"?")
        ),
    }
}
