//! The tokens that the benchmark's ranks exchange, and what must come of them.

use expertway::{
    Combine, DType, Device, Dispatch, ExchangeRoute, ExpertGroup, F8E4M3, LayerConfig, Received, Tensor, bf16,
};

use crate::Result;
use crate::machine::{Array, Machine};
use crate::memory::{host_vec, require_host_memory};
use crate::random::{Slots, Spread};
use crate::run::random_tokens;
use crate::verify::evenly_spaced;

const BLOCK: usize = 128;
const CHECKED_ROWS: usize = 48;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Bf16,
    /// Rows and scales that have been cast already.
    Fp8,
    Cast,
}

/// The tokens of all ranks. Each rank's rows start one later than those of the rank before it.
pub struct Inputs {
    pub config: LayerConfig,
    tokens: usize,
    slots: Slots,
    rows: Vec<bf16>,
    fp8: Vec<F8E4M3>,
    scales: Vec<f32>,
}

impl Inputs {
    pub fn new(config: LayerConfig, ranks: usize, tokens: usize, routing: Spread) -> Result<Self> {
        let rows = random_tokens(tokens + ranks, config.hidden, 0)?;
        let blocks = (tokens + ranks) * config.hidden.div_ceil(BLOCK);
        require_host_memory(rows.len() + blocks * size_of::<f32>())?;
        let (mut fp8, mut scales) = (Vec::with_capacity(rows.len()), Vec::with_capacity(blocks));
        for block in rows.chunks(config.hidden).flat_map(|row| row.chunks(BLOCK)) {
            let largest = block.iter().fold(1e-4f32, |largest, value| largest.max(value.to_f32().abs()));
            fp8.extend(block.iter().map(|value| F8E4M3::from_f32(value.to_f32() * (448.0 / largest))));
            scales.push(largest * (1.0 / 448.0));
        }
        let slots = Slots::random(ranks * tokens, config.experts, config.top_k, routing)?;
        Ok(Self { config, tokens, slots, rows, fp8, scales })
    }

    fn scales_each(&self) -> usize {
        self.config.hidden.div_ceil(BLOCK)
    }

    /// The tokens that go to `group`'s rank, counted over all ranks.
    fn received_by(&self, group: &ExpertGroup) -> impl Iterator<Item = usize> {
        (0..group.ranks() * self.tokens).filter(move |&token| self.goes_to(token, group))
    }

    fn goes_to(&self, token: usize, group: &ExpertGroup) -> bool {
        let ids = &self.slots.ids[token * self.config.top_k..][..self.config.top_k];
        ids.iter().any(|&id| group.local_experts().contains(&(id as usize)))
    }

    pub fn bytes_each(&self, groups: &[ExpertGroup], form: Form) -> usize {
        let row = if form == Form::Bf16 { 2 * self.config.hidden } else { self.config.hidden + 4 * self.scales_each() };
        groups.iter().map(|group| self.received_by(group).count() * row).sum::<usize>() / groups.len()
    }

    pub fn output<'m>(&self, machine: &'m Machine) -> Result<Array<'m>> {
        machine.array(DType::BF16, &[self.tokens, self.config.hidden])?.poisoned()
    }

    /// Whether sampled rows of `out` are the sums of what was dispatched: each token, once for each of its ranks.
    pub fn is_sum(&self, groups: &[ExpertGroup], rank: usize, out: &Array<'_>) -> Result<bool> {
        evenly_spaced(self.tokens, CHECKED_ROWS).try_fold(true, |right, token| {
            let copies = groups.iter().filter(|group| self.goes_to(rank * self.tokens + token, group)).count() as f32;
            let row = &self.rows[(rank + token) * self.config.hidden..][..self.config.hidden];
            Ok(right
                && row.iter().map(|value| bf16::from_f32(copies * value.to_f32())).eq(out.download_row::<bf16>(token)?))
        })
    }
}

/// One rank's dispatch, with its operands in the rank's memory.
pub struct Sender<'m> {
    group: &'m ExpertGroup,
    device: Device,
    form: Form,
    /// Rows, ids and weights: those sent, and those received.
    sent: [Array<'m>; 3],
    received: [Array<'m>; 3],
    scales: Option<Array<'m>>,
    received_scales: Option<Array<'m>>,
    route_memory: [Array<'m>; 2],
}

/// What a combine needs of a dispatch.
pub struct Dispatched<'s> {
    group: &'s ExpertGroup,
    device: &'s Device,
    rows: Tensor<'s>,
    route: ExchangeRoute<'s>,
}

impl Dispatched<'_> {
    /// Sends the rows back as they came.
    pub fn combine(&self, out: &mut Array<'_>) -> Result<()> {
        Ok(Combine::new(self.rows, &self.route).run(self.group, self.device, out.view_mut()?)?)
    }
}

impl<'m> Sender<'m> {
    pub fn new(machine: &'m Machine, group: &'m ExpertGroup, sms: usize, inputs: &Inputs, form: Form) -> Result<Self> {
        let (LayerConfig { hidden, top_k, .. }, tokens, scales) = (inputs.config, inputs.tokens, inputs.scales_each());
        let (rank, rows) = (group.rank(), group.ranks() * tokens);
        let own = |width: usize| rank * width..(rank + tokens) * width;
        let x = match form {
            Form::Fp8 => machine.upload(&inputs.fp8[own(hidden)], &[tokens, hidden])?,
            _ => machine.upload(&inputs.rows[own(hidden)], &[tokens, hidden])?,
        };
        let slots = rank * tokens * top_k..(rank + 1) * tokens * top_k;
        let ids = machine.upload(&inputs.slots.ids[slots.clone()], &[tokens, top_k])?;
        let sending_bytes = Dispatch::new(x.view()?, ids.view()?).route_bytes(group);
        let output = |dtype, cols| machine.array(dtype, &[rows, cols])?.poisoned();
        let dtype = if form == Form::Bf16 { DType::BF16 } else { DType::F8E4M3 };
        Ok(Self {
            group,
            device: machine.device.clone().limit_sms(sms)?,
            form,
            sent: [x, ids, machine.upload(&inputs.slots.weights[slots], &[tokens, top_k])?],
            received: [output(dtype, hidden)?, output(DType::I64, top_k)?, output(DType::F32, top_k)?],
            scales: (form == Form::Fp8)
                .then(|| machine.upload(&inputs.scales[own(scales)], &[tokens, scales]))
                .transpose()?,
            received_scales: (form != Form::Bf16).then(|| output(DType::F32, scales)).transpose()?,
            route_memory: [
                machine.array(DType::U8, &[sending_bytes])?,
                machine.array(DType::U8, &[1024 + rows * (8 + 4 * top_k)])?,
            ],
        })
    }

    pub fn dispatch(&mut self) -> Result<Dispatched<'_>> {
        let ([x, ids, weights], [first, second]) = (&self.sent, &mut self.route_memory);
        let dispatch = Dispatch::new(x.view()?, ids.view()?)
            .topk_weights(weights.view()?)
            .scales(self.scales.as_ref().map(Array::view).transpose()?)
            .cast(self.form == Form::Cast);
        let arrival = dispatch.send(self.group, &self.device, first.view_mut()?)?.arrive(&self.device)?;
        let [rows, ids, weights] = &mut self.received;
        let received = Received::new(rows.view_mut()?)
            .ids(ids.view_mut()?)
            .topk_weights(weights.view_mut()?)
            .scales(self.received_scales.as_mut().map(Array::view_mut).transpose()?);
        let route = arrival.receive(&self.device, received, second.view_mut()?)?;
        Ok(Dispatched { group: self.group, device: &self.device, rows: rows.view()?, route })
    }

    /// Whether every id and weight, and sampled rows with their scales, have arrived as they should.
    pub fn is_right(&self, inputs: &Inputs) -> Result<bool> {
        let mut tokens = host_vec(self.group.ranks() * inputs.tokens)?;
        tokens.extend(inputs.received_by(self.group));
        let (experts, [rows, ids, weights]) = (self.group.local_experts(), &self.received);
        let (LayerConfig { hidden, top_k, .. }, scales) = (inputs.config, inputs.scales_each());
        let slots = tokens.iter().flat_map(|token| token * top_k..(token + 1) * top_k).map(|slot| {
            let expert = inputs.slots.ids[slot] as usize;
            if experts.contains(&expert) {
                ((expert - experts.start) as i64, inputs.slots.weights[slot])
            } else {
                (-1, 0.0)
            }
        });
        let got = ids.download::<i64>()?.into_iter().zip(weights.download::<f32>()?);
        let slots_are_right = got.zip(slots.chain(std::iter::repeat((-1, 0.0)))).all(|(got, want)| got == want);
        evenly_spaced(tokens.len(), CHECKED_ROWS).try_fold(slots_are_right, |right, row| {
            let source = tokens[row] / inputs.tokens + tokens[row] % inputs.tokens;
            Ok(right
                && match &self.received_scales {
                    None => rows.download_row::<bf16>(row)? == inputs.rows[source * hidden..][..hidden],
                    Some(got) => {
                        rows.download_row::<F8E4M3>(row)? == inputs.fp8[source * hidden..][..hidden]
                            && got.download_row::<f32>(row)? == inputs.scales[source * scales..][..scales]
                    }
                })
        })
    }
}
