//! Seeded random inputs, made fast enough for the weights of the largest models.

use expertway::bf16;
use rand::{distr::weighted::WeightedIndex, prelude::*, rngs::Xoshiro256PlusPlus as Random};
use rand_distr::StandardNormal;
use rayon::prelude::*;

use crate::Result;
use crate::memory::require_host_memory;

/// `len` values with mean 0. They are drawn from a table of normal ones, which is several times as fast as sampling each.
pub fn normal(len: usize, deviation: f64, seed: u64) -> Vec<bf16> {
    const CHUNK: usize = 1 << 16;
    let mut random = Random::seed_from_u64(seed);
    let pairs = (0..1 << 15).map(|_| bf16::from_f64(deviation * random.sample::<f64, _>(StandardNormal)));
    let table: Vec<bf16> = pairs.flat_map(|value| [value, -value]).collect();
    // Each chunk has its own generator, so the values do not depend on the number of threads.
    let generators: Vec<_> = (0..len.div_ceil(CHUNK)).map(|_| Random::from_rng(&mut random)).collect();
    let mut values = Vec::new();
    values.par_extend(rayon::iter::repeat_n(bf16::ZERO, len));
    values.par_chunks_mut(CHUNK).zip(generators).for_each(|(chunk, mut random)| {
        for four in chunk.chunks_mut(4) {
            let bits = random.next_u64();
            four.iter_mut().zip(0..).for_each(|(value, at)| *value = table[usize::from((bits >> (16 * at)) as u16)]);
        }
    });
    values
}

/// How tokens choose their experts.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Spread {
    /// Every expert is as likely as any other
    Uniform,
    /// The n-th most popular expert is 1/sqrt(n) as likely as the first
    Skewed,
}

/// Each token's experts and their weights, `[tokens, top_k]`.
pub struct Slots {
    pub ids: Vec<i32>,
    pub weights: Vec<f32>,
}

impl Slots {
    /// `top_k` different experts for each token, with weights that sum to 1.
    pub fn random(tokens: usize, experts: usize, top_k: usize, spread: Spread) -> Result<Self> {
        require_host_memory(tokens * top_k * (size_of::<i32>() + size_of::<f32>()))?;
        let mut random = Random::seed_from_u64(tokens as u64);
        let likelihood = |rank| if spread == Spread::Skewed { (rank as f64).sqrt().recip() } else { 1.0 };
        let mut likelihoods: Vec<f64> = (1..=experts).map(likelihood).collect();
        likelihoods.shuffle(&mut random);
        let choice = WeightedIndex::new(likelihoods)?;

        let mut slots = Self { ids: Vec::with_capacity(tokens * top_k), weights: Vec::with_capacity(tokens * top_k) };
        for token in 0..tokens {
            while slots.ids.len() < (token + 1) * top_k {
                let id = choice.sample(&mut random) as i32;
                if !slots.ids[token * top_k..].contains(&id) {
                    slots.ids.push(id);
                }
            }
            // No weight is so small that a check would miss the loss of its slot.
            let weights: Vec<f64> = (0..top_k).map(|_| random.random_range(1.0..2.0)).collect();
            let sum: f64 = weights.iter().sum();
            slots.weights.extend(weights.iter().map(|weight| (weight / sum) as f32));
        }
        Ok(slots)
    }

    /// Sends every token to expert 0 with weight 1.
    pub fn shared(tokens: usize) -> Self {
        Self { ids: vec![0; tokens], weights: vec![1.0; tokens] }
    }

    /// The number of rows that each expert gets.
    pub fn loads(&self, experts: usize) -> Vec<usize> {
        let mut loads = vec![0; experts];
        for &id in self.ids.iter().filter(|&&id| (0..experts as i32).contains(&id)) {
            loads[id as usize] += 1;
        }
        loads
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_have_the_deviation_asked_for() {
        let values = normal(200_001, 0.5, 1);
        let moment = |power| values.iter().map(|value| value.to_f64().powi(power)).sum::<f64>() / values.len() as f64;
        assert!(moment(1).abs() < 0.01 && (moment(2).sqrt() - 0.5).abs() < 0.01);
        assert!(values == normal(200_001, 0.5, 1) && values != normal(200_001, 0.5, 2));
        assert_ne!(values[..100], values[1 << 16..][..100]);
    }

    #[test]
    fn only_skewed_routing_has_a_busy_expert() {
        let busiest =
            |spread| *Slots::random(4096, 32, 4, spread).unwrap().loads(32).iter().max().unwrap() as f64 / 512.0;
        assert!(busiest(Spread::Uniform) < 1.2);
        assert!(busiest(Spread::Skewed) > 2.5);
        assert_eq!(Slots::random(5, 8, 8, Spread::Skewed).unwrap().loads(8), [5; 8]);
    }
}
