//! Quantises and packs on a GPU, a matrix at a time and with the CPU's bits.
//!
//! A kernel cannot explain a value that it refuses. It only raises a flag, and the caller repeats the matrix on the CPU.

use crate::base::{Array, Error, Matrix, Result, Tensor, require};
use crate::numeric::{ScaleRule, SmallFloat, greatest_finite};
use crate::params::{PackParams, PackedParams, QuantizeParams, SavedParts};
use crate::quant::packed::Packing;
use crate::runtime::{Cuda, Device, Grid, kernel};

const THREADS: u32 = 256;
const BLOCKS_PER_SM: u32 = 16;

kernel!(enum QuantizeKernel for QuantizeParams {
    Measure => ("quant/repack/quantize.cu", "measure_blocks", THREADS),
    Quantize => ("quant/repack/quantize.cu", "quantize_matrix", THREADS),
});
kernel!(enum PackKernel for PackParams {
    Sort => ("quant/repack/pack.cu", "sort_inputs", THREADS),
    Pack => ("quant/repack/pack.cu", "pack_matrix", THREADS),
});

/// The address and the size of some GPU memory, which is aligned for its elements.
pub type Span = (usize, usize);

/// One matrix in its saved form on a GPU, and the memory that making or packing it needs.
#[derive(Clone, Copy, Debug)]
pub struct GpuParts {
    /// The matrix's format and shape.
    pub packing: Packing,
    /// In the order of `PARTS`.
    pub parts: [Span; 5],
    /// At least [`scratch_bytes`](Self::scratch_bytes). For quantising they must be zeros.
    pub scratch: Span,
    /// The address of a `u32` that becomes 1 if a value is refused.
    pub fault: usize,
}

impl GpuParts {
    /// `block_rows` is as for quantising, and otherwise 1.
    pub fn scratch_bytes(packing: Packing, block_rows: usize) -> usize {
        4 * if packing.reordered { packing.inputs } else { packing.blocks(block_rows).count }
    }

    /// Fills the parts from `weight`, as [`Packing::quantize_blocks`] would.
    ///
    /// # Safety
    /// All the memory must be `device`'s, and stay valid until its stream has run the call.
    pub unsafe fn quantize(&self, device: &Device, weight: Tensor<'_>, block_rows: usize) -> Result<()> {
        let (packing, dtype, strides) = (self.packing, weight.dtype(), weight.strides());
        let blocks = packing.check_quantizing(&weight, block_rows, device)?;
        let (cuda, parts) = self.check(device, block_rows)?;
        let rows =
            Matrix { row_stride: strides[0], ..Matrix::dense(weight.address, dtype, packing.outputs, packing.inputs) };
        let group_lanes = (packing.group_size / 8).next_power_of_two().min(32);
        let params = QuantizeParams {
            weight: Array::from(&rows),
            input_stride: strides[1] as u64,
            parts,
            packed: PackedParams::new(packing, 0, 1, 0),
            element: packing.element().kind.unwrap_or_default(),
            rule: ScaleRule::transformer_engine(SmallFloat::E4M3.largest, 0.0, greatest_finite(dtype), false),
            amaxes: if blocks.count > 0 { self.scratch.0 as u64 } else { 0 },
            block_rows: blocks.rows as u32,
            block_groups: blocks.groups as u32,
            group_lanes: group_lanes as u32,
        };
        let grid = grid(cuda, packing.outputs * packing.groups() * group_lanes);
        // SAFETY: the caller's promise, and the sizes were checked.
        unsafe {
            if blocks.count > 0 {
                cuda.launch(QuantizeKernel::Measure, grid, &params)?;
            }
            cuda.launch(QuantizeKernel::Quantize, grid, &params)
        }
    }

    /// Packs the parts into `out`, as [`Packing::pack`] would.
    ///
    /// # Safety
    /// As for [`quantize`](Self::quantize).
    pub unsafe fn pack(&self, device: &Device, (address, bytes): Span) -> Result<()> {
        let ((cuda, parts), packing) = (self.check(device, 1)?, self.packing);
        packing.check_bytes("out", bytes)?;
        let params = PackParams {
            parts,
            packed: PackedParams::new(packing, address, 1, 0),
            words: address as u64,
            order: if packing.reordered { self.scratch.0 as u64 } else { 0 },
            most_zero: packing.most_zero().into(),
        };
        // SAFETY: the caller's promise, and the sizes were checked.
        unsafe {
            if packing.reordered {
                cuda.launch(PackKernel::Sort, grid(cuda, packing.groups()), &params)?;
            }
            cuda.launch(PackKernel::Pack, grid(cuda, bytes / 8), &params)
        }
    }

    fn check<'d>(&self, device: &'d Device, block_rows: usize) -> Result<(&'d Cuda, SavedParts)> {
        let (packing, needed) = (self.packing, Self::scratch_bytes(self.packing, block_rows));
        let cuda = device.gpu().ok_or_else(|| Error::Value("`device` is the CPU, but must be a GPU".into()))?;
        packing.check_parts(self.parts.map(|(_, bytes)| bytes))?;
        require!(self.scratch.1 >= needed, "`scratch` holds {} bytes, but must hold {needed}", self.scratch.1);
        let [codes, scales, zeros, input_groups, global_scales] =
            self.parts.map(|(address, bytes)| if bytes == 0 { 0 } else { address as u64 });
        let [outputs, inputs, group_size, groups] =
            [packing.outputs, packing.inputs, packing.group_size, packing.groups()].map(|size| size as u32);
        let fault = self.fault as u64;
        Ok((
            cuda,
            SavedParts {
                codes,
                scales,
                zeros,
                input_groups,
                global_scales,
                fault,
                outputs,
                inputs,
                group_size,
                groups,
            },
        ))
    }
}

fn grid(cuda: &Cuda, threads: usize) -> Grid {
    let blocks = threads.div_ceil(THREADS as usize).clamp(1, (BLOCKS_PER_SM * cuda.sms) as usize);
    Grid { blocks: blocks as u32, smem_bytes: 0 }
}
