//! Which ranks form a node, which rank of each node relays whose tokens, and the order of the transfers.

use std::ops::Range;

use crate::exchange::layout::{Comm, MAX_NODE_RANKS};

/// Nodes are served in at most this many waves, so that a small batch does not pay a latency for each node.
const MAX_WAVES: usize = 8;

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
/// A source rank has a send buffer for each node. It goes to the source's *relay rank* there: the rank with the same
/// index, modulo the node's size. A relay rank's batch is the send buffers of its source ranks, end to end.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The ranks of each node.
    pub nodes: Vec<Vec<usize>>,
    /// For each rank: its node, its index there, and its position among the sources of its relay rank in this node.
    pub locations: Vec<[u32; 3]>,
    /// This rank.
    pub rank: usize,
    /// The source ranks that this rank relays, starting with itself.
    pub sources: Vec<usize>,
    /// This rank's relay ranks and source ranks, in ascending order.
    pub peers: Vec<usize>,
    /// The most source ranks that any rank of this node relays.
    pub most_sources: usize,
}

/// Part of a send buffer. `own` is its offset in this rank's send buffers, and `relayed` its offset in those that this
/// rank relays. What a rank sends to itself has both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub peer: usize,
    pub own: Option<usize>,
    pub relayed: Option<usize>,
    pub count: usize,
}

impl Plan {
    /// `nodes` has each rank once, in ascending order within a node.
    pub fn new(nodes: Vec<Vec<usize>>, rank: usize) -> Self {
        let (mut locations, mut sources) = (vec![[0; 3]; nodes.iter().map(Vec::len).sum()], Vec::new());
        let own = nodes.iter().position(|node| node.contains(&rank)).unwrap_or(0);
        let mut taken = vec![0; nodes[own].len()];
        for node in (0..nodes.len()).map(|shift| (own + nodes.len() - shift) % nodes.len()) {
            for (index, &source) in nodes[node].iter().enumerate() {
                let relay = index % taken.len();
                locations[source] = [node as u32, index as u32, taken[relay]];
                taken[relay] += 1;
                sources.extend((nodes[own][relay] == rank).then_some(source));
            }
        }
        let mut plan = Self { most_sources: taken[0] as usize, nodes, locations, rank, sources, peers: Vec::new() };
        plan.peers = (0..plan.nodes.len()).map(|node| plan.relay(node)).chain(plan.sources.iter().copied()).collect();
        plan.peers.sort_unstable();
        plan.peers.dedup();
        plan
    }

    /// The number of ranks in all nodes.
    pub fn ranks(&self) -> usize {
        self.locations.len()
    }

    /// The node that `rank` is in.
    pub fn node_of(&self, rank: usize) -> usize {
        self.locations[rank][0] as usize
    }

    /// This rank's index in its node.
    pub fn index(&self) -> usize {
        self.locations[self.rank][1] as usize
    }

    /// The ranks of this rank's node.
    pub fn members(&self) -> &[usize] {
        &self.nodes[self.node_of(self.rank)]
    }

    /// The size of the largest node.
    pub fn widest(&self) -> usize {
        self.nodes.iter().map(Vec::len).max().unwrap_or(1)
    }

    /// This rank's relay rank in `node`.
    pub fn relay(&self, node: usize) -> usize {
        self.nodes[node][self.index() % self.nodes[node].len()]
    }

    /// Its peers, without itself.
    pub(crate) fn others(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().copied().filter(|&peer| peer != self.rank)
    }

    /// How many of `experts` this rank's node holds.
    pub fn node_experts(&self, experts: usize) -> usize {
        let world = Comm { ranks: self.ranks() as u32, ..Comm::default() }.with_experts(experts);
        self.members().iter().map(|&rank| world.experts_of(rank).len()).sum()
    }

    /// A segment for each whole send buffer, given the lengths of this rank's own and of those that it relays.
    pub fn send_buffers(&self, own: &[usize], relayed: &[usize]) -> Vec<Segment> {
        let starts = |lengths: &[usize]| -> Vec<usize> {
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect()
        };
        let (own_starts, relayed_starts) = (starts(own), starts(relayed));
        let outward = own.iter().enumerate().map(|(node, &count)| {
            let peer = self.relay(node);
            Segment { peer, own: Some(own_starts[node]), relayed: (peer == self.rank).then_some(0), count }
        });
        let inward = self.sources.iter().zip(relayed).zip(relayed_starts).skip(1);
        outward
            .chain(inward.map(|((&peer, &count), at)| Segment { peer, own: None, relayed: Some(at), count }))
            .collect()
    }

    /// Cuts `send_buffers` into stages, each with at most `chunk` tokens of a buffer. Sender and receiver put a segment
    /// into the same stage, and a relay rank's batch arrives in order.
    pub fn stages(&self, send_buffers: &[Segment], chunk: usize) -> Vec<Vec<Segment>> {
        let (nodes, here) = (self.nodes.len(), self.node_of(self.rank));
        let mut parts = Vec::new();
        for segment in send_buffers {
            let there = self.node_of(segment.peer);
            let shift =
                (nodes + if segment.own.is_some() { there + nodes - here } else { here + nodes - there }) % nodes;
            let wave = shift.div_ceil((nodes - 1).div_ceil(MAX_WAVES).max(1));
            parts.extend((0..segment.count).step_by(chunk).map(|done| {
                let [own, relayed] = [segment.own, segment.relayed].map(|start| Some(start? + done));
                ((wave, done), Segment { peer: segment.peer, own, relayed, count: chunk.min(segment.count - done) })
            }));
        }
        parts.sort_by_key(|&(stage, _)| stage);
        parts.chunk_by(|a, b| a.0 == b.0).map(|stage| stage.iter().map(|&(_, segment)| segment).collect()).collect()
    }
}

/// The part of the relay rank's batch that a stage touches. If there is none, its start is above its end.
pub fn relayed_span(stage: &[Segment]) -> Range<usize> {
    let parts = stage.iter().filter_map(|segment| Some((segment.relayed?, segment.count)));
    let (start, end) = parts.fold((usize::MAX, 0), |(start, end), (at, count)| (at.min(start), end.max(at + count)));
    start..end
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    /// Runs every rank's stages as NCCL would if each part needed both its ends at once, and checks where all lands.
    fn deliver(labels: &[usize], chunk: usize) {
        let nodes = find_nodes(labels.len(), |a, b| labels[a] == labels[b]);
        let plans: Vec<_> = (0..labels.len()).map(|rank| Plan::new(nodes.clone(), rank)).collect();
        let length = |source: usize, node: usize| (source * 7 + node * 3) % 5;
        let mut queues = Vec::new();
        for plan in &plans {
            let (rank, here) = (plan.rank, plan.node_of(plan.rank));
            let own: Vec<_> = (0..nodes.len()).map(|node| length(rank, node)).collect();
            let relayed: Vec<_> = plan.sources.iter().map(|&source| length(source, here)).collect();
            assert!(plan.sources[0] == rank && plan.sources.len() <= plan.most_sources);
            assert!(plan.peers.iter().all(|&peer| plans[peer].peers.binary_search(&rank).is_ok()));
            for (position, &source) in plan.sources.iter().enumerate() {
                assert_eq!((plans[source].relay(here), plan.locations[source][2] as usize), (rank, position));
            }
            queues.push(VecDeque::from(plan.stages(&plan.send_buffers(&own, &relayed), chunk)));
        }
        let mut delivered = vec![BTreeMap::new(); plans.len()];
        while queues.iter().any(|queue| !queue.is_empty()) {
            let mut moved = false;
            for source in 0..plans.len() {
                for segment in
                    queues[source].front().cloned().into_iter().flatten().filter(|segment| segment.own.is_some())
                {
                    let is_other_end = |other: &Segment| other.peer == source && other.relayed.is_some();
                    let Some(stage) = queues[segment.peer].front_mut() else { continue };
                    let Some(other) = stage.iter().position(is_other_end).map(|at| stage.remove(at)) else { continue };
                    assert_eq!(other.count, segment.count);
                    delivered[segment.peer].extend((0..segment.count).map(|i| (other.relayed.unwrap() + i, source)));
                    queues[source][0].retain(|left| *left != segment);
                    moved = true;
                }
            }
            for queue in queues.iter_mut().filter(|queue| queue.front().is_some_and(Vec::is_empty)) {
                queue.pop_front();
            }
            assert!(moved, "the ranks wait for one another");
        }
        for (plan, delivered) in plans.iter().zip(delivered) {
            let want = plan.sources.iter().flat_map(|&source| vec![source; length(source, plan.node_of(plan.rank))]);
            assert!(delivered.into_iter().eq(want.enumerate()));
        }
    }

    #[test]
    fn every_buffer_arrives_among_2048_ranks() {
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
        fn every_buffer_arrives_among_any_nodes(labels in vec(0..20usize, 1..40), chunk in 1..5usize) {
            deliver(&labels, chunk);
        }

        #[test]
        fn a_node_shares_its_experts_as_the_group_does(labels in vec(0..4usize, 1..30), more in 0..99usize) {
            let (ranks, experts) = (labels.len(), labels.len() + more);
            let plan = Plan::new(find_nodes(ranks, |a, b| labels[a] == labels[b]), ranks - 1);
            let comm = |rank: usize, ranks: usize| Comm { rank: rank as u32, ranks: ranks as u32, ..Comm::default() };
            for (index, &rank) in plan.members().iter().enumerate() {
                let world = comm(rank, ranks).with_experts(experts);
                let node = comm(index, plan.members().len()).within(&world, plan.node_experts(experts));
                prop_assert_eq!(node.local_experts, world.local_experts);
                prop_assert!(world.experts_of(rank).all(|expert| world.rank_of(expert as i32) == Some(rank)));
                let mut in_node = node.first_expert..node.first_expert + node.local_experts;
                prop_assert!(in_node.all(|expert| node.rank_of(expert as i32) == Some(index)));
            }
        }
    }
}
