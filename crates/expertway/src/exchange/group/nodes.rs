//! Divides the ranks into nodes: sets whose ranks have proved that they can use one another's windows.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Write, stderr};
use std::os::unix::net::UnixListener;
use std::sync::{Mutex, PoisonError};

use expertway_jit::FabricDomain;
use serde::{Deserialize, Serialize};

use super::gather::{AllGather, share};
use super::identity::hash;
use super::sizing::window_sizes;
use crate::base::{Result, require};
use crate::exchange::config::GroupConfig;
use crate::exchange::internode::{Plan, find_nodes};
use crate::exchange::intranode::proof::Miss;
use crate::exchange::intranode::rendezvous::{Contact, Mapped, Rendezvous};
use crate::exchange::layout::Comm;
use crate::runtime::Device;

/// The most characters of a reason that fit in a report, however JSON escapes them.
const REASON_CHARS: usize = 240;
const MOST_REASONS: usize = 3;

pub(super) struct Nodes {
    pub plan: Plan,
    pub sizes: Comm,
    pub mapped: Mapped,
    /// Why ranks that might have formed one node do not. It is empty, or a clause to end a message with.
    pub why_split: String,
}

/// The ranks of its node, by their index there, with which a rank cannot share memory, and the reason for one of them.
#[derive(Serialize, Deserialize)]
struct Report {
    missed: Vec<usize>,
    reason: String,
}

/// What every rank knows about who can share memory with whom.
struct Topology {
    contacts: Vec<Contact>,
    /// Pairs that have tried and failed, lower rank first.
    apart: BTreeSet<(usize, usize)>,
    reasons: Vec<String>,
}

impl Topology {
    fn are_neighbours(&self, a: usize, b: usize) -> bool {
        let (a, b) = (&self.contacts[a], &self.contacts[b]);
        a.label == b.label && (a.label.is_some() || a.machine == b.machine || a.needs_fabric(b))
    }

    fn is_banned(&self, a: usize, b: usize) -> bool {
        let (a, b) = (&self.contacts[a], &self.contacts[b]);
        a.gpu != b.gpu && (a.ban.is_some() || b.ban.is_some())
    }

    fn nodes(&self) -> Vec<Vec<usize>> {
        let can_share = |a, b| self.are_neighbours(a, b) && !self.is_banned(a, b) && !self.apart.contains(&(a, b));
        find_nodes(self.contacts.len(), can_share)
    }

    /// The first of the user's settings that keeps two ranks apart.
    fn ban(&self) -> Option<String> {
        self.contacts.iter().enumerate().find_map(|(rank, contact)| {
            let ban = contact.ban.as_ref()?;
            let matters =
                (0..self.contacts.len()).any(|peer| self.are_neighbours(rank, peer) && self.is_banned(rank, peer));
            matters.then(|| format!("rank {rank} has {ban}"))
        })
    }

    /// Takes in every rank's report on `nodes`, and returns whether any is news.
    ///
    /// One failure between machines gives up the fabric in its whole NVLink domain. That takes a single further round,
    /// and leaves nodes of equal size.
    fn learn(&mut self, nodes: &[Vec<usize>], reports: &[Report]) -> bool {
        let (known, mut broken) = (self.apart.len(), BTreeMap::new());
        for node in nodes {
            let missed =
                |&rank: &usize| reports[rank].missed.iter().filter_map(move |&peer| Some((rank, *node.get(peer)?)));
            let pairs: Vec<_> = node.iter().flat_map(missed).collect();
            if let Some(&(rank, _)) = pairs.iter().find(|&&(a, b)| self.contacts[a].needs_fabric(&self.contacts[b])) {
                broken.insert(self.contacts[rank].domain, rank);
            } else if let Some(&(rank, _)) = pairs.last() {
                // Of two ranks that cannot connect, the higher has the system's error.
                self.reasons.push(reports[rank].reason.clone());
                self.apart.extend(pairs.iter().map(|&(a, b)| (a.min(b), a.max(b))));
            }
        }
        self.reasons.extend(broken.values().map(|&rank| reports[rank].reason.clone()));
        let in_broken = self.contacts.iter_mut().filter(|contact| broken.contains_key(&contact.domain));
        in_broken.for_each(|contact| contact.domain = None);
        self.apart.len() > known || !broken.is_empty()
    }

    fn why_split(&self) -> String {
        let mut reasons: Vec<_> = self.ban().into_iter().chain(self.reasons.iter().cloned()).collect();
        if reasons.len() > MOST_REASONS {
            let more = reasons.drain(MOST_REASONS..).count();
            reasons.push(format!("and {more} more"));
        }
        if reasons.is_empty() { String::new() } else { format!(" (a node was split because {})", reasons.join("; ")) }
    }
}

/// Holds a rendezvous in each likely node. Where two ranks cannot share memory, it splits their node and tries again.
pub(super) fn form_nodes(
    device: &Device,
    (config, rank): (&GroupConfig, usize),
    (listener, contacts): (&UnixListener, &[Contact]),
    all_gather: AllGather<'_>,
) -> Result<Nodes> {
    let mut topology = Topology { contacts: contacts.to_vec(), apart: BTreeSet::new(), reasons: Vec::new() };
    if let Some(cuda) = device.gpu().filter(|_| contacts.iter().any(|other| other.machine != contacts[0].machine)) {
        let ((), domains) = share(all_gather, Ok(((), FabricDomain::of(cuda.gpu()).map(hash))))?;
        topology.contacts.iter_mut().zip(domains).for_each(|(contact, domain)| contact.domain = domain);
    }
    loop {
        let plan = Plan::new(topology.nodes(), rank);
        let (sizes, members) = (window_sizes(config, &plan, device.memory()), plan.members());
        let own: Vec<Contact> = members.iter().map(|&member| topology.contacts[member].clone()).collect();
        let report = |misses: Vec<Miss>| {
            // A failure between machines is the one that counts.
            let is_local = |peer: usize| !topology.contacts[rank].needs_fabric(&topology.contacts[members[peer]]);
            let reason = misses.iter().min_by_key(|(peer, _)| is_local(*peer)).map_or("", |(_, reason)| reason);
            let reason = reason.chars().take(REASON_CHARS).collect();
            Report { missed: misses.iter().map(|&(peer, _)| peer).collect(), reason }
        };
        let are_clean = |reports: &[Report]| reports.iter().all(|report| report.missed.is_empty());

        let offered = Rendezvous::offer(device, (plan.index(), members), own, &sizes, config.timeout);
        let (mut rendezvous, offers) = share(all_gather, offered)?;
        let offers = members.iter().map(|&member| offers[member].clone()).collect();
        let collected = rendezvous.collect(listener, offers, config.timeout);
        let ((), mut reports) = share(all_gather, collected.map(|misses| ((), report(misses))))?;
        if are_clean(&reports) {
            ((), reports) = share(all_gather, rendezvous.check().map(|misses| ((), report(misses))))?;
        }
        if are_clean(&reports) {
            let why_split = topology.why_split();
            if rank == 0 && !why_split.is_empty() {
                warn_once(format!("the ranks form {} nodes{why_split}", plan.nodes.len()), &plan.nodes);
            }
            return Ok(Nodes { mapped: rendezvous.finish(), plan, sizes, why_split });
        }
        require!(topology.learn(&plan.nodes, &reports), "`all_gather` must return every rank's bytes unchanged");
    }
}

/// Reports a split, unless an earlier group of this process had the same nodes.
fn warn_once(message: String, nodes: &[Vec<usize>]) {
    static REPORTED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    if !REPORTED.lock().unwrap_or_else(PoisonError::into_inner).insert(hash(nodes)) {
        return;
    }
    if tracing::enabled!(tracing::Level::WARN) {
        tracing::warn!("{message}");
    } else {
        // Python programs have no subscriber.
        let _ = writeln!(stderr(), "expertway: {message}");
    }
}
