//! The casts.

use expertway::{
    Block, Cast, CastOutputs, Coded, Dequantize, Device, Format, Formula,
    internal::training::{cast_for_training, cast_of_rows},
};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    exception,
    view::{Place, View, optional, output},
};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<CastCall>()?;
    module.add_function(wrap_pyfunction!(cast, module)?)?;
    module.add_function(wrap_pyfunction!(dequantize, module)?)
}

/// `(name, rows of a block with an FP32 scale or None)`.
#[derive(FromPyObject)]
struct FormatSpec(String, Option<usize>);

impl FormatSpec {
    fn parse(&self) -> PyResult<Format> {
        let Self(name, block_rows) = self;
        let unknown = || PyValueError::new_err(format!("there is no format {name:?} with {block_rows:?} rows a block"));
        let block = match block_rows {
            None => Block::Whole,
            Some(1) => Block::Line,
            Some(128) => Block::Square,
            Some(_) => return Err(unknown()),
        };
        match (name.as_str(), block) {
            ("e4m3", _) => Ok(Format::E4M3(block)),
            ("e5m2", _) => Ok(Format::E5M2(block)),
            ("mxfp8", Block::Whole) => Ok(Format::Mxfp8),
            ("mxfp8_e5m2", Block::Whole) => Ok(Format::Mxfp8E5M2),
            ("nvfp4", Block::Whole) => Ok(Format::Nvfp4),
            _ => Err(unknown()),
        }
    }
}

/// `(data, scales, tensor_scale)`.
#[derive(FromPyObject)]
struct CodedViews<'py>(View<'py>, View<'py>, Option<View<'py>>);

impl<'py> CodedViews<'py> {
    fn convert<T>(&self, convert: impl Fn(&View<'py>) -> PyResult<T>) -> PyResult<Coded<T>> {
        let tensor_scale = self.2.as_ref().map(&convert).transpose()?;
        Ok(Coded { data: convert(&self.0)?, scales: convert(&self.1)?, tensor_scale })
    }
}

/// A cast whose inputs have been checked.
#[pyclass(frozen, module = "expertway._native")]
struct CastCall {
    cast: Cast<'static>,
    place: Place,
    device: Device,
    #[pyo3(get)]
    scratch_bytes: usize,
}

#[pymethods]
impl CastCall {
    fn run(
        &self,
        py: Python<'_>,
        plain: Option<CodedViews<'_>>,
        transposed: Option<CodedViews<'_>>,
        amax: Option<View<'_>>,
        scratch: View<'_>,
    ) -> PyResult<()> {
        let [plain, transposed] = [plain, transposed]
            .map(|copy| copy.map(|copy| copy.convert(|view| view.tensor_mut(self.place))).transpose());
        let out = CastOutputs { plain: plain?, transposed: transposed?, amax: output(amax, self.place)? };
        let scratch = scratch.tensor_mut(self.place)?;
        py.detach(|| self.cast.run(&self.device, out, scratch)).map_err(exception)
    }
}

#[pyfunction]
fn cast(
    place: Place,
    x: View<'_>,
    format: FormatSpec,
    rule: (&str, bool, f32),
    extras: (Option<View<'_>>, Option<View<'_>>, Option<View<'_>>),
    training: Option<(u8, Option<View<'_>>)>,
) -> PyResult<CastCall> {
    let ((formula, power_of_two, epsilon), (multiplier, gather, counts)) = (rule, extras);
    let formula = match formula {
        "transformer_engine" => Formula::TransformerEngine,
        "deep_ep" => Formula::DeepEp,
        _ => {
            let message = format!("`formula` is {formula:?}, but must be \"transformer_engine\" or \"deep_ep\"");
            return Err(PyValueError::new_err(message));
        }
    };
    let cast = Cast::new(x.tensor(place)?, format.parse()?)
        .formula(formula)
        .power_of_two(power_of_two)
        .epsilon(epsilon)
        .delayed(optional(multiplier, place)?);
    let cast = match training {
        Some((margin, history)) => cast_for_training(cast, margin, output(history, place)?),
        None => cast,
    };
    let (cast, device) = (cast_of_rows(cast, optional(gather, place)?, optional(counts, place)?), place.device()?);
    let scratch_bytes = cast.scratch_bytes(&device).map_err(exception)?;
    Ok(CastCall { cast, place, device, scratch_bytes })
}

#[pyfunction]
fn dequantize(py: Python<'_>, place: Place, coded: CodedViews<'_>, format: FormatSpec, out: View<'_>) -> PyResult<()> {
    let dequantize = Dequantize::new(coded.convert(|view| view.tensor(place))?, format.parse()?);
    let (device, out) = (place.device()?, out.tensor_mut(place)?);
    py.detach(|| dequantize.run(&device, out)).map_err(exception)
}
