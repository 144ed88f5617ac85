//! What the front's `deep_ep` adds to an exchange. Each struct is read from an object with those attributes.

use expertway::Tensor;
use expertway::internal::deep_ep::{Capacity, CombineExtras, DispatchExtras, ReceivedExtras, ScaleFormat, StepOptions};
use pyo3::prelude::*;

use crate::activation::ActivationSpec;
use crate::view::{View, optional, output};

#[derive(FromPyObject)]
pub struct StepView<'py> {
    masks: Option<View<'py>>,
    waits: Option<View<'py>>,
    one_round: bool,
}

impl StepView<'_> {
    pub fn read(self) -> PyResult<StepOptions<'static>> {
        Ok(StepOptions { masks: optional(self.masks)?, waits: optional(self.waits)?, one_round: self.one_round })
    }
}

#[derive(FromPyObject)]
pub struct DispatchView<'py> {
    experts: Option<usize>,
    capacity: Option<[usize; 5]>,
    rounding: Option<usize>,
    destinations: Option<[View<'py>; 2]>,
    label: u32,
    layer: u32,
    activation: Option<ActivationSpec<'py>>,
    power_of_two: bool,
    packed: bool,
    options: StepView<'py>,
}

impl DispatchView<'_> {
    pub fn read(self) -> PyResult<DispatchExtras<'static>> {
        Ok(DispatchExtras {
            experts: self.experts,
            capacity: self.capacity.map(|[batch, likely_batch, tokens, rows, expert_rows]| Capacity {
                batch,
                likely_batch,
                tokens,
                rows,
                expert_rows,
            }),
            label: self.label,
            layer: self.layer,
            activation: self.activation.map(|activation| activation.parse()).transpose()?,
            rounding: self.rounding,
            destinations: pair(self.destinations)?,
            scale_format: match (self.packed, self.power_of_two) {
                (true, _) => ScaleFormat::Packed,
                (_, true) => ScaleFormat::PowerOfTwo,
                _ => ScaleFormat::Plain,
            },
            options: self.options.read()?,
        })
    }
}

#[derive(FromPyObject)]
pub struct ReceivedView<'py> {
    tally: Option<View<'py>>,
    rank_ends: Option<View<'py>>,
    expert_ends: Option<View<'py>>,
    spans: Option<View<'py>>,
    source_tokens: Option<View<'py>>,
    sources: Option<View<'py>>,
    batch_stride: u32,
    scale_block: u32,
    all_weights: bool,
    leaves_gaps: bool,
}

impl ReceivedView<'_> {
    pub fn read(self) -> PyResult<ReceivedExtras<'static>> {
        Ok(ReceivedExtras {
            tally: output(self.tally)?,
            rank_ends: output(self.rank_ends)?,
            expert_ends: output(self.expert_ends)?,
            spans: output(self.spans)?,
            source_tokens: output(self.source_tokens)?,
            sources: output(self.sources)?,
            batch_stride: self.batch_stride,
            scale_block: self.scale_block,
            all_weights: self.all_weights,
            leaves_gaps: self.leaves_gaps,
        })
    }
}

#[derive(FromPyObject)]
pub struct CombineView<'py> {
    ids: Option<View<'py>>,
    carried: Option<[View<'py>; 2]>,
    selects: bool,
    flat: bool,
    options: StepView<'py>,
}

impl CombineView<'_> {
    pub fn read(self) -> PyResult<CombineExtras<'static>> {
        Ok(CombineExtras {
            ids: optional(self.ids)?,
            carried: pair(self.carried)?,
            selects: self.selects,
            flat: self.flat,
            options: self.options.read()?,
        })
    }
}

fn pair(views: Option<[View<'_>; 2]>) -> PyResult<Option<(Tensor<'static>, Tensor<'static>)>> {
    views.map(|[first, second]| Ok((first.tensor()?, second.tensor()?))).transpose()
}
