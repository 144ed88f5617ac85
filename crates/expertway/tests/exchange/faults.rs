//! Late, absent and disagreeing ranks end in errors that name them.

use std::{sync::Barrier, thread, time::Duration};

use expertway::{DType, Device, Error, ExpertGroup, Experts, GroupConfig, Result, Sizes, Tensor, TensorMut, Terms};

use crate::case::Case;
use crate::ranks::{Platform, on_ranks, try_ranks};
use crate::trip::Trip;

on_each_platform!(
    a_late_rank_is_waited_for_and_shows_in_the_statistics,
    ranks_later_than_the_timeout_are_named,
    a_rank_that_leaves_is_named_at_once,
    settings_that_differ_are_named_on_every_rank,
    calls_that_differ_are_named_on_every_rank,
    routes_that_differ_are_refused,
    one_token_too_many_is_an_error_on_every_rank,
    a_third_exchange_in_flight_is_refused_and_harms_nothing,
    a_batch_in_rounds_cannot_overlap_another,
    an_exchange_that_is_dropped_or_received_out_of_order_ends_the_group,
    survivors_mask_a_late_rank_and_go_on,
);

const SHORT: Duration = Duration::from_millis(400);

fn config() -> GroupConfig {
    GroupConfig::new(8, 6, 64, 4)
}

#[track_caller]
fn assert_says<T>(outcome: Result<T>, phrases: &[&str]) {
    let message = outcome.err().expect("an error").to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message:?} lacks one of {phrases:?}");
}

#[track_caller]
fn failed_rank(group: &ExpertGroup) -> Option<usize> {
    let Err(Error::Group(error)) = group.check() else { panic!("the group has not ended") };
    error.failed_rank
}

fn a_late_rank_is_waited_for_and_shows_in_the_statistics(platform: Platform) {
    let case = Case::plain(8, &[6, 5, 4]);
    on_ranks(platform, 3, config(), |rank, group| {
        thread::sleep(SHORT * u32::from(rank.number == 1));
        (0..2).for_each(|_| Trip { rank, group, case: &case }.there_and_back().unwrap());
        let statistics = group.statistics(&rank.device).unwrap();
        assert!(statistics.expert_load.iter().copied().eq(case.rows_of(rank.number).2.iter().map(|&n| 2 * n as u64)));
        let slowest = (0..3).max_by_key(|&peer| statistics.wait[peer]).unwrap();
        assert!(rank.number == 1 || (slowest == 1 && statistics.wait[1] > SHORT / 2), "{statistics:?}");
    });
}

fn ranks_later_than_the_timeout_are_named(platform: Platform) {
    let (case, given_up) = (Case::plain(8, &[6; 4]), Barrier::new(4));
    on_ranks(platform, 4, config(), |rank, group| {
        let trip = Trip { rank, group, case: &case };
        let route = trip.dispatch('x', None).unwrap();
        group.set_timeout(SHORT).unwrap();
        if rank.number % 2 == 0 {
            let out = trip.output();
            assert_says(trip.finish_into(trip.send_back(&route).unwrap(), &out), &["rank 1, rank 3 did not", "400ms"]);
            assert!(out.bytes().iter().all(|&byte| byte == 0xff));
        }
        given_up.wait();
        assert_says(trip.combine(&route).and_then(|()| trip.combine(&route)), &["rank 1, rank 3 did not"]);
        assert_eq!(failed_rank(group), Some(1));
        assert!(group.statistics(&rank.device).is_ok());
    });
}

fn a_rank_that_leaves_is_named_at_once(platform: Platform) {
    let case = Case::plain(8, &[6; 3]);
    on_ranks(platform, 3, config().sizes(Sizes::Worst), |rank, group| {
        let trip = Trip { rank, group, case: &case };
        trip.there_and_back().unwrap();
        if rank.number == 2 {
            thread::sleep(SHORT);
            group.close();
            return assert_says(trip.there_and_back(), &["rank 2 has closed"]);
        }
        let dispatched = trip.receive(trip.send('x', None).unwrap());
        rank.synchronize();
        assert_says(group.check(), &["rank 2 has closed"]);
        assert_eq!(failed_rank(group), Some(2));
        // On a GPU the call has returned before the wait fails.
        assert_eq!(dispatched.is_ok(), platform == Platform::Gpu);
        assert!(dispatched.iter().all(|dispatched| {
            [&dispatched.x, &dispatched.ids].iter().all(|a| a.bytes().iter().all(|&byte| byte == 0xff))
        }));
    });
}

fn settings_that_differ_are_named_on_every_rank(platform: Platform) {
    let others = [
        (GroupConfig::new(9, 6, 64, 4), "`num_experts` is 8 on rank 0 and 9 on rank 2"),
        (GroupConfig::new(8, 7, 64, 4), "`max_tokens` is 6 on rank 0 and 7 on rank 2"),
        (GroupConfig::new(8, 6, 72, 4), "`hidden` is 64 on rank 0 and 72 on rank 2"),
        (config().sizes(Sizes::Exact), "`sizes` is auto on rank 0 and exact on rank 2"),
        (GroupConfig::new(8, 6, 60, 4), "`hidden` is 60"),
    ];
    for (other, message) in others {
        try_ranks(
            platform,
            3,
            |rank| if rank == 2 { other } else { config() },
            |_, group| assert_says(group, &[message]),
        );
    }
    try_ranks(platform, 3, |_| GroupConfig::new(2, 6, 64, 4), |_, group| assert_says(group, &["`num_experts` is 2"]));
}

fn calls_that_differ_are_named_on_every_rank(platform: Platform) {
    let usual = Case { alignment: Some(1), ..Case::plain(8, &[6; 3]) };
    let others = [
        (Case { dtype: DType::F16, ..usual.clone() }, ["sends bfloat16", "sends float16"]),
        (Case { width: 32, ..usual.clone() }, ["rows of 64", "rows of 32"]),
        (Case { top_k: 3, ..usual.clone() }, ["4 slots", "3 slots"]),
        (Case { cast: true, ..usual.clone() }, ["sends bfloat16", "sends float8_e4m3fn"]),
        (Case { alignment: None, ..usual.clone() }, ["by expert", "by token"]),
        (Case { terms: Terms::Slots, ..usual.clone() }, ["for each rank", "for each slot"]),
    ];
    for (other, phrases) in &others {
        on_ranks(platform, 3, config(), |rank, group| {
            let case = if rank.number == 1 { other } else { &usual };
            assert_says(Trip { rank, group, case }.there_and_back(), &[phrases[0], phrases[1], "rank 1"]);
        });
    }
}

fn routes_that_differ_are_refused(platform: Platform) {
    let case = Case::plain(8, &[6; 2]);
    let foreign = on_ranks(platform, 2, config(), |rank, group| {
        let trip = Trip { rank, group, case: &case };
        let routes = [(); 2].map(|()| trip.dispatch('x', None).unwrap());
        assert_says(trip.combine(&routes[rank.number]), &["route of exchange 1", "route of exchange 2"]);
        assert_eq!(failed_rank(group), None);
        routes[0].clone()
    });
    on_ranks(platform, 2, config(), |rank, group| {
        assert_says(
            Trip { rank, group, case: &case }.combine(&foreign[rank.number]),
            &["`route` comes from another group"],
        );
    });
}

fn one_token_too_many_is_an_error_on_every_rank(platform: Platform) {
    on_ranks(platform, 3, config(), |rank, group| {
        let outcome = Trip { rank, group, case: &Case::plain(8, &[6, 7, 6]) }.there_and_back();
        assert_eq!(matches!(outcome, Err(Error::Value(_))), rank.number == 1);
        assert_says(outcome, &["7 tokens", "`max_tokens` is 6"]);
        assert_says(group.check(), &["rank 1 has left"]);
        assert_eq!(failed_rank(group), Some(1));
    });
}

fn a_third_exchange_in_flight_is_refused_and_harms_nothing(platform: Platform) {
    on_ranks(platform, 2, config(), |rank, group| {
        let trip = Trip { rank, group, case: &Case::plain(8, &[6, 3]) };
        let sent = ['x', 'y'].map(|purpose| (purpose, trip.send(purpose, None).unwrap()));
        assert_says(trip.send('z', None), &["2 exchanges are in flight"]);
        for (purpose, sent) in sent {
            trip.check_dispatch(purpose, &trip.receive(sent).unwrap(), &[]).unwrap();
        }
        trip.there_and_back().unwrap();
    });
}

fn a_batch_in_rounds_cannot_overlap_another(platform: Platform) {
    on_ranks(platform, 2, config().sizes(Sizes::Exact), |rank, group| {
        let trip = Trip { rank, group, case: &Case::plain(8, &[600, 3]) };
        let overlapped = || {
            let (first, _second) = (trip.send('x', None)?, trip.send('y', None)?);
            trip.receive(first)
        };
        assert_says(overlapped(), &["rounds", "cannot overlap"]);
    });
}

fn an_exchange_that_is_dropped_or_received_out_of_order_ends_the_group(platform: Platform) {
    let case = Case::plain(8, &[6]);
    on_ranks(platform, 1, config(), |rank, group| {
        drop(Trip { rank, group, case: &case }.send('x', None).unwrap());
        assert_says(group.check(), &["dropped an exchange"]);
    });
    on_ranks(platform, 1, config(), |rank, group| {
        let trip = Trip { rank, group, case: &case };
        let (_first, second) = (trip.send('x', None).unwrap(), trip.send('y', None).unwrap());
        assert_says(trip.receive(second), &["in the order they were sent"]);
    });
}

fn survivors_mask_a_late_rank_and_go_on(platform: Platform) {
    for alignment in [None, Some(4)] {
        let (whole, gone_on) = (Case { alignment, ..Case::plain(8, &[6; 4]) }, Barrier::new(4));
        let without = Case { masked: vec![2], ..whole.clone() };
        on_ranks(platform, 4, config().mask_failed(true), |rank, group| {
            let [before, after] = [&whole, &without].map(|case| Trip { rank, group, case });
            let route = before.dispatch('x', None).unwrap();
            if rank.number == 2 {
                gone_on.wait();
                return assert_says(before.combine(&route), &["rank 2 was late"]);
            }
            let timeout = group.timeout();
            group.set_timeout(3 * SHORT).unwrap();
            after.finish_into(before.send_back(&route).unwrap(), &after.output()).unwrap();
            group.set_timeout(timeout).unwrap();
            gone_on.wait();
            let dispatched = before.receive(before.send('y', Some(&route)).unwrap()).unwrap();
            before.check_dispatch('y', &dispatched, &[2]).unwrap();
            (0..3).for_each(|_| after.there_and_back().unwrap());
            assert_eq!(group.statistics(&rank.device).unwrap().masked, [2]);
        });
    }
}

/// A layer of two tokens, with one expert on each rank.
fn run_layer(group: &ExpertGroup, number: u32) -> Result<()> {
    let (values, ids, mut out) = ([1f32; 128], [0i32, 1], [0f32; 16]);
    let floats = |shape: &[usize]| Tensor::new(&values[..shape.iter().product()], shape);
    let (x, ids) = (floats(&[2, 8])?, Tensor::new(&ids, &[2, 1])?);
    let layer = Experts::new(x, ids, floats(&[2, 1])?, floats(&[1, 16, 8])?, floats(&[1, 8, 8])?);
    let allocate = |bytes| TensorMut::new(vec![0u8; bytes].leak(), &[bytes]);
    layer.layer_number(number).run_across(group, &Device::cpu(), TensorMut::new(&mut out, &[2, 8])?, allocate)
}

#[test]
fn ranks_that_run_different_layers_get_an_error() {
    on_ranks(Platform::Cpu, 2, GroupConfig::new(2, 2, 8, 1), |rank, group| {
        run_layer(group, 7 * rank.number as u32).unwrap();
        assert_says(run_layer(group, 1 + rank.number as u32), &["layer number 1", "layer number 2"]);
    });
}

#[test]
fn a_second_thread_in_a_call_ends_the_group() {
    let refused = Barrier::new(2);
    on_ranks(Platform::Cpu, 2, GroupConfig::new(2, 2, 8, 1), |rank, group| {
        let call = || assert_says(run_layer(group, 0), &["two threads are calling one group"]);
        if rank.number == 0 {
            // Whichever comes first waits for rank 1.
            thread::scope(|scope| drop([scope.spawn(call), scope.spawn(call)]));
        }
        refused.wait();
        call();
    });
}
