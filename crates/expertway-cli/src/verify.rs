//! Compares what a device computed with float64.

use expertway::{DType, LayerConfig, Score, Tensor, bf16, internal::reference};
use rayon::prelude::*;
use serde::Serialize;

use crate::Result;
use crate::layer::{Bank, Layer, Stack};
use crate::memory::require_host_memory;
use crate::random::Slots;

/// The multiplications that each thread spends on the reference: a few tenths of a second.
const REFERENCE_BUDGET: usize = 1 << 27;
/// Scores closer than this may be ranked either way by a router that works in FP32.
const NEAR_TIE: f64 = 1e-5;

/// The worst error of a result. It is infinite (`null` in JSON) for a NaN or a wrong choice of experts.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Check {
    pub matches: bool,
    pub error: f64,
    pub tolerance: f64,
    pub sampled_tokens: usize,
}

impl Check {
    fn new(error: f64, sampled_tokens: usize) -> Self {
        let tolerance = reference::tolerance(DType::BF16);
        Self { matches: error <= tolerance, error, tolerance, sampled_tokens }
    }

    pub fn and(self, other: Self) -> Self {
        Self::new(self.error.max(other.error), self.sampled_tokens.min(other.sampled_tokens))
    }
}

/// Up to `most` indices below `len`: the first, the last, and the others evenly between.
pub fn evenly_spaced(len: usize, most: usize) -> impl Iterator<Item = usize> {
    let count = most.min(len);
    (0..count).map(move |index| index * (len - 1) / (count - 1).max(1))
}

/// As many tokens as the budget allows.
fn sample(tokens: usize, multiplications_each: usize) -> Vec<usize> {
    evenly_spaced(tokens, (REFERENCE_BUDGET * rayon::current_num_threads() / multiplications_each).clamp(3, 64))
        .collect()
}

/// Checks sampled rows of `out` element by element, and that every row is finite.
pub fn experts(config: &LayerConfig, bank: &Bank<Stack>, x: &[bf16], slots: &Slots, out: &[bf16]) -> Result<Check> {
    let hidden = config.hidden;
    let tokens = x.len() / hidden;
    let top_k = slots.ids.len() / tokens;
    let sampled = sample(tokens, top_k * bank.weights_each());
    let slot_output = |slot: usize| -> Result<Vec<f64>> {
        let x = Tensor::new(&x[slot / top_k * hidden..][..hidden], &[1, hidden])?;
        let id = Tensor::new(&slots.ids[slot..=slot], &[1, 1])?;
        let weight = Tensor::new(&slots.weights[slot..=slot], &[1, 1])?;
        Ok(reference::experts(&bank.try_map(Stack::view)?.call(config, [x, id, weight])?, None)?)
    };
    let sampled_slots: Vec<usize> = sampled.iter().flat_map(|token| token * top_k..(token + 1) * top_k).collect();
    // The reference keeps a row for each slot, and each of its threads a few more and a decoded low-bit matrix.
    let (slot_count, widest) = (sampled_slots.len(), hidden.max(bank.gate_up.shape[1]));
    let decoded = if bank.gate_up.packing.is_some() { bank.gate_up.shape[1] * hidden * size_of::<f32>() } else { 0 };
    let thread_bytes = decoded + 5 * widest * size_of::<f64>();
    let row_bytes = (slot_count + 4 * sampled.len()) * hidden * size_of::<f64>();
    require_host_memory(row_bytes + slot_count.min(rayon::current_num_threads()) * thread_bytes)?;
    let outputs = sampled_slots.into_par_iter().map(slot_output).collect::<Result<Vec<_>>>()?;
    let sums = outputs.chunks(top_k).flat_map(|rows| (0..hidden).map(|col| rows.iter().map(|row| row[col]).sum()));
    let got = sampled.iter().flat_map(|token| &out[token * hidden..][..hidden]).map(|value| value.to_f64());
    let error = match out.par_iter().all(|value| value.is_finite()) {
        true => reference::worst_error(&got.collect::<Vec<_>>(), &sums.collect::<Vec<_>>(), hidden),
        false => f64::INFINITY,
    };
    Ok(Check::new(error, sampled.len()))
}

/// Checks the logits of sampled tokens, and the slots of every token against the logits that the device found.
pub fn router(layer: &Layer, x: &[bf16], logits: &[f64], slots: &Slots) -> Check {
    let LayerConfig { hidden, experts, top_k, .. } = layer.config;
    let sampled = sample(x.len() / hidden, experts * hidden);
    let mut worst = 0.0f64;
    for &token in &sampled {
        let logit = |expert| {
            let products = layer.router.expert(expert).iter().zip(&x[token * hidden..]);
            let bias = layer.router_bias.as_ref().map_or(0.0, |bias| bias.values[expert].to_f64());
            bias + products.map(|(weight, x)| weight.to_f64() * x.to_f64()).sum::<f64>()
        };
        let want: Vec<f64> = (0..experts).map(logit).collect();
        worst = worst.max(reference::worst_error(&logits[token * experts..][..experts], &want, experts));
    }
    for ((logits, ids), got) in logits.chunks(experts).zip(slots.ids.chunks(top_k)).zip(slots.weights.chunks(top_k)) {
        let want = slot_weights(layer, logits, ids).unwrap_or_default();
        let got: Vec<f64> = got.iter().copied().map(f64::from).collect();
        worst = worst.max(reference::worst_error(&got, &want, top_k));
    }
    Check::new(worst, sampled.len())
}

/// The weights of one token's `ids`, or `None` if they are not the experts that its logits choose.
fn slot_weights(layer: &Layer, logits: &[f64], ids: &[i32]) -> Option<Vec<f64>> {
    let config = &layer.config;
    let highest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - highest).exp()).sum();
    let score = |expert: usize| match config.score {
        Score::Sigmoid => 1.0 / (1.0 + (-logits[expert]).exp()),
        Score::SqrtSoftplus => (logits[expert].max(0.0) + (-logits[expert].abs()).exp().ln_1p()).sqrt(),
        _ => (logits[expert] - highest).exp() / total,
    };
    let bias = |expert: usize| layer.correction_bias.as_ref().map_or(0.0, |bias| f64::from(bias[expert]));
    let ranks: Vec<f64> = (0..config.experts).map(|expert| score(expert) + bias(expert)).collect();

    // A group on the edge may or may not be kept: its experts can be chosen, but need not be.
    let group_size = config.experts / config.groups;
    let group_ranks: Vec<f64> = ranks.chunks(group_size).map(|group| descending(group).iter().take(2).sum()).collect();
    let best_groups = descending(&group_ranks);
    let first_dropped = best_groups.get(config.keep_groups).copied().unwrap_or(f64::NEG_INFINITY);
    let may_keep = |expert: usize| group_ranks[expert / group_size] >= best_groups[config.keep_groups - 1] - NEAR_TIE;
    let must_keep = |expert: usize| group_ranks[expert / group_size] > first_dropped + NEAR_TIE;

    let mut chosen = Vec::new();
    for &id in ids {
        let is_allowed = |id: &usize| *id < config.experts && may_keep(*id) && !chosen.contains(id);
        chosen.push(usize::try_from(id).ok().filter(is_allowed)?);
    }
    let lowest = chosen.iter().map(|&expert| ranks[expert]).fold(f64::INFINITY, f64::min);
    if (0..config.experts).any(|other| must_keep(other) && ranks[other] > lowest + NEAR_TIE && !chosen.contains(&other))
    {
        return None;
    }
    let sum = if config.renormalize { chosen.iter().map(|&expert| score(expert)).sum::<f64>() + 1e-20 } else { 1.0 };
    Some(chosen.iter().map(|&expert| score(expert) / sum * f64::from(config.scale)).collect())
}

fn descending(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    sorted
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::{Choice, Machine};
    use crate::random;
    use crate::workload::{DeviceSlots, ExpertsCall, RouterCall};

    #[test]
    fn a_sound_result_passes_and_each_kind_of_fault_fails() -> Result<()> {
        let (tokens, machine) = (100, Machine::open(Choice::Cpu)?);
        let mut layer = Layer::random(&"64x32x16x4".parse()?)?;
        (layer.config.score, layer.config.groups, layer.config.keep_groups) = (Score::Sigmoid, 4, 2);
        layer.correction_bias = Some((0..16).map(|expert| (expert % 3) as f32 / 8.0).collect());
        let x = random::normal(tokens * 64, 1.0, 0);
        let (bank, input) =
            (layer.routed.try_map(|stack| machine.upload_stack(stack))?, machine.upload(&x, &[100, 64])?);
        let mut call =
            ExpertsCall::new(None, &machine, layer.config, &bank, &input, DeviceSlots::poisoned(&machine, 100, 4)?)?;
        let mut routing = RouterCall::new(&machine, &layer, &input)?;
        routing.queue(&input, &mut call.slots)?;
        call.queue(&input)?;

        type Fault<'a> = &'a dyn Fn(&mut Vec<f64>, &mut Slots, &mut Vec<bf16>);
        let matches = |fault: Fault<'_>| -> Result<[bool; 2]> {
            let (mut logits, mut slots, mut out) = (routing.logits()?, call.slots.download()?, call.out.download()?);
            fault(&mut logits, &mut slots, &mut out);
            let checks =
                [router(&layer, &x, &logits, &slots), experts(&layer.config, &layer.routed, &x, &slots, &out)?];
            Ok(checks.map(|check| check.matches))
        };
        assert_eq!(matches(&|_, _, _| {})?, [true, true]);
        assert_eq!(matches(&|logits, _, _| logits[0] -= 1.0)?, [false, true]);
        assert_eq!(matches(&|_, slots, _| slots.ids[0] = (slots.ids[0] + 1) % 16)?, [false, false]);
        assert_eq!(matches(&|_, slots, _| slots.ids[399] = -1)?, [false, false]);
        assert_eq!(matches(&|_, slots, _| slots.weights[399] = 0.0)?, [false, false]);
        assert_eq!(matches(&|_, _, out| out[6399] += bf16::ONE)?, [true, false]);
        let unsampled = (0..tokens).find(|token| !sample(tokens, 1).contains(token)).unwrap();
        assert_eq!(matches(&|_, _, out| out[unsampled * 64] = bf16::NAN)?, [true, false]);
        Ok(())
    }
}
