//! `expertway bench --exchange --plan`: what an exchange needs on clusters of several sizes. It needs no GPU.

use std::{hint::black_box, time::Instant};

use expertway::internal::network::{Plan, find_nodes, planned_window_bytes};
use expertway::{GroupConfig, LayerConfig};
use serde::Serialize;
use serde_json::json;

use crate::limit::three_digits;
use crate::memory::require_host_memory;
use crate::models::Model;
use crate::{Output, Result};

const NODE_RANKS: usize = 8;
const CLUSTERS: [usize; 8] = [16, 32, 64, 128, 256, 512, 1024, 2048];
const PLANNING_RUNS: usize = 9;
/// The tokens of a send buffer that cross in one stage.
const CHUNK_TOKENS: usize = 256;
/// The most that scheduling takes for each chunk, while it sorts them.
const CHUNK_BYTES: usize = 256;
const HEADING: &str = " tokens  ranks  planning us  window MiB  node MB  network MB  padded MB";

/// Bytes are of one rank's BF16 rows in one dispatch, and are calculated for uniform routing.
#[derive(Serialize)]
struct Point<'m> {
    model: &'m str,
    tokens: usize,
    ranks: usize,
    planning_us: f64,
    window_bytes: usize,
    node_bytes: f64,
    network_bytes: f64,
    /// The network's, with fixed sizes.
    padded_bytes: usize,
}

/// How many of `holders`, with equal shares of `experts`, a token's `top_k` different experts lie on.
fn holders_reached(holders: usize, experts: usize, top_k: usize) -> f64 {
    let elsewhere = experts as f64 * (1.0 - 1.0 / holders as f64);
    let missed: f64 = (0..top_k).map(|drawn| (elsewhere - drawn as f64).max(0.0) / (experts - drawn) as f64).product();
    holders as f64 * (1.0 - missed)
}

/// A rank's plan, and the median time to find the nodes, make it, and schedule a batch.
fn plan(ranks: usize, tokens: usize) -> Result<(Plan, f64)> {
    // A send buffer goes to each node, and one comes from each.
    require_host_memory(2 * ranks / NODE_RANKS * tokens.div_ceil(CHUNK_TOKENS) * CHUNK_BYTES)?;
    let make = || {
        let start = Instant::now();
        let plan = Plan::new(find_nodes(ranks, |a, b| a / NODE_RANKS == b / NODE_RANKS), ranks - 1);
        let lengths = vec![tokens; plan.nodes.len()];
        black_box(plan.stages(&plan.send_buffers(&lengths, &lengths), CHUNK_TOKENS));
        (plan, start.elapsed().as_secs_f64() * 1e6)
    };
    let mut runs: Vec<_> = (0..PLANNING_RUNS).map(|_| make()).collect();
    runs.sort_by(|a, b| a.1.total_cmp(&b.1));
    Ok(runs.swap_remove(PLANNING_RUNS / 2))
}

pub fn main(shapes: &[Model], token_counts: &[usize], output: Output) -> Result<()> {
    output.line("nodes     of 8 ranks, each rank with at least one expert")?;
    output.line("bytes     of one rank's BF16 rows in a dispatch: calculated for uniform routing, not measured")?;
    let mut points = Vec::new();
    for Model { name, config: LayerConfig { hidden, experts, top_k, .. }, .. } in shapes {
        output.line(format_args!("\n{name}\n{HEADING}"))?;
        for (&tokens, ranks) in token_counts.iter().flat_map(|tokens| CLUSTERS.map(|ranks| (tokens, ranks))) {
            let ((plan, planning_us), nodes, experts) = (plan(ranks, tokens)?, ranks / NODE_RANKS, ranks.max(*experts));
            let batch_bytes = 2 * hidden * tokens;
            // One holder of each kind needs no link: the token's own node, and in each node its relay rank.
            let crossing = |holders, own| {
                batch_bytes as f64 * holders_reached(holders, experts, *top_k) * (1.0 - 1.0 / own as f64)
            };
            let point = Point {
                model: name,
                tokens,
                ranks,
                planning_us,
                window_bytes: planned_window_bytes(&GroupConfig::new(experts, tokens, *hidden, *top_k), &plan),
                node_bytes: crossing(ranks, NODE_RANKS),
                network_bytes: crossing(nodes, nodes),
                padded_bytes: batch_bytes * (nodes - 1),
            };
            let [time, node, network, padded] =
                [planning_us, point.node_bytes / 1e6, point.network_bytes / 1e6, point.padded_bytes as f64 / 1e6]
                    .map(three_digits);
            let window = point.window_bytes.div_ceil(1 << 20);
            output
                .line(format_args!("{tokens:>7}{ranks:>7}{time:>13}{window:>12}{node:>9}{network:>12}{padded:>11}"))?;
            points.push(point);
        }
    }
    output.report(&json!({ "node_ranks": NODE_RANKS, "points": points }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holders_are_counted_as_by_hand() {
        // Of the six pairs among four experts, two lie on one holder and four on both.
        for ((holders, experts, top_k), want) in [((2, 4, 2), 10.0 / 6.0), ((256, 256, 8), 8.0), ((2, 8, 5), 2.0)] {
            assert!((holders_reached(holders, experts, top_k) - want).abs() < 1e-9);
        }
    }
}
