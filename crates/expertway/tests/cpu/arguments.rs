//! Bad arguments are errors that name them, and nothing is written.

use expertway::{Activation, DType, Device, Error, GroupedLinear, Linear, Result, Route, internal::reference};

use crate::array::Array;
use crate::experts::{Case, Layer};
use crate::linear::run_grouped;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, start: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Value(_) | Error::Type(_)) && error.to_string().starts_with(start), "{error:?}");
}

fn ones(dtype: DType, shape: &[usize]) -> Array {
    Array::dense(dtype, shape).filled(|| 1.0)
}

#[test]
fn counts_must_fit_the_rows() {
    let (x, w) = (ones(DType::BF16, &[4, 8]), ones(DType::BF16, &[3, 8, 8]));
    for (counts, start) in [
        ([2, -1, 1], "`counts` is -1 for expert 1"),
        ([2, 2, 1], "`counts` sums to 5"),
        ([i64::MAX, i64::MAX, 2], "`counts` sums to 18446744073709551616"),
    ] {
        let (mut counts, mut out) = (counts.into_iter(), Array::dense(DType::BF16, &[4, 8]));
        let counts = Array::dense(DType::I64, &[3]).filled(|| counts.next().unwrap() as f64);
        assert_refused(run_grouped(GroupedLinear::new(x.tensor(), w.tensor(), counts.tensor()), &mut out), start);
        assert!(out.values().iter().all(|value| value.is_nan()));
    }
}

#[test]
fn linear_names_a_wrong_argument() {
    let run = |x: Array, w: Array, mut out: Array| {
        Linear::new(x.tensor(), w.tensor()).run(&Device::cpu(), out.tensor_mut(), Array::scratch(0).tensor_mut())
    };
    let bf16 = |rows, cols| ones(DType::BF16, &[rows, cols]);
    assert_refused(run(bf16(2, 12), bf16(5, 12), bf16(2, 5)), "`w` has shape [5, 12]");
    assert_refused(run(bf16(2, 16), bf16(5, 8), bf16(2, 5)), "`x` has shape [2, 16]");
    assert_refused(run(bf16(2, 8), bf16(5, 8), bf16(2, 4)), "`out` has shape [2, 4]");
    assert_refused(run(bf16(2, 8), ones(DType::F16, &[5, 8]), bf16(2, 5)), "`w` is float16");
    assert_refused(run(bf16(2, 8), bf16(5, 8), ones(DType::F16, &[2, 5])), "`out` is float16");
    assert_refused(run(Array::stale(DType::BF16, &[2, 8], true, 0), bf16(5, 8), bf16(2, 5)), "`x` has strides");
    assert_refused(run(bf16(2, 8), bf16(5, 8), Array::sparse(DType::BF16, &[2, 5], &[0, 1])), "`out` has strides");
}

#[test]
fn experts_names_a_wrong_argument() {
    let layer = || Case::new(DType::BF16, [2, 16, 8, 3, 2]).build();
    let changed = |change: fn(&mut Layer)| {
        let mut layer = layer();
        change(&mut layer);
        layer.call().scratch_bytes(&Device::cpu())
    };
    assert_refused(changed(|layer| layer.ids = ones(DType::F32, &[2, 2])), "`ids` is float32");
    assert_refused(changed(|layer| layer.ids = ones(DType::I32, &[2, 33])), "`ids` has 33 slots");
    assert_refused(changed(|layer| layer.topk_weights = ones(DType::F32, &[2, 3])), "`topk_weights` has shape");
    assert_refused(changed(|layer| layer.gate_up = ones(DType::BF16, &[3, 8, 16])), "`gate_up` has shape");
    assert_refused(changed(|layer| layer.down = ones(DType::F32, &[3, 16, 8])), "`down` is float32");
    assert_refused(changed(|layer| layer.x = ones(DType::BF16, &[2, 24])), "`down` has shape");

    let (layer, mut out) = (layer(), Array::dense(DType::BF16, &[2, 16]));
    let mut short = Array::dense(DType::U8, &[layer.scratch_bytes() - 1]);
    assert_refused(layer.call().run(&Device::cpu(), out.tensor_mut(), short.tensor_mut()), "`scratch` holds");
    assert_refused(reference::experts(&layer.call(), Some(&[2])), "`tokens` names 2");
    assert_refused(Activation::new("mish"), "`activation` is \"mish\"");
    assert_refused(Activation::default().limit(f32::NAN), "`limit` is NaN");
}

#[test]
fn route_names_a_wrong_argument() {
    let logits = ones(DType::F32, &[1, 8]);
    let run = |route: Route<'_>| {
        route.run(&Device::cpu(), ones(DType::I32, &[1, 3]).tensor_mut(), ones(DType::F32, &[1, 3]).tensor_mut())
    };
    let route = |top_k| Route::new(logits.tensor(), top_k);
    assert_refused(run(route(0)), "`top_k` is 0");
    assert_refused(run(route(3).groups(4, 1)), "`top_k` is 3");
    assert_refused(run(route(3).groups(3, 1)), "`groups` is 3");
    assert_refused(run(route(3).groups(2, 0)), "`keep_groups` is 0");
    assert_refused(run(route(3).scale(f32::INFINITY)), "`scale` is inf");
    assert_refused(run(route(2)), "`ids` has shape [1, 3]");
}
