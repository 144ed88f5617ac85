//! How large a window is.

use crate::{
    base::tensor::Memory,
    exchange::{
        config::GroupConfig,
        internode::Plan,
        layout::{ALIGNMENT, CARRIED_BYTES, Control, DEPTH, Load, Team, counts_bytes},
    },
    numeric::{dtype::DType, fp8::BLOCK},
};

/// A buffer grows with a host's guests up to this size.
const HOSTING_BYTES: usize = 128 << 20;
const CONTROL_BYTES: usize = size_of::<Control>().next_multiple_of(ALIGNMENT);

/// A team with only the sizes of its windows. A buffer has room for `max_tokens` in either direction.
pub(crate) fn buffers(config: &GroupConfig, plan: &Plan, memory: Memory) -> Team {
    let widest = if memory == Memory::Host { DType::F32 } else { DType::BF16 };
    let row = Load { row_bytes: config.hidden * widest.bytes(), rows: 1, slots: 0, scales: 0 };
    let dispatch = Load { slots: config.top_k, scales: config.hidden.div_ceil(BLOCK), ..row };
    let [there, back] =
        [dispatch, Load { rows: config.top_k, ..row }].map(|load| load.part_bytes().iter().sum::<usize>());
    // A backward pass carries weights with its terms. It may go in rounds, but one token must fit.
    let own = (config.max_tokens * there.max(back)).max(back + config.top_k * CARRIED_BYTES);
    let tokens = config.bytes.map_or(own, |bytes| bytes.div_ceil(DEPTH));
    let (guests, experts) = (if config.within_node { 1 } else { plan.most_guests }, config.experts);
    let tokens = tokens.max(HOSTING_BYTES.min(tokens * guests)).next_multiple_of(ALIGNMENT);
    let guest_bytes = match config.within_node || plan.nodes.len() == 1 {
        true => 0,
        false => (guests + 1) * counts_bytes(plan.node_experts(experts), plan.members().len()),
    };
    // A note takes the place of a slot.
    let note_bytes = if guest_bytes == 0 { 0 } else { ALIGNMENT };
    let buffer_bytes = counts_bytes(experts, plan.ranks()) + 2 * ALIGNMENT + tokens + note_bytes + guest_bytes;
    let [first_buffer, buffer_bytes, guest_bytes] =
        [CONTROL_BYTES, buffer_bytes, guest_bytes].map(|bytes| bytes as u64);
    Team { first_buffer, buffer_bytes, guest_bytes, ..Team::default() }
}

/// The size of the window that a rank with this plan has on a GPU, before the driver rounds it up.
pub fn planned_window_bytes(config: &GroupConfig, plan: &Plan) -> usize {
    buffers(config, plan, Memory::Cuda).window_bytes()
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
        for (tokens, most_mib) in [(128, 260), (4096, 900)] {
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
            let buffer_bytes = buffers(&config, &nodes_of(ranks, ranks), Memory::Cuda).buffer_bytes;
            let team = Team { buffer_bytes, experts: 100, ranks: ranks as u32, ..Team::default() };
            let usual = Load { row_bytes: 16 * hidden, rows: top_k, slots: 0, scales: 0 };
            for load in [usual, Load { rows: 1, slots: top_k, ..usual }] {
                prop_assert!(load.parts(&team).unwrap().capacity as usize >= max_tokens);
            }
            if let Ok(parts) = (Load { row_bytes, rows, slots, scales }).parts(&team) {
                let tokens = parts.capacity as usize;
                prop_assert!(4 * (100 + ranks) <= parts.slots as usize);
                prop_assert!(parts.slots as usize + tokens * slots * 16 <= parts.scales as usize);
                prop_assert!(parts.scales as usize + tokens * scales * 4 <= parts.rows as usize);
                prop_assert!(parts.rows + (tokens * rows) as u64 * u64::from(parts.pitch) <= buffer_bytes);
                prop_assert!(parts.pitch as usize >= row_bytes && parts.rows % 16 == 0);
            }
        }
    }
}
