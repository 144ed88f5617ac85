//! Reads stored scales, and maps a checkpoint's blocks onto those that the kernels take.

use super::error::refuse;
use super::source::FileTensor;
use crate::base::Result;
use crate::numeric::{BLOCK, DType, F8E4M3, mx_value, widen};
use crate::runtime::MAX_FEATURES;

/// The sides of a plain FP8 matrix, and the rows of its blocks, are multiples of this.
pub const STEP: usize = 16;
/// The inputs that share a scale in MXFP4 and MXFP8.
pub const MX_BLOCK: usize = 32;
/// The side of a block that holds any matrix whole.
pub const WHOLE: usize = 2 * MAX_FEATURES;

/// The rows and columns that share a scale in a checkpoint. The columns are a multiple of 32.
pub type BlockSize = [usize; 2];

/// The scales that go with one stored FP8 tensor.
#[derive(Clone)]
pub struct Scales {
    pub tensor: FileTensor,
    pub size: BlockSize,
    /// Blocks start again after this many rows: half of the matrix if gate and up were quantised apart, or else all.
    pub run: usize,
    /// The number of blocks down and across one matrix.
    pub grid: [usize; 2],
    pub transposed: bool,
}

impl Scales {
    /// The most rows, up to [`BLOCK`], that never straddle two stored blocks. `followed` means that the rows of another
    /// matrix come next.
    pub fn block_rows(&self, rows: usize, followed: bool) -> usize {
        let ends = if followed || self.run < rows { self.run } else { BLOCK };
        1 << (BLOCK | self.size[0] | ends).trailing_zeros()
    }

    /// Reads the scales of matrix number `index`, as a function of an element's row and column.
    pub fn read(&self, index: usize) -> Result<impl Fn(usize, usize) -> f32> {
        let &Self { ref tensor, size, run, grid: [down, across], transposed } = self;
        // One scale may serve a whole stack.
        let index = if tensor.shape.iter().all(|&side| side == 1) { 0 } else { index };
        let values: Vec<f32> = widened(&read_finite(tensor, index, down * across)?, tensor.dtype()).collect();
        Ok(move |row: usize, col: usize| {
            let (i, j) = (row / run * run.div_ceil(size[0]) + row % run / size[0], col / size[1]);
            values[if transposed { j * down + i } else { i * across + j }]
        })
    }
}

/// The values of little-endian floats. Bytes that are not E4M3 are E8M0 scales.
pub fn widened(bytes: &[u8], dtype: DType) -> impl Iterator<Item = f32> {
    bytes.chunks_exact(dtype.bytes()).map(move |one| match *one {
        [a, b, c, d] => f32::from_le_bytes([a, b, c, d]),
        [a, b] => widen(u16::from_le_bytes([a, b]).into(), dtype),
        _ if dtype == DType::F8E4M3 => F8E4M3(one[0]).to_f32(),
        _ => mx_value(one[0]),
    })
}

/// As [`FileTensor::read_slice`], for scales of any format. One that is NaN or infinite is an error.
pub fn read_finite(tensor: &FileTensor, index: usize, len: usize) -> Result<Vec<u8>> {
    let bytes = tensor.read_slice(index, len)?;
    if let Some((at, value)) = widened(&bytes, tensor.dtype()).enumerate().find(|(_, value)| !value.is_finite()) {
        let (mut place, mut rest) = (tensor.shape.clone(), index * len + at);
        for side in place.iter_mut().rev() {
            (*side, rest) = (rest % *side, rest / *side);
        }
        refuse!(
            "`{}` is {value} at {place:?}, but scales must be finite; download or quantise the model again",
            tensor.name
        );
    }
    Ok(bytes)
}
