//! A layer's weights in host memory, random or from a checkpoint.

use std::ops::Range;

use expertway::{DType, LayerConfig, Memory, Part, StoredLayer, Tensor, bf16};

use crate::{Result, machine::require_host_memory, models::Model, random};

/// Elements from one random expert's start to the next one's: a 16-byte step that no real row length divides.
const RANDOM_STEP: usize = 8 * 1031;

/// A matrix or vector for each expert.
///
/// Random experts are overlapping windows on one run of values, so each differs from the others at every place while
/// the whole costs little more to make than one of them. A device gets them laid out in full.
pub struct Stack {
    pub values: Vec<bf16>,
    pub shape: Vec<usize>,
    /// Elements from one expert's start to the next one's.
    pub step: usize,
}

impl Stack {
    fn random(shape: &[usize], deviation: f64, seed: u64) -> Result<Self> {
        let each: usize = shape[1..].iter().product();
        let step = RANDOM_STEP.min(each);
        let len = each + (shape[0] - 1) * step;
        require_host_memory(len * size_of::<bf16>())?;
        Ok(Self { values: random::normal(len, deviation, seed), shape: shape.to_vec(), step })
    }

    fn read(layer: &StoredLayer, part: Part) -> Result<Option<Self>> {
        let Some(shape) = layer.shape(part) else { return Ok(None) };
        require_host_memory(shape.iter().product::<usize>() * size_of::<bf16>())?;
        Ok(Some(Self { values: layer.read(part)?, shape: shape.to_vec(), step: shape[1..].iter().product() }))
    }

    pub fn elements_each(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub fn expert(&self, index: usize) -> &[bf16] {
        &self.values[index * self.step..][..self.elements_each()]
    }

    /// A copy of some of the experts.
    pub fn part(&self, experts: Range<usize>) -> Self {
        let values =
            self.values[experts.start * self.step..(experts.end - 1) * self.step + self.elements_each()].to_vec();
        Self { values, shape: [&[experts.len()], &self.shape[1..]].concat(), step: self.step }
    }

    pub fn view(&self) -> Result<Tensor<'_>> {
        assert!(self.values.len() >= (self.shape[0] - 1) * self.step + self.elements_each());
        let mut strides: Vec<usize> = (1..=self.shape.len()).map(|dim| self.shape[dim..].iter().product()).collect();
        strides[0] = self.step;
        let address = self.values.as_ptr().expose_provenance();
        // SAFETY: the last expert ends inside `values`, which stays borrowed.
        Ok(unsafe { Tensor::from_raw(Memory::Host, address, DType::BF16, &self.shape, Some(&strides)) }?)
    }
}

/// The weights of one `Experts` call.
pub struct Bank<T> {
    pub gate_up: T,
    pub down: T,
    pub gate_up_bias: Option<T>,
    pub down_bias: Option<T>,
}

impl<T> Bank<T> {
    pub fn try_map<'a, U>(&'a self, convert: impl Fn(&'a T) -> Result<U>) -> Result<Bank<U>> {
        Ok(Bank {
            gate_up: convert(&self.gate_up)?,
            down: convert(&self.down)?,
            gate_up_bias: self.gate_up_bias.as_ref().map(&convert).transpose()?,
            down_bias: self.down_bias.as_ref().map(&convert).transpose()?,
        })
    }
}

impl Bank<Stack> {
    pub fn experts(&self) -> usize {
        self.down.shape[0]
    }

    /// The weights of one expert, which is also its multiplications for one row.
    pub fn weights_each(&self) -> usize {
        self.gate_up.elements_each() + self.down.elements_each()
    }
}

impl<'a> Bank<Tensor<'a>> {
    pub fn call(self, config: &LayerConfig, [x, ids, weights]: [Tensor<'a>; 3]) -> expertway::Experts<'a> {
        expertway::Experts::new(x, ids, weights, self.gate_up, self.down)
            .activation(config.activation)
            .gate_up_bias(self.gate_up_bias)
            .down_bias(self.down_bias)
    }
}

pub struct Layer {
    pub config: LayerConfig,
    pub router: Stack,
    pub router_bias: Option<Stack>,
    pub correction_bias: Option<Vec<f32>>,
    pub routed: Bank<Stack>,
    pub shared: Option<Bank<Stack>>,
}

impl Layer {
    /// Normal weights, scaled so that every projection's outputs have deviation 1.
    pub fn random(model: &Model) -> Result<Self> {
        let LayerConfig { hidden, intermediate, experts, .. } = model.config;
        let matrices = |shape: &[usize], seed| Stack::random(shape, (shape[shape.len() - 1] as f64).powf(-0.5), seed);
        let bias = |width, seed| model.biases.then(|| Stack::random(&[experts, width], 0.25, seed)).transpose();
        let routed = Bank {
            gate_up: matrices(&[experts, 2 * intermediate, hidden], 1)?,
            down: matrices(&[experts, hidden, intermediate], 2)?,
            gate_up_bias: bias(2 * intermediate, 3)?,
            down_bias: bias(hidden, 4)?,
        };
        let router = matrices(&[experts, hidden], 5)?;
        Ok(Self { config: model.config, router, router_bias: None, correction_bias: None, routed, shared: None })
    }

    pub fn read(stored: &StoredLayer) -> Result<Self> {
        let optional = |part| Stack::read(stored, part);
        let required = |part| -> Result<Stack> { Ok(optional(part)?.ok_or(format!("the layer has no {part:?}"))?) };
        let bank = |gate_up, down| Bank { gate_up, down, gate_up_bias: None, down_bias: None };
        Ok(Self {
            config: *stored.config(),
            router: required(Part::Router)?,
            router_bias: optional(Part::RouterBias)?,
            correction_bias: stored
                .shape(Part::CorrectionBias)
                .map(|_| stored.read(Part::CorrectionBias))
                .transpose()?,
            routed: Bank {
                gate_up_bias: optional(Part::GateUpBias)?,
                down_bias: optional(Part::DownBias)?,
                ..bank(required(Part::GateUp)?, required(Part::Down)?)
            },
            shared: optional(Part::SharedGateUp)?.zip(optional(Part::SharedDown)?).map(|(up, down)| bank(up, down)),
        })
    }
}
