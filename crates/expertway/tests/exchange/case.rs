//! One dispatch and its combine, which every rank can work out for all of them, and the plain reference for both.

use std::ops::Range;

use expertway::{DType, F8E4M3, Terms, bf16, f16};

use crate::Random;
use crate::ranks::encode;

/// A source rank, one of its tokens, and one of that token's slots.
pub type Entry = (usize, usize, usize);

#[derive(Clone, Debug)]
pub struct Case {
    pub seed: usize,
    pub experts: usize,
    pub tokens: Vec<usize>,
    pub top_k: usize,
    pub width: usize,
    pub dtype: DType,
    pub id_dtype: DType,
    /// What goes out: `dtype`, that cast to FP8, or FP8 with this many scales.
    pub cast: bool,
    pub fp8_scales: Option<usize>,
    pub weighted: bool,
    pub alignment: Option<usize>,
    pub terms: Terms,
    pub row_weights: bool,
    pub topk_weights: bool,
    pub biases: usize,
    /// Ranks whose rows do not come.
    pub masked: Vec<usize>,
}

impl Case {
    pub fn plain(experts: usize, tokens: &[usize]) -> Self {
        Self {
            seed: 0,
            experts,
            tokens: tokens.to_vec(),
            top_k: 4,
            width: 64,
            dtype: DType::BF16,
            id_dtype: DType::I64,
            cast: false,
            fp8_scales: None,
            weighted: true,
            alignment: None,
            terms: Terms::Ranks,
            row_weights: false,
            topk_weights: false,
            biases: 0,
            masked: Vec::new(),
        }
    }

    /// Any mix of options, with sizes up to `limits`'.
    pub fn random(seed: usize, limits: &Self, dtypes: &[DType]) -> Self {
        let mut random = Random::of(&[seed]);
        let (form, width) = (random.below(4), 8 + 8 * random.below(limits.width / 8));
        let alignment = random.pick(&[None, None, Some(1), Some(3), Some(16)]);
        let terms =
            [Terms::Ranks, Terms::RanksBySlot, Terms::Slots][random.below(2 + usize::from(alignment.is_some()))];
        Self {
            seed,
            tokens: limits
                .tokens
                .iter()
                .map(|&most| [0, most, random.below(most + 1)][random.below(5).min(2)])
                .collect(),
            top_k: 1 + random.below(limits.top_k),
            width,
            dtype: random.pick(dtypes),
            id_dtype: random.pick(&[DType::I32, DType::I64]),
            cast: form == 0,
            fp8_scales: (form == 1).then(|| random.below(1 + width.div_ceil(128))),
            weighted: random.flip(),
            alignment,
            terms,
            row_weights: alignment.is_some() && random.flip(),
            topk_weights: terms == Terms::Slots && random.flip(),
            biases: random.below(3),
            ..limits.clone()
        }
    }

    /// Some are unused, in each way that they can be, and a token often names an expert twice.
    pub fn id(&self, (rank, token, slot): Entry) -> i64 {
        let mut random = Random::of(&[self.seed, 0, rank, token, slot]);
        match random.below(24) {
            0 => -1,
            1 => self.experts as i64,
            2 if self.id_dtype == DType::I64 => -1 << 32,
            3..6 => 0,
            _ => random.below(self.experts) as i64,
        }
    }

    pub fn experts_of(&self, rank: usize) -> Range<usize> {
        let each = self.experts.div_ceil(self.tokens.len());
        self.experts.min(rank * each)..self.experts.min((rank + 1) * each)
    }

    pub fn slots(&self, rank: usize) -> impl Iterator<Item = Entry> {
        (0..self.tokens[rank]).flat_map(move |token| (0..self.top_k).map(move |slot| (rank, token, slot)))
    }

    /// `count` numbers that belong to `entry`, different for each `purpose`.
    pub fn numbers(&self, purpose: char, (rank, token, slot): Entry, count: usize) -> Vec<f32> {
        let mut random = Random::of(&[self.seed, purpose as usize, rank, token, slot]);
        (0..count).map(|_| random.number()).collect()
    }

    pub fn weight(&self, purpose: char, (rank, token, slot): Entry) -> f32 {
        Random::of(&[self.seed, purpose as usize, rank, token, slot]).below(1000) as f32 / 999.0
    }

    /// A token as it arrives: its row and its scales.
    pub fn arrives_as(&self, purpose: char, rank: usize, token: usize) -> (Vec<u8>, Vec<f32>) {
        let values = self.numbers(purpose, (rank, token, 0), self.width);
        if let Some(scales) = self.fp8_scales {
            return (encode(DType::F8E4M3, values), self.numbers(purpose, (rank, token, 1), scales));
        } else if !self.cast {
            return (encode(self.dtype, values), Vec::new());
        }
        let largest: Vec<f32> =
            values.chunks(128).map(|block| block.iter().fold(1e-4, |a: f32, b| a.max(b.abs()))).collect();
        let cast =
            values.iter().enumerate().map(|(col, value)| F8E4M3::from_f32(value * (448.0 / largest[col / 128])).0);
        (cast.collect(), largest.iter().map(|largest| largest * (1.0 / 448.0)).collect())
    }

    /// What each row of `rank` holds, with `None` for padding; and the offsets and counts.
    pub fn rows_of(&self, rank: usize) -> (Vec<Option<Entry>>, Vec<usize>, Vec<usize>) {
        let experts = self.experts_of(rank);
        let sources = (0..self.tokens.len()).filter(|source| !self.masked.contains(source));
        let named = sources.flat_map(|source| self.slots(source)).map(|entry| (self.id(entry) as usize, entry));
        let here: Vec<(usize, Entry)> = named.filter(|(expert, _)| experts.contains(expert)).collect();
        let of_expert = |expert| here.iter().filter(move |(named, _)| *named == expert).map(|&(_, entry)| Some(entry));
        let (mut rows, mut offsets) = (Vec::new(), vec![0]);
        if let Some(alignment) = self.alignment {
            for expert in experts.clone() {
                rows.extend(of_expert(expert));
                rows.resize(rows.len().next_multiple_of(alignment), None);
                offsets.push(rows.len());
            }
        } else {
            for source in 0..self.tokens.len() {
                rows.extend(
                    here.iter().filter(|(_, entry)| entry.0 == source).map(|(_, entry)| Some((source, entry.1, 0))),
                );
                rows.dedup();
                offsets.push(rows.len());
            }
        }
        (rows, offsets, experts.map(|expert| of_expert(expert).count()).collect())
    }

    /// The row that `rank` hands to combine for `entry`.
    pub fn result(&self, rank: usize, (source, token, slot): Entry) -> Vec<f32> {
        self.numbers('r', (source, token, if self.alignment.is_some() { slot } else { rank }), self.width)
    }

    /// What combine gives for a token. `owners` has the rank of each expert.
    pub fn sum(&self, owners: &[usize], source: usize, token: usize) -> Vec<f32> {
        let add = |sum: &mut Vec<f32>, weight: f32, row: Vec<f32>| {
            sum.iter_mut().zip(row).for_each(|(sum, value)| *sum = weight.mul_add(value, *sum));
        };
        let owner =
            |slot| owners.get(self.id((source, token, slot)) as usize).filter(|rank| !self.masked.contains(rank));
        let mut terms: Vec<(usize, Vec<usize>)> = Vec::new();
        for (slot, &rank) in (0..self.top_k).filter_map(|slot| Some((slot, owner(slot)?))) {
            let earlier = terms.iter().position(|term| term.0 == rank && self.terms != Terms::Slots);
            let slots = earlier.map_or(Vec::new(), |index| terms.remove(index).1);
            terms.push((rank, [slots, vec![slot]].concat()));
        }
        if self.terms == Terms::Ranks {
            terms.sort();
        }
        let mut sum = vec![0.0; self.width];
        (0..self.biases).for_each(|bias| add(&mut sum, 1.0, self.numbers('b', (source, token, bias), self.width)));
        for (rank, slots) in terms {
            let weight = |given, purpose, slot| if given { self.weight(purpose, (source, token, slot)) } else { 1.0 };
            let mut term = vec![0.0; self.width];
            for &slot in &slots[..if self.alignment.is_some() { slots.len() } else { 1 }] {
                add(&mut term, weight(self.row_weights, 'e', slot), self.result(rank, (source, token, slot)));
            }
            add(
                &mut sum,
                weight(self.topk_weights, 's', slots[0]),
                term.into_iter().map(|value| self.round(value)).collect(),
            );
        }
        sum
    }

    fn round(&self, value: f32) -> f32 {
        match self.dtype {
            DType::BF16 => bf16::from_f32(value).into(),
            DType::F16 => f16::from_f32(value).into(),
            _ => value,
        }
    }
}
