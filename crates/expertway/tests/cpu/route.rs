//! The routers against a plain float64 reference.

use expertway::{DType, Device, Route, Score};
use proptest::prelude::*;

use crate::array::Array;
use crate::{Random, any_float, any_index, for_all};

#[derive(Clone, Debug)]
struct Router {
    top_k: usize,
    score: Score,
    renormalize: bool,
    bias: Option<Vec<f64>>,
    groups: usize,
    keep_groups: usize,
    scale: f32,
}

/// Indices from the largest value down, NaN last, and equals in their own order.
fn ranking(values: &[f64]) -> Vec<usize> {
    let (mut numbers, nans): (Vec<usize>, Vec<usize>) = (0..values.len()).partition(|&index| !values[index].is_nan());
    numbers.sort_by(|&a, &b| values[b].partial_cmp(&values[a]).unwrap());
    [numbers, nans].concat()
}

impl Router {
    fn new(top_k: usize, score: Score) -> Self {
        Self { top_k, score, renormalize: true, bias: None, groups: 1, keep_groups: 1, scale: 1.0 }
    }

    fn reference(&self, logits: &[f64]) -> (Vec<usize>, Vec<f64>) {
        let total: f64 = logits.iter().map(|logit| logit.exp()).sum();
        let score =
            |logit: &f64| if self.score == Score::Softmax { logit.exp() / total } else { 1.0 / (1.0 + (-logit).exp()) };
        let scores: Vec<f64> = logits.iter().map(score).collect();
        let keys = match &self.bias {
            Some(bias) => scores.iter().zip(bias).map(|(score, bias)| score + bias).collect(),
            None if self.keep_groups < self.groups => scores.clone(),
            None => logits.to_vec(),
        };
        let size = logits.len() / self.groups;
        let top_two = |keys: &[f64]| ranking(keys).iter().take(2).map(|&index| keys[index]).sum();
        let kept = &ranking(&keys.chunks(size).map(top_two).collect::<Vec<_>>())[..self.keep_groups];
        let ids: Vec<usize> =
            ranking(&keys).into_iter().filter(|id| kept.contains(&(id / size))).take(self.top_k).collect();
        let divisor = if self.renormalize { ids.iter().map(|&id| scores[id]).sum::<f64>() + 1e-20 } else { 1.0 };
        let weights = ids.iter().map(|&id| scores[id] / divisor * f64::from(self.scale)).collect();
        (ids, weights)
    }

    /// Checks every token against the reference, and returns the ids.
    fn check(&self, logits: &Array, ids_dtype: DType) -> Vec<f64> {
        let (tokens, experts) = (logits.tensor().shape()[0], logits.tensor().shape()[1]);
        let bias = self.bias.as_ref().map(|bias| row(bias, &[experts]));
        let [mut ids, mut weights] = [ids_dtype, DType::F32].map(|dtype| Array::dense(dtype, &[tokens, self.top_k]));
        Route::new(logits.tensor(), self.top_k)
            .score(self.score)
            .renormalize(self.renormalize)
            .bias(bias.as_ref().map(Array::tensor))
            .groups(self.groups, self.keep_groups)
            .scale(self.scale)
            .run(&Device::cpu(), ids.tensor_mut(), weights.tensor_mut())
            .unwrap();
        for (token, logits) in logits.values().chunks(experts).enumerate() {
            let (want_ids, want_weights) = self.reference(logits);
            for (slot, (id, want)) in (token * self.top_k..).zip(want_ids.into_iter().zip(want_weights)) {
                let got = weights.get(slot);
                assert_eq!(ids.get(slot), id as f64, "{logits:?}");
                assert!((got - want).abs() <= 1e-5 * want.abs() || (got.is_nan() && want.is_nan()), "{got} for {want}");
            }
        }
        ids.values()
    }

    fn ids(&self, logits: &[f64]) -> Vec<f64> {
        self.check(&row(logits, &[1, logits.len()]), DType::I32)
    }
}

fn row(values: &[f64], shape: &[usize]) -> Array {
    let mut values = values.iter();
    Array::dense(DType::F32, shape).filled(|| *values.next().unwrap())
}

/// Logits and biases come from a few values, so that keys either tie exactly or differ by more than FP32 can hide.
#[test]
fn any_router_matches_the_reference() {
    let sizes = (0..120usize, 1..6usize, 2..12usize, 1..6usize, 1..33usize);
    let options = (any::<[bool; 4]>(), any_float(), any_index(), 0..3usize, any::<u64>());
    for_all(300, (sizes, options), |((tokens, groups, size, keep_groups, top_k), options)| {
        let ([sigmoid, renormalize, biased, special], dtype, ids_dtype, gap, seed) = options;
        let (mut random, experts, keep_groups) = (Random(seed), groups * size, keep_groups.min(groups));
        let bias = biased.then(|| (0..experts).map(|expert| (expert / size % 2) as f64 * 0.1875).collect());
        let logits = Array::stale(dtype, &[tokens, experts], false, gap).filled(|| match random.whole(0, 60) {
            0.0 if special => f64::NAN,
            1.0..4.0 if special => f64::NEG_INFINITY,
            _ => random.whole(-3, 4) * 0.75 + 0.125,
        });
        let (top_k, score) = (top_k.min(keep_groups * size), if sigmoid { Score::Sigmoid } else { Score::Softmax });
        Router { top_k, score, renormalize, bias, groups, keep_groups, scale: 2.5 }.check(&logits, ids_dtype);
    });
}

#[test]
fn ties_go_to_the_lower_id_and_nan_ranks_last() {
    let (nan, lowest) = (f64::NAN, f64::NEG_INFINITY);
    for score in [Score::Softmax, Score::Sigmoid] {
        let router = Router::new(3, score);
        assert_eq!(router.ids(&[1.0, 2.0, 1.0, 2.0]), [1.0, 3.0, 0.0]);
        assert_eq!(router.ids(&[-1.0, -0.0, 0.0, -0.0]), [1.0, 2.0, 3.0]);
        assert_eq!(router.ids(&[nan, lowest, -nan, 0.0]), [3.0, 1.0, 0.0]);
        assert_eq!(router.ids(&[nan; 4]), [0.0, 1.0, 2.0]);
        assert_eq!(router.ids(&[lowest; 4]), [0.0, 1.0, 2.0]);
        assert_eq!(router.ids(&[120.0, 130.0, 140.0, 0.0]), [2.0, 1.0, 0.0]);
    }
}

#[test]
fn a_dropped_group_is_never_chosen() {
    let router = Router { groups: 2, keep_groups: 1, ..Router::new(3, Score::Sigmoid) };
    assert_eq!(router.ids(&[9.0, -9.0, -9.0, f64::NAN, 1.0, 2.0]), [5.0, 4.0, 3.0]);
    let biased = Router { bias: Some(vec![-3.0, -3.0, -3.0, -4.0, -4.0, -4.0]), ..router };
    assert_eq!(biased.ids(&[0.0, 1.0, -1.0, 1.0, 1.0, 1.0]), [1.0, 0.0, 2.0]);
}

#[test]
fn the_most_experts_and_slots_work() {
    let mut random = Random(9);
    Router::new(32, Score::Softmax)
        .check(&Array::dense(DType::BF16, &[5, 2048]).filled(|| random.within(6.0)), DType::I64);
}
