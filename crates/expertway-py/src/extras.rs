//! What the front's `deep_ep` and backward passes add to an exchange.

use expertway::internal::deep_ep::{Capacity, CombineExtras, DispatchExtras, ScaleFormat, StepOptions};
use expertway::{Activation, Tensor};
use pyo3::prelude::*;

use crate::activation::ActivationSpec;
use crate::view::{Input, optional};

/// Declares a function that reads a struct from an object's attributes of the same names, or gives its default for
/// `None`. A field may name a function that converts it. Fields that are not listed keep their defaults.
macro_rules! reader {
    ($name:ident -> $type:ident { $($field:ident $(: $convert:ident)?),+ $(,)? }) => {
        pub fn $name(given: Option<Bound<'_, PyAny>>) -> PyResult<$type<'static>> {
            let Some(given) = given else { return Ok($type::default()) };
            $(
                let $field = given.getattr(pyo3::intern!(given.py(), stringify!($field)))?.extract()?;
                $(let $field = $convert($field)?;)?
            )+
            #[allow(clippy::needless_update, reason = "some readers list every field")]
            Ok($type { $($field,)+ ..$type::default() })
        }
    };
}

reader!(step_options -> StepOptions { masks: optional, waits: optional, one_round });
reader!(combine_extras -> CombineExtras { options: step_options, carried: pair, selects, flat, by_node });
reader!(dispatch_extras -> DispatchExtras {
    options: step_options, experts, capacity: bounds, rounding, label, scale_format: format_of,
    layer, activation: parsed,
});

fn pair(given: Option<(Input, Input)>) -> PyResult<Option<(Tensor<'static>, Tensor<'static>)>> {
    Ok(given.map(|(first, second)| (first.0, second.0)))
}

fn bounds(given: Option<[usize; 5]>) -> PyResult<Option<Capacity>> {
    let Some([batch, likely_batch, tokens, rows, expert_rows]) = given else { return Ok(None) };
    Ok(Some(Capacity { batch, likely_batch, tokens, rows, expert_rows }))
}

fn format_of((power_of_two, packed): (bool, bool)) -> PyResult<ScaleFormat> {
    Ok(match (packed, power_of_two) {
        (true, _) => ScaleFormat::Packed,
        (_, true) => ScaleFormat::PowerOfTwo,
        _ => ScaleFormat::Plain,
    })
}

fn parsed(given: Option<ActivationSpec<'_>>) -> PyResult<Option<Activation>> {
    given.map(|activation| activation.parse()).transpose()
}
