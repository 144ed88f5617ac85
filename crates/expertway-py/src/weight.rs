//! Weights as the front passes them, and packing, quantising and decoding them.

use expertway::internal::quant::{GpuParts, Span, Tiling};
use expertway::{Packing, Weight};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::callback::waiting;
use crate::error::exception;
use crate::view::{Context, Input, Output, argument};
use crate::weight_format::parse;

argument!(
    /// `(data, scales or None, the text of the format)`.
    WeightInput(Weight<'static>),
    |given: (Input, Option<Input>, PyBackedStr)| Weight::new(given.0.0, given.1.map(|scales| scales.0), parse(&given.2)?).map_err(exception)
);

/// The packing of a low-bit format.
pub fn packing(format: &str) -> PyResult<Packing> {
    parse(format)?.packing().ok_or_else(|| PyTypeError::new_err(format!("`format` is '{format}', but must be low-bit")))
}

/// `(address, size)` of host memory. The front keeps it alive during the call, and has just allocated what is written.
#[derive(Clone, Copy, FromPyObject)]
pub struct Bytes(usize, usize);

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
pub fn pack(py: Python<'_>, context: Context, format: &str, parts: [Bytes; 5], out: Bytes) -> PyResult<()> {
    let packing = packing(format)?;
    on_host(py, context, || packing.pack_parts(parts.map(Bytes::read), out.write()))
}

#[pyfunction]
pub fn unpack(py: Python<'_>, context: Context, format: &str, data: Bytes, parts: [Bytes; 5]) -> PyResult<()> {
    let packing = packing(format)?;
    on_host(py, context, || packing.unpack_parts(data.read(), parts.map(Bytes::write)))
}

#[pyfunction]
pub fn quantize(
    py: Python<'_>,
    context: Context,
    format: &str,
    weight: Input,
    block_rows: usize,
    out: Bytes,
) -> PyResult<()> {
    let packing = packing(format)?;
    on_host(py, context, || packing.quantize_blocks(weight.0, block_rows, out.write()))
}

argument!(
    /// `(the text of the format, parts, scratch, the address of the flag for faults)`, all on the call's GPU.
    OnGpu(GpuParts),
    |given: (PyBackedStr, [Span; 5], Span, usize)| packing(&given.0).map(|packing| GpuParts { packing, parts: given.1, scratch: given.2, fault: given.3 })
);

#[pyfunction]
pub fn quantize_on_gpu(py: Python<'_>, context: Context, weight: Input, block_rows: usize, out: OnGpu) -> PyResult<()> {
    // SAFETY: the front vouches for the memory, which PyTorch frees only in the stream's order.
    waiting(py, || unsafe { out.0.quantize(&context.open()?, weight.0, block_rows) })
}

#[pyfunction]
pub fn pack_on_gpu(py: Python<'_>, context: Context, parts: OnGpu, out: Span) -> PyResult<()> {
    // SAFETY: as for quantising.
    waiting(py, || unsafe { parts.0.pack(&context.open()?, out) })
}

#[pyfunction]
pub fn decode(py: Python<'_>, context: Context, w: WeightInput, out: Output) -> PyResult<()> {
    waiting(py, || w.0.dequantize(&context.open()?, 0, out.0))
}

#[pyfunction]
pub fn tile(py: Python<'_>, shape: [usize; 2], inner_k_tiles: usize, codes: Bytes, out: Bytes) -> PyResult<()> {
    py.detach(|| Tiling::new(shape, inner_k_tiles)?.tile(codes.read(), out.write())).map_err(exception)
}

#[pyfunction]
pub fn untile(py: Python<'_>, shape: [usize; 2], inner_k_tiles: usize, tiled: Bytes, out: Bytes) -> PyResult<()> {
    py.detach(|| Tiling::new(shape, inner_k_tiles)?.untile(tiled.read(), out.write())).map_err(exception)
}
