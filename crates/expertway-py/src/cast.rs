//! The casts.

use expertway::{Block, Cast, CastOutputs, Coded, Dequantize, Device, Format, Formula, internal::steps::ScaleLayout};
use pyo3::{exceptions::PyValueError, prelude::*, types::IntoPyDict};

use crate::error::exception;
use crate::view::{Context, View, optional, output};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let formats = FORMATS.iter().map(|&(name, block_rows, format)| ((name, block_rows), CastFormat::from(format)));
    module.add("CAST_FORMATS", formats.into_py_dict(module.py())?)?;
    module.add_class::<CastCall>()?;
    module.add_function(wrap_pyfunction!(cast, module)?)?;
    module.add_function(wrap_pyfunction!(dequantize, module)?)
}

/// Each format's name, and the rows of its blocks if the caller chooses them.
const FORMATS: [(&str, Option<usize>, Format); 9] = [
    ("e4m3", None, Format::E4M3(Block::Whole)),
    ("e4m3", Some(1), Format::E4M3(Block::Line)),
    ("e4m3", Some(128), Format::E4M3(Block::Square)),
    ("e5m2", None, Format::E5M2(Block::Whole)),
    ("e5m2", Some(1), Format::E5M2(Block::Line)),
    ("e5m2", Some(128), Format::E5M2(Block::Square)),
    ("mxfp8", None, Format::Mxfp8),
    ("mxfp8_e5m2", None, Format::Mxfp8E5M2),
    ("nvfp4", None, Format::Nvfp4),
];

/// What the front allocates for a cast, as a dictionary. It cannot ask for each call, since its sizes may be symbolic.
#[derive(IntoPyObject)]
struct CastFormat {
    data_dtype: String,
    scales_dtype: String,
    block: Option<[usize; 2]>,
    align: [usize; 2],
    column_major: bool,
}

impl From<Format> for CastFormat {
    fn from(format: Format) -> Self {
        let ScaleLayout { block, align, column_major } = format.scale_layout();
        let [data_dtype, scales_dtype] = [format.data_dtype(), format.scales_dtype()].map(|dtype| dtype.to_string());
        Self { data_dtype, scales_dtype, block, align, column_major }
    }
}

/// The first two fields of an entry of [`FORMATS`].
#[derive(FromPyObject)]
pub struct FormatSpec(String, Option<usize>);

impl FormatSpec {
    pub fn parse(&self) -> PyResult<Format> {
        let Self(name, block_rows) = self;
        let unknown = || PyValueError::new_err(format!("there is no format {name:?} with {block_rows:?} rows a block"));
        FORMATS.iter().find(|known| (known.0, known.1) == (name, *block_rows)).map(|known| known.2).ok_or_else(unknown)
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
    context: Context,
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
            .map(|copy| copy.map(|copy| copy.convert(|view| view.tensor_mut(self.context))).transpose());
        let out = CastOutputs { plain: plain?, transposed: transposed?, amax: output(amax, self.context)? };
        let scratch = scratch.tensor_mut(self.context)?;
        py.detach(|| self.cast.run(&self.device, out, scratch)).map_err(exception)
    }
}

#[pyfunction]
fn cast(
    context: Context,
    x: View<'_>,
    format: FormatSpec,
    formula: &str,
    power_of_two: bool,
    epsilon: f32,
    multiplier: Option<View<'_>>,
) -> PyResult<CastCall> {
    let formula = match formula {
        "transformer_engine" => Formula::TransformerEngine,
        "deep_ep" => Formula::DeepEp,
        _ => {
            let message = format!("`formula` is {formula:?}, but must be \"transformer_engine\" or \"deep_ep\"");
            return Err(PyValueError::new_err(message));
        }
    };
    let cast = Cast::new(x.tensor(context)?, format.parse()?)
        .formula(formula)
        .power_of_two(power_of_two)
        .epsilon(epsilon)
        .delayed(optional(multiplier, context)?);
    let device = context.device()?;
    let scratch_bytes = cast.scratch_bytes(&device).map_err(exception)?;
    Ok(CastCall { cast, context, device, scratch_bytes })
}

#[pyfunction]
fn dequantize(
    py: Python<'_>,
    context: Context,
    coded: CodedViews<'_>,
    format: FormatSpec,
    out: View<'_>,
) -> PyResult<()> {
    let dequantize = Dequantize::new(coded.convert(|view| view.tensor(context))?, format.parse()?);
    let (device, out) = (context.device()?, out.tensor_mut(context)?);
    py.detach(|| dequantize.run(&device, out)).map_err(exception)
}
