//! The calls of a layer, with their operands in a machine's memory.

use expertway::{DType, Element, ExpertGroup, LayerConfig, Linear, bf16};

use crate::Result;
use crate::layer::{Bank, Layer};
use crate::machine::{Array, Machine};
use crate::memory::host_vec;
use crate::random::Slots;

/// Each token's experts and their weights.
pub struct DeviceSlots<'m> {
    ids: Array<'m>,
    weights: Array<'m>,
}

impl<'m> DeviceSlots<'m> {
    pub fn upload(machine: &'m Machine, slots: &Slots, tokens: usize) -> Result<Self> {
        let shape = [tokens, slots.ids.len() / tokens];
        Ok(Self { ids: machine.upload(&slots.ids, &shape)?, weights: machine.upload(&slots.weights, &shape)? })
    }

    pub fn poisoned(machine: &'m Machine, tokens: usize, top_k: usize) -> Result<Self> {
        let array = |dtype| machine.array(dtype, &[tokens, top_k])?.poisoned();
        Ok(Self { ids: array(DType::I32)?, weights: array(DType::F32)? })
    }

    pub fn download(&self) -> Result<Slots> {
        Ok(Slots { ids: self.ids.download()?, weights: self.weights.download()? })
    }
}

/// From tokens to logits, and from logits to slots.
pub struct RouterCall<'m> {
    machine: &'m Machine,
    config: LayerConfig,
    weight: Array<'m>,
    bias: Option<Array<'m>>,
    correction_bias: Option<Array<'m>>,
    logits: Array<'m>,
    scratch: Array<'m>,
}

impl<'m> RouterCall<'m> {
    pub fn new(machine: &'m Machine, layer: &Layer, x: &Array<'_>) -> Result<Self> {
        let config = layer.config;
        let weight = machine.upload_stack(&layer.router)?;
        let bias = layer.router_bias.as_ref().map(|bias| machine.upload_stack(bias)).transpose()?;
        let correction = layer.correction_bias.as_ref().map(|bias| machine.upload(bias, &[config.experts]));
        let dtype = if config.float32_logits { DType::F32 } else { DType::BF16 };
        let logits = machine.array(dtype, &[x.view()?.shape()[0], config.experts])?.poisoned()?;
        let scratch_bytes = linear(x, &weight, bias.as_ref())?.scratch_bytes(&machine.device)?;
        let scratch = machine.array(DType::U8, &[scratch_bytes])?.poisoned()?;
        Ok(Self { machine, config, weight, bias, correction_bias: correction.transpose()?, logits, scratch })
    }

    pub fn queue(&mut self, x: &Array<'_>, slots: &mut DeviceSlots<'_>) -> Result<()> {
        let device = &self.machine.device;
        linear(x, &self.weight, self.bias.as_ref())?.run(device, self.logits.view_mut()?, self.scratch.view_mut()?)?;
        let route = self.config.route(self.logits.view()?, self.correction_bias.as_ref().map(Array::view).transpose()?);
        Ok(route.run(device, slots.ids.view_mut()?, slots.weights.view_mut()?)?)
    }

    pub fn logits(&self) -> Result<Vec<f64>> {
        fn widened<T: Element + Default + Into<f64>>(logits: &Array<'_>) -> Result<Vec<f64>> {
            let narrow = logits.download::<T>()?;
            let mut wide = host_vec(narrow.len())?;
            wide.extend(narrow.into_iter().map(Into::into));
            Ok(wide)
        }
        if self.config.float32_logits { widened::<f32>(&self.logits) } else { widened::<bf16>(&self.logits) }
    }
}

fn linear<'a>(x: &'a Array<'_>, weight: &'a Array<'_>, bias: Option<&'a Array<'_>>) -> Result<Linear<'a>> {
    Ok(Linear::new(x.view()?, weight.view()?).bias(bias.map(Array::view).transpose()?))
}

/// From tokens and slots to the weighted sums.
pub struct ExpertsCall<'m> {
    machine: &'m Machine,
    group: Option<&'m ExpertGroup>,
    config: LayerConfig,
    bank: &'m Bank<Array<'m>>,
    pub slots: DeviceSlots<'m>,
    pub out: Array<'m>,
    scratch: Vec<Array<'m>>,
}

impl<'m> ExpertsCall<'m> {
    /// With a group, `bank` holds this rank's experts.
    pub fn new(
        group: Option<&'m ExpertGroup>,
        machine: &'m Machine,
        config: LayerConfig,
        bank: &'m Bank<Array<'m>>,
        x: &Array<'_>,
        slots: DeviceSlots<'m>,
    ) -> Result<Self> {
        let call = bank.try_map(Array::view)?.call(&config, [x.view()?, slots.ids.view()?, slots.weights.view()?])?;
        let sizes = match group {
            Some(group) => {
                call.warm_up(&machine.device).and(call.scratch_bytes_across(group, &machine.device))?.to_vec()
            }
            None => vec![call.scratch_bytes(&machine.device)?],
        };
        let scratch =
            sizes.iter().map(|&bytes| machine.array(DType::U8, &[bytes])?.poisoned()).collect::<Result<_>>()?;
        let out = machine.array(DType::BF16, x.view()?.shape())?.poisoned()?;
        Ok(Self { machine, group, config, bank, slots, out, scratch })
    }

    pub fn queue(&mut self, x: &Array<'_>) -> Result<()> {
        let inputs = [x.view()?, self.slots.ids.view()?, self.slots.weights.view()?];
        let call = self.bank.try_map(Array::view)?.call(&self.config, inputs)?;
        let (device, out) = (&self.machine.device, self.out.view_mut()?);
        let mut scratch = self.scratch.iter_mut().rev().map(Array::view_mut).collect::<Result<Vec<_>>>()?;
        let mut next = |_| scratch.pop().ok_or_else(|| expertway::Error::Value("no scratch memory is left".into()));
        Ok(match self.group {
            Some(group) => call.run_across(group, device, out, next),
            None => call.run(device, out, next(0)?),
        }?)
    }
}
