//! Routing, and its gradient, on the CPU.

use super::desc::{Backward, Routing, Score};
use crate::base::Result;
use crate::runtime::{MAX_TOP_K, Team};

/// Logits in one task: enough to pay for waking a thread.
const TASK_LOGITS: usize = 1 << 11;

/// # Safety
/// The operands must be host memory that is valid for the call.
pub(super) unsafe fn run(routing: &Routing) -> Result<()> {
    let (tokens, experts) = (routing.logits.rows, routing.logits.cols);
    let task_tokens = TASK_LOGITS.div_ceil(experts);
    let mut bias = vec![0.0; if routing.ranks_logits { 0 } else { experts }];
    if let Some(given) = routing.bias {
        // SAFETY: there is a bias for each expert.
        unsafe { given.read_floats(0, 0, &mut bias) };
    }
    Team::new(tokens > task_tokens).run_ranges(tokens, task_tokens, |tokens| {
        let mut buffers = Buffers { scores: vec![0.0; experts], experts: Vec::new(), groups: Vec::new() };
        for token in tokens {
            // SAFETY: the token is in range, and belongs to this task alone.
            unsafe { route_token(routing, &bias, token, &mut buffers) };
        }
    });
    Ok(())
}

struct Buffers {
    scores: Vec<f32>,
    experts: Vec<Ranked>,
    groups: Vec<Ranked>,
}

/// A value and its index, ordered best first: by falling value with NaN last, then by rising index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ranked(u64);

impl Ranked {
    fn new(value: f32, index: usize) -> Self {
        // Adding 0 turns -0 into +0, so that they tie.
        let key = if value.is_nan() { u32::MAX } else { Self::flip((value + 0.0).to_bits()) };
        Self(u64::from(key) << 32 | index as u64)
    }

    /// Maps a float's bits to a key that rises as the float falls, and back.
    fn flip(bits: u32) -> u32 {
        if bits >> 31 == 0 { bits ^ (u32::MAX >> 1) } else { bits }
    }

    fn value(self) -> f32 {
        f32::from_bits(Self::flip((self.0 >> 32) as u32))
    }

    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Moves the best `count` to the front, in order, and returns them.
fn best(ranked: &mut [Ranked], count: usize) -> &[Ranked] {
    ranked.select_nth_unstable(count - 1);
    ranked[..count].sort_unstable();
    &ranked[..count]
}

/// # Safety
/// As for [`run`], and nothing else may use this token's outputs.
unsafe fn route_token(routing: &Routing, bias: &[f32], token: usize, buffers: &mut Buffers) {
    let Buffers { scores, experts, groups } = buffers;
    // SAFETY: the token is in range, and there is a score for each logit.
    unsafe { routing.logits.read_floats(token, 0, scores) };
    experts.clear();
    if routing.ranks_logits {
        experts.extend(scores.iter().enumerate().map(|(expert, &logit)| Ranked::new(logit, expert)));
    }
    logits_to_scores(routing.score, scores);
    if !routing.ranks_logits {
        experts.extend(scores.iter().enumerate().map(|(expert, &score)| Ranked::new(score + bias[expert], expert)));
    }
    if routing.groups > 1 {
        let size = scores.len() / routing.groups;
        let top_two = |members: &mut [Ranked]| best(members, 2).iter().map(|member| member.value()).sum();
        groups.clear();
        groups.extend(experts.chunks_mut(size).map(top_two).enumerate().map(|(group, sum)| Ranked::new(sum, group)));
        groups.select_nth_unstable(routing.keep_groups - 1);
        for dropped in &groups[routing.keep_groups..] {
            experts[dropped.index() * size..][..size].fill(Ranked(u64::MAX));
        }
    }
    let chosen = best(experts, routing.ids.cols);
    let sum: f32 = chosen.iter().map(|expert| scores[expert.index()]).sum();
    let divisor = if routing.renormalize { sum + 1e-20 } else { 1.0 };
    let mut weights = [0.0; MAX_TOP_K];
    for (slot, expert) in chosen.iter().map(|expert| expert.index()).enumerate() {
        weights[slot] = scores[expert] / divisor * routing.scale;
        // SAFETY: the token and the slot are in range.
        unsafe { routing.ids.set_index(token, slot, expert as i32) };
    }
    // SAFETY: likewise.
    unsafe { routing.weights.write_floats(token, 0, &weights[..chosen.len()]) };
}

fn softplus(logit: f32) -> f32 {
    logit.max(0.0) + (-logit.abs()).exp().ln_1p()
}

/// The derivative of the logarithm of `sqrt(softplus(logit))`. Far below 0 it is a half, where its formula gives 0 / 0.
fn softplus_slope(logit: f32) -> f32 {
    if logit < -20.0 { 0.5 } else { 0.5 / ((1.0 + (-logit).exp()) * softplus(logit)) }
}

fn logits_to_scores(score: Score, values: &mut [f32]) {
    match score {
        Score::Sigmoid => values.iter_mut().for_each(|value| *value = 1.0 / (1.0 + (-*value).exp())),
        Score::SqrtSoftplus => values.iter_mut().for_each(|value| *value = softplus(*value).sqrt()),
        Score::Softmax => {
            let largest = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            values.iter_mut().for_each(|value| *value = (*value - largest).exp());
            let sum: f32 = values.iter().sum();
            values.iter_mut().for_each(|value| *value /= sum);
        }
    }
}

/// # Safety
/// As for [`run`].
pub(super) unsafe fn run_gradient(backward: &Backward) {
    let (tokens, experts) = (backward.logits.rows, backward.logits.cols);
    let task_tokens = TASK_LOGITS.div_ceil(experts);
    Team::new(tokens > task_tokens).run_ranges(tokens, task_tokens, |tokens| {
        let (mut logits, mut values) = (vec![0.0; experts], vec![0.0; experts]);
        for token in tokens {
            // SAFETY: the token is in range, and belongs to this task alone.
            unsafe { differentiate_token(backward, token, &mut logits, &mut values) };
        }
    });
}

/// A slot's `pull` is the gradient of the logarithm of its score. A softmax also takes the sum of the pulls, `shared`,
/// from every expert by its score. Renormalised pulls cancel but for the divisor's 1e-20, so their sum is written that
/// way, and leaves no rounding noise on the experts that were not chosen.
///
/// # Safety
/// As for [`run`], and nothing else may use this token's output.
unsafe fn differentiate_token(backward: &Backward, token: usize, logits: &mut [f32], values: &mut [f32]) {
    let &Backward { score, renormalize, scale, .. } = backward;
    let (mut grads, mut slots, mut used) = ([0.0; MAX_TOP_K], [(0, 0.0, 0.0); MAX_TOP_K], 0);
    let grads = &mut grads[..backward.ids.cols];
    // SAFETY: the token is in range.
    unsafe {
        backward.logits.read_floats(token, 0, logits);
        backward.grads.read_floats(token, 0, grads);
    }
    values.copy_from_slice(logits);
    logits_to_scores(score, values);
    for (slot, grad) in grads.iter().enumerate() {
        // SAFETY: the token and the slot are in range.
        let id = unsafe { backward.ids.index(token, slot) };
        if let Some(expert) = usize::try_from(id).ok().filter(|&expert| expert < values.len()) {
            slots[used] = (expert, values[expert], grad * scale);
            used += 1;
        }
    }
    let slots = &slots[..used];
    let divisor = if renormalize { slots.iter().map(|(_, score, _)| score).sum::<f32>() + 1e-20 } else { 1.0 };
    let mean: f32 = slots.iter().map(|(_, score, grad)| grad * (score / divisor)).sum();
    let shared = if renormalize { mean * (1e-20 / divisor) } else { mean };
    values.iter_mut().for_each(|value| *value = if score == Score::Softmax { 0.0 - *value * shared } else { 0.0 });
    for &(expert, chosen, grad) in slots {
        let pull = chosen / divisor * if renormalize { grad - mean } else { grad };
        values[expert] += match score {
            Score::Softmax => pull,
            Score::Sigmoid => pull / (1.0 + logits[expert].exp()),
            Score::SqrtSoftplus => pull * softplus_slope(logits[expert]),
        };
    }
    // SAFETY: the token is in range, and the caller's alone.
    unsafe { backward.out.write_floats(token, 0, values) };
}
