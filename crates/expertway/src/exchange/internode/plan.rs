//! Which ranks form a node, which rank of each node takes whose tokens, and in which order they cross.

use std::ops::Range;

use crate::exchange::{config::experts_of, layout::MAX_NODE_RANKS};

/// Nodes are served in at most this many turns, so that a small batch does not pay a latency for each.
const MAX_TURNS: usize = 8;

/// Puts each rank into the first node that has room, and with all of whose ranks it can share memory.
pub fn find_nodes(ranks: usize, can_share: impl Fn(usize, usize) -> bool) -> Vec<Vec<usize>> {
    let mut nodes: Vec<Vec<usize>> = Vec::new();
    for rank in 0..ranks {
        let admits = |node: &[usize]| node.len() < MAX_NODE_RANKS && node.iter().all(|&other| can_share(other, rank));
        match nodes.iter_mut().find(|node| admits(node)) {
            Some(node) => node.push(rank),
            None => nodes.push(vec![rank]),
        }
    }
    nodes
}

/// One rank's part in the network.
///
/// What a source sends to a node is a *stream*. It goes to the rank there that has the source's own index, modulo the
/// node's size. That rank is the source's *host*, and treats the streams of its *guests*, end to end, as its batch.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The ranks of each node.
    pub nodes: Vec<Vec<usize>>,
    /// For each rank: its node, its index there, and its place among the guests of its host in this rank's node.
    pub seats: Vec<[u32; 3]>,
    /// This one.
    pub rank: usize,
    /// Its own first.
    pub guests: Vec<usize>,
    /// Its hosts and guests, in order.
    pub peers: Vec<usize>,
    /// The most that any rank of its node has.
    pub most_guests: usize,
}

/// Part of a stream. Each place counts from the start of the first stream of its kind, and this rank's own has both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    pub peer: usize,
    pub own: Option<usize>,
    pub hosted: Option<usize>,
    pub count: usize,
}

impl Plan {
    /// `nodes` has each rank once, in ascending order within a node.
    pub fn new(nodes: Vec<Vec<usize>>, rank: usize) -> Self {
        let (mut seats, mut guests) = (vec![[0; 3]; nodes.iter().map(Vec::len).sum()], Vec::new());
        let own = nodes.iter().position(|node| node.contains(&rank)).unwrap_or(0);
        let mut taken = vec![0; nodes[own].len()];
        for node in (0..nodes.len()).map(|shift| (own + nodes.len() - shift) % nodes.len()) {
            for (index, &source) in nodes[node].iter().enumerate() {
                let host = index % taken.len();
                seats[source] = [node as u32, index as u32, taken[host]];
                taken[host] += 1;
                guests.extend((nodes[own][host] == rank).then_some(source));
            }
        }
        let mut plan = Self { most_guests: taken[0] as usize, nodes, seats, rank, guests, peers: Vec::new() };
        plan.peers = (0..plan.nodes.len()).map(|node| plan.host(node)).chain(plan.guests.iter().copied()).collect();
        plan.peers.sort_unstable();
        plan.peers.dedup();
        plan
    }

    /// Of all nodes.
    pub fn ranks(&self) -> usize {
        self.seats.len()
    }

    /// The one that `rank` is in.
    pub fn node_of(&self, rank: usize) -> usize {
        self.seats[rank][0] as usize
    }

    /// This rank's, in its node.
    pub fn index(&self) -> usize {
        self.seats[self.rank][1] as usize
    }

    /// The ranks of this rank's node.
    pub fn members(&self) -> &[usize] {
        &self.nodes[self.node_of(self.rank)]
    }

    /// The size of the largest node.
    pub fn widest(&self) -> usize {
        self.nodes.iter().map(Vec::len).max().unwrap_or(1)
    }

    /// This rank's, in `node`.
    pub fn host(&self, node: usize) -> usize {
        self.nodes[node][self.index() % self.nodes[node].len()]
    }

    /// Its peers, without itself.
    pub(crate) fn others(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().copied().filter(|&peer| peer != self.rank)
    }

    /// How many of `experts` this rank's node holds.
    pub fn node_experts(&self, experts: usize) -> usize {
        self.members().iter().map(|&rank| experts_of(rank, self.ranks(), experts).len()).sum()
    }

    /// Each whole stream, given the lengths of this rank's for each node and of each guest's.
    pub fn streams(&self, own: &[usize], hosted: &[usize]) -> Vec<Hop> {
        let starts = |lengths: &[usize]| -> Vec<usize> {
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect()
        };
        let (own_starts, hosted_starts) = (starts(own), starts(hosted));
        let outward = own.iter().enumerate().map(|(node, &count)| {
            let peer = self.host(node);
            Hop { peer, own: Some(own_starts[node]), hosted: (peer == self.rank).then_some(0), count }
        });
        let inward = self.guests.iter().zip(hosted).zip(hosted_starts).skip(1);
        outward.chain(inward.map(|((&peer, &count), at)| Hop { peer, own: None, hosted: Some(at), count })).collect()
    }

    /// Cuts `streams` into stages, with at most `chunk` of each in one. Both ends put a part into the same stage, and a
    /// host's batch is complete from its start onwards.
    pub fn stages(&self, streams: &[Hop], chunk: usize) -> Vec<Vec<Hop>> {
        let (nodes, here) = (self.nodes.len(), self.node_of(self.rank));
        let mut parts = Vec::new();
        for hop in streams {
            let there = self.node_of(hop.peer);
            let shift = (nodes + if hop.own.is_some() { there + nodes - here } else { here + nodes - there }) % nodes;
            let turn = shift.div_ceil((nodes - 1).div_ceil(MAX_TURNS).max(1));
            parts.extend((0..hop.count).step_by(chunk).map(|done| {
                let [own, hosted] = [hop.own, hop.hosted].map(|start| Some(start? + done));
                ((turn, done), Hop { peer: hop.peer, own, hosted, count: chunk.min(hop.count - done) })
            }));
        }
        parts.sort_by_key(|&(stage, _)| stage);
        parts.chunk_by(|a, b| a.0 == b.0).map(|stage| stage.iter().map(|&(_, hop)| hop).collect()).collect()
    }
}

/// The part of the host's batch that a stage touches. It is reversed if there is none.
pub fn hosted_span(stage: &[Hop]) -> Range<usize> {
    let parts = stage.iter().filter_map(|hop| Some((hop.hosted?, hop.count)));
    let (start, end) = parts.fold((usize::MAX, 0), |(start, end), (at, count)| (at.min(start), end.max(at + count)));
    start..end
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::exchange::layout::Team;

    /// Runs every rank's stages as NCCL would if each part needed both its ends at once, and checks where all lands.
    fn deliver(labels: &[usize], chunk: usize) {
        let nodes = find_nodes(labels.len(), |a, b| labels[a] == labels[b]);
        let plans: Vec<_> = (0..labels.len()).map(|rank| Plan::new(nodes.clone(), rank)).collect();
        let length = |source: usize, node: usize| (source * 7 + node * 3) % 5;
        let mut queues = Vec::new();
        for plan in &plans {
            let (rank, here) = (plan.rank, plan.node_of(plan.rank));
            let own: Vec<_> = (0..nodes.len()).map(|node| length(rank, node)).collect();
            let hosted: Vec<_> = plan.guests.iter().map(|&guest| length(guest, here)).collect();
            assert!(plan.guests[0] == rank && plan.guests.len() <= plan.most_guests);
            assert!(plan.peers.iter().all(|&peer| plans[peer].peers.binary_search(&rank).is_ok()));
            for (place, &guest) in plan.guests.iter().enumerate() {
                assert_eq!((plans[guest].host(here), plan.seats[guest][2] as usize), (rank, place));
            }
            queues.push(VecDeque::from(plan.stages(&plan.streams(&own, &hosted), chunk)));
        }
        let mut landed = vec![BTreeMap::new(); plans.len()];
        while queues.iter().any(|queue| !queue.is_empty()) {
            let mut moved = false;
            for source in 0..plans.len() {
                for hop in queues[source].front().cloned().into_iter().flatten().filter(|hop| hop.own.is_some()) {
                    let is_other_end = |other: &Hop| other.peer == source && other.hosted.is_some();
                    let Some(stage) = queues[hop.peer].front_mut() else { continue };
                    let Some(other) = stage.iter().position(is_other_end).map(|at| stage.remove(at)) else { continue };
                    assert_eq!(other.count, hop.count);
                    landed[hop.peer].extend((0..hop.count).map(|i| (other.hosted.unwrap() + i, source)));
                    queues[source][0].retain(|left| *left != hop);
                    moved = true;
                }
            }
            for queue in queues.iter_mut().filter(|queue| queue.front().is_some_and(Vec::is_empty)) {
                queue.pop_front();
            }
            assert!(moved, "the ranks wait for one another");
        }
        for (plan, landed) in plans.iter().zip(landed) {
            let want = plan.guests.iter().flat_map(|&guest| vec![guest; length(guest, plan.node_of(plan.rank))]);
            assert!(landed.into_iter().eq(want.enumerate()));
        }
    }

    #[test]
    fn every_stream_arrives_among_2048_ranks() {
        deliver(&(0..2048).map(|rank| rank / 8).collect::<Vec<_>>(), 3);
        deliver(&(0..2048).map(|rank: usize| rank.isqrt()).collect::<Vec<_>>(), 2);
    }

    #[test]
    fn a_node_is_split_where_it_is_too_large_or_two_ranks_cannot_share() {
        assert_eq!(find_nodes(100, |_, _| true).iter().map(Vec::len).collect::<Vec<_>>(), [72, 28]);
        assert_eq!(find_nodes(5, |a, b| (a, b) != (1, 2) && b != 4), [vec![0, 1, 3], vec![2], vec![4]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_stream_arrives_among_any_nodes(labels in prop::collection::vec(0..20usize, 1..40), chunk in 1..5usize) {
            deliver(&labels, chunk);
        }

        #[test]
        fn a_node_shares_its_experts_as_the_group_does(labels in prop::collection::vec(0..4usize, 1..30), more in 0..99usize) {
            let (ranks, experts) = (labels.len(), labels.len() + more);
            let plan = Plan::new(find_nodes(ranks, |a, b| labels[a] == labels[b]), ranks - 1);
            let team = |rank: usize, ranks: usize| Team { rank: rank as u32, ranks: ranks as u32, ..Team::default() };
            for (index, &rank) in plan.members().iter().enumerate() {
                let (world, own) = (team(rank, ranks).with_experts(experts), experts_of(rank, ranks, experts));
                let node = team(index, plan.members().len()).within(&world, plan.node_experts(experts));
                prop_assert_eq!([world.first_expert, world.local_experts], [own.start as u32, own.len() as u32]);
                prop_assert_eq!(node.local_experts, world.local_experts);
                prop_assert!(own.clone().all(|expert| world.rank_of(expert as i32) == Some(rank)));
                let mut in_node = node.first_expert..node.first_expert + node.local_experts;
                prop_assert!(in_node.all(|expert| node.rank_of(expert as i32) == Some(index)));
            }
        }
    }
}
