//! Weights as the front passes them, and packing, quantising and decoding them.

use expertway::{Packing, Unpacked, Weight, internal::quant::Tiling};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};

use crate::error::exception;
use crate::view::{Context, View, optional};
use crate::weight_format::{WeightFormat, parse};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<WeightFormat>()?;
    module.add_function(wrap_pyfunction!(pack, module)?)?;
    module.add_function(wrap_pyfunction!(unpack, module)?)?;
    module.add_function(wrap_pyfunction!(quantize, module)?)?;
    module.add_function(wrap_pyfunction!(decode, module)?)?;
    module.add_function(wrap_pyfunction!(tile, module)?)?;
    module.add_function(wrap_pyfunction!(untile, module)?)
}

/// The weight that `(data, scales or None, the text of its format)` describes.
pub fn weight(triple: &Bound<'_, PyTuple>, context: Context) -> PyResult<Weight<'static>> {
    let (data, scales, format): (View<'_>, Option<View<'_>>, Bound<'_, PyString>) = triple.extract()?;
    Weight::new(data.tensor(context)?, optional(scales, context)?, parse(format.to_str()?)?).map_err(exception)
}

/// The packing of a low-bit format.
pub fn packing(format: &str) -> PyResult<Packing> {
    parse(format)?.packing().ok_or_else(|| PyTypeError::new_err(format!("`format` is '{format}', but must be low-bit")))
}

/// `(address, size)` of host memory. The front keeps it alive during the call, and has just allocated what is written.
#[derive(Clone, Copy, FromPyObject)]
struct Bytes(usize, usize);

impl Bytes {
    fn read<'a>(self) -> &'a [u8] {
        // SAFETY: the front vouches for the memory.
        if self.1 == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.start(), self.1) } }
    }

    fn write<'a>(self) -> &'a mut [u8] {
        // SAFETY: the front vouches for the memory, which nothing else refers to yet.
        if self.1 == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.start(), self.1) } }
    }

    fn start(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Runs `work` on the threads that `context` allows, without the GIL.
fn on_host(py: Python<'_>, context: Context, work: impl FnOnce() -> expertway::Result<()> + Send) -> PyResult<()> {
    context.device()?;
    py.detach(work).map_err(exception)
}

#[pyfunction]
fn pack(py: Python<'_>, context: Context, format: &str, parts: [Bytes; 4], out: Bytes) -> PyResult<()> {
    let (packing, [codes, scales, zeros, groups]) = (packing(format)?, parts.map(Bytes::read));
    on_host(py, context, || packing.pack(Unpacked { codes, scales, zeros, groups }, out.write()))
}

#[pyfunction]
fn unpack(py: Python<'_>, context: Context, format: &str, data: Bytes, parts: [Bytes; 4]) -> PyResult<()> {
    let (packing, [codes, scales, zeros, groups]) = (packing(format)?, parts.map(Bytes::write));
    on_host(py, context, || packing.unpack(data.read(), Unpacked { codes, scales, zeros, groups }))
}

#[pyfunction]
fn quantize(py: Python<'_>, context: Context, format: &str, weight: View<'_>, out: Bytes) -> PyResult<()> {
    let (packing, weight) = (packing(format)?, weight.tensor(context)?);
    on_host(py, context, || packing.quantize(weight, out.write()))
}

#[pyfunction]
fn decode(py: Python<'_>, context: Context, w: Bound<'_, PyTuple>, out: View<'_>) -> PyResult<()> {
    let (w, out, device) = (weight(&w, context)?, out.tensor_mut(context)?, context.device()?);
    py.detach(|| w.dequantize(&device, 0, out)).map_err(exception)
}

#[pyfunction]
fn tile(py: Python<'_>, shape: [usize; 2], inner_k_tiles: usize, codes: Bytes, out: Bytes) -> PyResult<()> {
    py.detach(|| Tiling::new(shape, inner_k_tiles)?.tile(codes.read(), out.write())).map_err(exception)
}

#[pyfunction]
fn untile(py: Python<'_>, shape: [usize; 2], inner_k_tiles: usize, tiled: Bytes, out: Bytes) -> PyResult<()> {
    py.detach(|| Tiling::new(shape, inner_k_tiles)?.untile(tiled.read(), out.write())).map_err(exception)
}
