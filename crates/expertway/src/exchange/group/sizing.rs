//! How large a window is.

use crate::base::Memory;
use crate::exchange::config::GroupConfig;
use crate::exchange::internode::Plan;
use crate::exchange::layout::{ALIGNMENT, CARRIED_BYTES, Comm, Control, DEPTH, TokenLayout, counts_bytes};
use crate::numeric::{BLOCK, DType};

/// A relay rank's buffer grows with the number of its source ranks, up to this size.
const RELAY_BYTES: usize = 128 << 20;
const CONTROL_BYTES: usize = size_of::<Control>().next_multiple_of(ALIGNMENT);

/// A `Comm` with only its window's sizes filled in. A buffer holds `max_tokens` in either direction.
pub(crate) fn window_sizes(config: &GroupConfig, plan: &Plan, memory: Memory) -> Comm {
    let widest = if memory == Memory::Host { DType::F32 } else { DType::BF16 };
    let row = TokenLayout::of_combine(config.hidden * widest.bytes(), 1);
    let dispatch = TokenLayout { slots: config.top_k, scales: config.hidden.div_ceil(BLOCK), ..row };
    // A backward pass carries weights with its partial sums.
    let combine = TokenLayout::of_combine(row.row_bytes + CARRIED_BYTES, config.top_k);
    let [there, back] = [dispatch, combine].map(|load| load.part_bytes().iter().sum::<usize>());
    let own = config.max_tokens * there.max(back);
    let tokens = config.bytes.map_or(own, |bytes| bytes.div_ceil(DEPTH));
    let (sources, experts) = (if config.within_node { 1 } else { plan.most_sources }, config.experts);
    let tokens = tokens.max(RELAY_BYTES.min(tokens * sources)).next_multiple_of(ALIGNMENT);
    let relay_bytes = match config.within_node || plan.nodes.len() == 1 {
        true => 0,
        false => (sources + 1) * counts_bytes(plan.node_experts(experts), plan.members().len()),
    };
    // A token's metadata takes one more slot.
    let metadata_bytes = if relay_bytes == 0 { 0 } else { ALIGNMENT };
    let buffer_bytes = counts_bytes(experts, plan.ranks()) + 2 * ALIGNMENT + tokens + metadata_bytes + relay_bytes;
    let [first_buffer, buffer_bytes, relay_bytes] =
        [CONTROL_BYTES, buffer_bytes, relay_bytes].map(|bytes| bytes as u64);
    Comm { first_buffer, buffer_bytes, relay_bytes, ..Comm::default() }
}

/// The size of the window that a rank with this plan has on a GPU, before the driver rounds it up.
pub fn planned_window_bytes(config: &GroupConfig, plan: &Plan) -> usize {
    window_sizes(config, plan, Memory::Cuda).window_bytes()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::exchange::find_nodes;

    #[test]
    fn a_decoding_window_is_small() {
        assert!(planned_window_bytes(&GroupConfig::new(256, 128, 7168, 8), &nodes_of(8, 8)) < 30 << 20);
    }

    #[test]
    fn a_window_hardly_grows_with_the_nodes() {
        for (tokens, most_mib) in [(128, 260), (4096, 908)] {
            let config = GroupConfig::new(2048, tokens, 7168, 8);
            assert!(planned_window_bytes(&config, &nodes_of(8, 2048)) < most_mib << 20);
        }
    }

    fn nodes_of(size: usize, ranks: usize) -> Plan {
        Plan::new(find_nodes(ranks, |a, b| a / size == b / size), 0)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn parts_lie_apart_inside_the_buffer(
            max_tokens in 1..5000usize, hidden in 1..1000usize, top_k in 1..=32usize, ranks in 1..=72usize,
            row_bytes in 8..40_000usize, rows in 1..=32usize, slots in 0..=32usize, scales in 0..300usize,
        ) {
            let config = GroupConfig::new(100, max_tokens, 8 * hidden, top_k);
            let buffer_bytes = window_sizes(&config, &nodes_of(ranks, ranks), Memory::Cuda).buffer_bytes;
            let comm = Comm { buffer_bytes, experts: 100, ranks: ranks as u32, ..Comm::default() };
            let usual = TokenLayout::of_combine(16 * hidden, top_k);
            for load in [usual, TokenLayout { rows: 1, slots: top_k, ..usual }] {
                prop_assert!(load.layout(&comm).unwrap().capacity as usize >= max_tokens);
            }
            if let Ok(layout) = (TokenLayout { row_bytes, rows, slots, scales }).layout(&comm) {
                let tokens = layout.capacity as usize;
                prop_assert!(4 * (100 + ranks) <= layout.slots as usize);
                prop_assert!(layout.slots as usize + tokens * slots * 16 <= layout.scales as usize);
                prop_assert!(layout.scales as usize + tokens * scales * 4 <= layout.rows as usize);
                prop_assert!(layout.rows + (tokens * rows) as u64 * u64::from(layout.pitch) <= buffer_bytes);
                prop_assert!(layout.pitch as usize >= row_bytes && layout.rows % 16 == 0);
            }
        }
    }
}
