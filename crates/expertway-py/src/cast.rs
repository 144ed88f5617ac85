//! The casts.

use expertway::{Block, Cast, CastOutputs, Coded, Dequantize, Device, Format, Formula, internal::steps::ScaleLayout};
use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    types::{IntoPyDict, PyDict},
};

use crate::error::exception;
use crate::view::{Context, Input, Output, View, optional};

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

/// The entries of [`FORMATS`], by their first two fields.
pub fn formats(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    FORMATS.map(|(name, block_rows, format)| ((name, block_rows), CastFormat::from(format))).into_py_dict(py)
}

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
type CodedViews<T> = (T, T, Option<T>);

fn coded<T, U>((data, scales, tensor_scale): CodedViews<T>, read: fn(T) -> U) -> Coded<U> {
    Coded { data: read(data), scales: read(scales), tensor_scale: tensor_scale.map(read) }
}

/// A cast whose inputs have been checked.
#[pyclass(frozen, module = "expertway._native")]
pub struct CastCall {
    cast: Cast<'static>,
    device: Device,
    #[pyo3(get)]
    scratch_bytes: usize,
}

#[pymethods]
impl CastCall {
    /// `copies` is the plain result and the transposed one.
    fn run(
        &self,
        py: Python<'_>,
        copies: [Option<CodedViews<Output>>; 2],
        amax: Option<Output>,
        scratch: Output,
    ) -> PyResult<()> {
        let [plain, transposed] = copies.map(|copy| copy.map(|copy| coded(copy, |output| output.0)));
        let out = CastOutputs { plain, transposed, amax: amax.map(|amax| amax.0) };
        py.detach(|| self.cast.run(&self.device, out, scratch.0)).map_err(exception)
    }
}

#[pyfunction]
pub fn cast(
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
    let cast = Cast::new(x.tensor()?, format.parse()?)
        .formula(formula)
        .power_of_two(power_of_two)
        .epsilon(epsilon)
        .delayed(optional(multiplier)?);
    let device = context.device()?;
    let scratch_bytes = cast.scratch_bytes(&device).map_err(exception)?;
    Ok(CastCall { cast, device, scratch_bytes })
}

#[pyfunction]
pub fn dequantize(
    py: Python<'_>,
    context: Context,
    views: CodedViews<Input>,
    format: FormatSpec,
    out: Output,
) -> PyResult<()> {
    let dequantize = Dequantize::new(coded(views, |input| input.0), format.parse()?);
    py.detach(|| dequantize.run(&context.open()?, out.0)).map_err(exception)
}
