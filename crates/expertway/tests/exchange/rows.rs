//! Every row arrives where it should, and every sum has the right bits.

use std::{thread, time::Duration};

use expertway::{DType, GroupConfig, Sizes, Terms};

use crate::Random;
use crate::case::Case;
use crate::ranks::{Platform, on_ranks};
use crate::trip::Trip;

on_each_platform!(
    ten_thousand_exchanges_with_random_sizes_and_delays,
    every_number_of_ranks,
    the_largest_sizes,
    empty_batches,
    oversized_batches_go_in_rounds,
    rows_wider_than_the_window_go_in_rounds,
    routes_can_be_used_again_in_any_order,
    the_order_of_terms_shows_in_the_sums,
);

fn dtypes(platform: Platform) -> &'static [DType] {
    &[DType::BF16, DType::F16, DType::F32][..if platform == Platform::Cpu { 3 } else { 2 }]
}

fn config(limits: &Case) -> GroupConfig {
    GroupConfig::new(limits.experts, limits.tokens.iter().copied().fold(1, usize::max), limits.width, limits.top_k)
}

fn random_cases(platform: Platform, config: GroupConfig, limits: &Case, count: usize) {
    on_ranks(platform, limits.tokens.len(), config, |rank, group| {
        for seed in 0..count {
            let case = Case::random(seed + 100 * limits.experts, limits, dtypes(platform));
            Trip { rank, group, case: &case }.there_and_back().unwrap();
        }
    });
}

/// Two cases at a time, so that each buffer is reused while a slow rank is still a step behind.
fn ten_thousand_exchanges_with_random_sizes_and_delays(platform: Platform) {
    let limits = Case { width: 136, top_k: 5, ..Case::plain(10, &[6; 4]) };
    for (half, sizes) in [Sizes::Exact, Sizes::Worst].into_iter().enumerate() {
        on_ranks(platform, 4, config(&limits).sizes(sizes), |rank, group| {
            let mut random = Random::of(&[rank.number]);
            let mut dawdle = || thread::sleep(Duration::from_micros(random.below(4000).saturating_sub(3700) as u64));
            for seed in (half * 2500..(half + 1) * 2500).step_by(2) {
                rank.reuse_memory();
                let cases = [seed, seed + 1].map(|seed| Case::random(seed, &limits, dtypes(platform)));
                let [a, b] = cases.each_ref().map(|case| Trip { rank, group, case });
                let sent_a = a.send('x', None).unwrap();
                dawdle();
                let (sent_b, landed_a) = (b.send('x', None).unwrap(), a.receive(sent_a).unwrap());
                dawdle();
                let (back_a, landed_b) = (a.send_back(&landed_a.route).unwrap(), b.receive(sent_b).unwrap());
                dawdle();
                let back_b = b.send_back(&landed_b.route).unwrap();
                for (trip, back, dispatched) in [(a, back_a, landed_a), (b, back_b, landed_b)] {
                    trip.finish_into(back, &trip.output()).unwrap();
                    trip.check_dispatch('x', &dispatched, &[]).unwrap();
                }
            }
        });
    }
}

fn every_number_of_ranks(platform: Platform) {
    let sizes = [(1, 5), (2, 2), (3, 8), (6, 64), (8, 30), (17, 40), (33, 33), (64, 256), (72, 100)];
    // A GPU has 32 queues.
    for (ranks, experts) in sizes.into_iter().filter(|&(ranks, _)| platform == Platform::Cpu || ranks < 32) {
        let limits = Case { width: 264, top_k: 10, ..Case::plain(experts, &vec![9; ranks]) };
        random_cases(platform, config(&limits), &limits, if ranks > 8 { 4 } else { 16 });
    }
}

fn the_largest_sizes(platform: Platform) {
    let many_slots = Case { width: 16, top_k: 32, ..Case::plain(2048, &[300, 70, 1]) };
    let long_rows = Case { width: 9000, top_k: 3, ..Case::plain(7, &[5, 9]) };
    let many_tokens = Case { width: 24, top_k: 8, ..Case::plain(64, &[1500, 1100]) };
    for limits in [many_slots, long_rows, many_tokens] {
        random_cases(platform, config(&limits), &limits, 10);
        let full = Case { alignment: Some(1), terms: Terms::Slots, ..limits };
        on_ranks(platform, full.tokens.len(), config(&full), |rank, group| {
            Trip { rank, group, case: &full }.there_and_back().unwrap()
        });
    }
}

fn empty_batches(platform: Platform) {
    for sizes in [Sizes::Auto, Sizes::Exact, Sizes::Worst] {
        on_ranks(platform, 2, GroupConfig::new(4, 1, 64, 4).sizes(sizes), |rank, group| {
            for (tokens, alignment) in [[1, 0], [0, 0], [0, 1]].into_iter().flat_map(|t| [(t, None), (t, Some(8))]) {
                Trip { rank, group, case: &Case { alignment, ..Case::plain(4, &tokens) } }.there_and_back().unwrap();
            }
        });
    }
}

fn oversized_batches_go_in_rounds(platform: Platform) {
    let limits = Case { width: 200, ..Case::plain(7, &[70, 33, 2]) };
    random_cases(platform, GroupConfig::new(7, 2, 200, 4).sizes(Sizes::Exact), &limits, 20);
}

fn rows_wider_than_the_window_go_in_rounds(platform: Platform) {
    let limits = Case { width: 400, ..Case::plain(7, &[40; 3]) };
    random_cases(platform, GroupConfig::new(7, 40, 32, 2).sizes(Sizes::Worst), &limits, 12);
}

fn routes_can_be_used_again_in_any_order(platform: Platform) {
    let limits = Case::plain(9, &[20, 12, 5]);
    for config in [config(&limits).sizes(Sizes::Worst), GroupConfig::new(9, 2, 64, 4).sizes(Sizes::Exact)] {
        on_ranks(platform, 3, config, |rank, group| {
            let cases: Vec<_> = (0..6).map(|seed| Case::random(seed, &limits, dtypes(platform))).collect();
            let routes: Vec<_> =
                cases.iter().map(|case| Trip { rank, group, case }.dispatch('x', None).unwrap()).collect();
            for index in [5, 0, 3, 0, 1, 4, 2] {
                let case =
                    Case { width: 24, cast: index == 3, fp8_scales: None, weighted: index < 3, ..cases[index].clone() };
                let trip = Trip { rank, group, case: &case };
                trip.combine(&trip.dispatch('y', Some(&routes[index])).unwrap()).unwrap();
                trip.combine(&routes[index]).unwrap();
            }
        });
    }
}

/// Otherwise the other tests could not tell the orders apart.
fn the_order_of_terms_shows_in_the_sums(platform: Platform) {
    let case = |terms| Case { terms, top_k: 6, alignment: Some(1), ..Case::plain(4, &[8; 4]) };
    let cases = [Terms::Ranks, Terms::RanksBySlot, Terms::Slots].map(case);
    let sums = cases
        .each_ref()
        .map(|case| crate::ranks::encode(case.dtype, (0..8).flat_map(|token| case.sum(&[0, 1, 2, 3], 0, token))));
    assert!(sums[0] != sums[1] && sums[1] != sums[2] && sums[0] != sums[2]);
    on_ranks(platform, 4, config(&cases[0]), |rank, group| {
        cases.iter().for_each(|case| Trip { rank, group, case }.there_and_back().unwrap());
    });
}
