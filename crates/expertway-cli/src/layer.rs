//! A layer's weights in host memory, random or from a checkpoint.

use std::ops::Range;

use expertway::{DType, LayerConfig, LowBit, Memory, Packing, Part, StoredLayer, Tensor, Weight, WeightFormat, bf16};

use crate::memory::require_host_memory;
use crate::models::Model;
use crate::{Result, random};

/// Elements from one random expert's start to the next one's: a 16-byte step that no real row length divides.
const RANDOM_STEP: usize = 8 * 1031;

/// A matrix or vector for each expert.
///
/// Random experts are overlapping slices of one array, so all differ, and making them costs little more than making
/// one. A device gets a full copy of each.
pub struct Stack {
    pub values: Vec<bf16>,
    pub shape: Vec<usize>,
    /// Elements from one expert's start to the next one's.
    pub step: usize,
    /// If present, `values` holds the bytes of packed matrices, two to an element.
    pub packing: Option<Packing>,
}

impl Stack {
    fn random(shape: &[usize], deviation: f64, seed: u64) -> Result<Self> {
        let each: usize = shape[1..].iter().product();
        let step = RANDOM_STEP.min(each);
        let len = each + (shape[0] - 1) * step;
        require_host_memory(len * size_of::<bf16>())?;
        Ok(Self { values: random::normal(len, deviation, seed), shape: shape.to_vec(), step, packing: None })
    }

    fn read(layer: &StoredLayer, part: Part) -> Result<Option<Self>> {
        let Some(shape) = layer.shape(part) else { return Ok(None) };
        require_host_memory(shape.iter().product::<usize>() * size_of::<bf16>())?;
        let step = shape[1..].iter().product();
        Ok(Some(Self { values: layer.read(part)?, shape: shape.to_vec(), step, packing: None }))
    }

    /// Low-bit weights stay as they are. Others, FP8 among them, are quantised to `format`, if that is given.
    fn read_weights(layer: &StoredLayer, part: Part, format: Option<LowBit>) -> Result<Option<Self>> {
        let Some(shape) = layer.shape(part) else { return Ok(None) };
        let quantized =
            |format: LowBit| WeightFormat::for_quantizing(&format.to_string(), shape, DType::BF16, None, None);
        let asked = format.map(quantized).transpose()?.and_then(WeightFormat::packing);
        let own = layer.packing(part).filter(|own| asked.is_none() || own.format() != LowBit::Fp8Groups);
        let Some(packing) = own.or(asked) else { return Self::read(layer, part) };
        require_host_memory(2 * shape[0] * packing.bytes())?;
        let bytes = layer.read_packed(part, 0..shape[0], packing)?;
        let values = bytes.as_chunks().0.iter().map(|&pair| bf16::from_ne_bytes(pair)).collect();
        Ok(Some(Self { values, shape: shape.to_vec(), step: packing.bytes() / 2, packing: Some(packing) }))
    }

    /// The elements of `values` that hold one expert.
    pub fn elements_each(&self) -> usize {
        self.packing.map_or_else(|| self.shape[1..].iter().product(), |packing| packing.bytes() / 2)
    }

    /// The type and shape of the tensor that holds it.
    pub fn layout(&self) -> (DType, Vec<usize>) {
        self.packing
            .map_or((DType::BF16, self.shape.clone()), |packing| (DType::U8, vec![self.shape[0], packing.bytes()]))
    }

    pub fn expert(&self, index: usize) -> &[bf16] {
        &self.values[index * self.step..][..self.elements_each()]
    }

    /// A copy of some of the experts.
    pub fn part(&self, experts: Range<usize>) -> Self {
        let values =
            self.values[experts.start * self.step..(experts.end - 1) * self.step + self.elements_each()].to_vec();
        Self { values, shape: [&[experts.len()], &self.shape[1..]].concat(), ..*self }
    }

    pub fn view(&self) -> Result<Tensor<'_>> {
        assert!(self.values.len() >= (self.shape[0] - 1) * self.step + self.elements_each());
        let (dtype, shape) = self.layout();
        let mut strides: Vec<usize> = (1..=shape.len()).map(|dim| shape[dim..].iter().product()).collect();
        strides[0] = self.step * size_of::<bf16>() / dtype.bytes();
        let address = self.values.as_ptr().expose_provenance();
        // SAFETY: the last expert ends inside `values`, which stays borrowed.
        Ok(unsafe { Tensor::from_raw(Memory::Host, address, dtype, &shape, Some(&strides)) }?)
    }
}

/// The weights of one `Experts` call.
pub struct Bank<T> {
    pub gate_up: T,
    pub down: T,
    pub gate_up_bias: Option<T>,
    pub down_bias: Option<T>,
    /// Those of `gate_up` and `down`, if they are low-bit.
    pub packings: [Option<Packing>; 2],
}

impl<T> Bank<T> {
    pub fn try_map<'a, U>(&'a self, convert: impl Fn(&'a T) -> Result<U>) -> Result<Bank<U>> {
        Ok(Bank {
            gate_up: convert(&self.gate_up)?,
            down: convert(&self.down)?,
            gate_up_bias: self.gate_up_bias.as_ref().map(&convert).transpose()?,
            down_bias: self.down_bias.as_ref().map(&convert).transpose()?,
            packings: self.packings,
        })
    }
}

impl Bank<Stack> {
    pub fn experts(&self) -> usize {
        self.down.shape[0]
    }

    /// The weights of one expert, which is also its multiplications for one row.
    pub fn weights_each(&self) -> usize {
        [&self.gate_up, &self.down].iter().map(|stack| stack.shape[1] * stack.shape[2]).sum()
    }

    /// The memory that those take.
    pub fn bytes_each(&self) -> usize {
        (self.gate_up.elements_each() + self.down.elements_each()) * size_of::<bf16>()
    }
}

impl<'a> Bank<Tensor<'a>> {
    pub fn call(self, config: &LayerConfig, [x, ids, weights]: [Tensor<'a>; 3]) -> Result<expertway::Experts<'a>> {
        let weight = |data: Tensor<'a>, packing: Option<Packing>| {
            packing.map_or(Ok(data.into()), |packing| Weight::packed(data, packing))
        };
        let (gate_up, down) = (weight(self.gate_up, self.packings[0])?, weight(self.down, self.packings[1])?);
        Ok(expertway::Experts::new(x, ids, weights, gate_up, down)
            .activation(config.activation)
            .gate_up_bias(self.gate_up_bias)
            .down_bias(self.down_bias))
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
            packings: [None; 2],
        };
        let router = matrices(&[experts, hidden], 5)?;
        Ok(Self { config: model.config, router, router_bias: None, correction_bias: None, routed, shared: None })
    }

    pub fn read(stored: &StoredLayer, format: Option<LowBit>) -> Result<Self> {
        let optional = |part| Stack::read(stored, part);
        let weights = |part| Stack::read_weights(stored, part, format);
        let bank = |gate_up, down| -> Result<Option<Bank<Stack>>> {
            Ok(weights(gate_up)?.zip(weights(down)?).map(|(gate_up, down)| {
                let packings = [gate_up.packing, down.packing];
                Bank { gate_up, down, gate_up_bias: None, down_bias: None, packings }
            }))
        };
        Ok(Self {
            config: *stored.config(),
            router: optional(Part::Router)?.ok_or("the layer has no router")?,
            router_bias: optional(Part::RouterBias)?,
            correction_bias: stored
                .shape(Part::CorrectionBias)
                .map(|_| stored.read(Part::CorrectionBias))
                .transpose()?,
            routed: Bank {
                gate_up_bias: optional(Part::GateUpBias)?,
                down_bias: optional(Part::DownBias)?,
                ..bank(Part::GateUp, Part::Down)?.ok_or("the layer has no experts")?
            },
            shared: bank(Part::SharedGateUp, Part::SharedDown)?,
        })
    }
}
