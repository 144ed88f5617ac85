//! The scales of FP8 matrices: how a checkpoint lays them out, and how they map onto the blocks that kernels take.

use safetensors::Dtype;

use super::{
    error::refuse,
    source::shards::{Block, FileTensor},
};
use crate::{
    base::error::Result,
    numeric::{dtype::DType, float::widen, fp8::BLOCK, scale::mx_value},
    runtime::argument::MAX_FEATURES,
};

/// Kernels need FP8 matrices' sides, and the rows of a block, to be multiples of this.
pub const STEP: usize = 16;
/// The side of a block that holds any matrix whole.
pub const WHOLE: usize = 2 * MAX_FEATURES;

/// The rows and columns that share a scale in a checkpoint. Multiples of [`STEP`] and of [`BLOCK`].
pub type BlockSize = [usize; 2];

/// The scales that go with one stored FP8 tensor.
#[derive(Clone)]
pub struct Scales {
    tensor: FileTensor,
    size: BlockSize,
    /// Blocks start again after this many rows: half of the matrix if gate and up were quantised apart, or else all.
    run: usize,
    /// The number of blocks down and across one matrix.
    grid: [usize; 2],
    transposed: bool,
}

/// The layout of the matrices in a stored tensor.
#[derive(Clone, Copy)]
pub struct Matrices {
    /// Their number, if the tensor has a dimension for it.
    pub count: Option<usize>,
    pub rows: usize,
    pub cols: usize,
    pub transposed: bool,
    /// Whether each is a gate above an up projection.
    pub halves: bool,
}

impl Scales {
    /// Removes from `block` the scales of `weight`, which is called `name` there.
    pub fn take(
        block: &mut Block,
        name: &str,
        weight: &FileTensor,
        size: BlockSize,
        matrices: Matrices,
    ) -> Result<Self> {
        let Matrices { count, rows, cols, transposed, halves } = matrices;
        let Some(tensor) = ["_scale_inv", "_scale"].iter().find_map(|suffix| block.remove(&format!("{name}{suffix}")))
        else {
            refuse!("`{}` is FP8, but the layer's MoE block has no `{name}_scale_inv`", weight.name);
        };
        // Activations are scaled dynamically, so the static scales from calibration are not needed.
        let module = name.strip_suffix("weight").map_or_else(|| format!("{name}_"), str::to_owned);
        for unused in ["activation_scale", "input_scale"] {
            block.remove(&format!("{module}{unused}"));
        }
        tensor.require(&[Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F8_E8M0, Dtype::U8])?;
        if transposed && size[0] != size[1] {
            refuse!("`{}` has its inputs first, so `weight_block_size` must be square, not {size:?}", weight.name);
        }

        let grid = |run: usize| [rows / run * run.div_ceil(size[0]), cols.div_ceil(size[1])];
        let shape = |run: usize| {
            let [down, across] = grid(run);
            count.into_iter().chain(if transposed { [across, down] } else { [down, across] }).collect::<Vec<_>>()
        };
        // A scale for a whole matrix is saved with any number of dimensions.
        let squeezed = |shape: &[usize]| shape.iter().copied().filter(|&side| side != 1).collect::<Vec<_>>();
        let fits =
            |run| tensor.shape == shape(run) || size[0] == WHOLE && squeezed(&tensor.shape) == squeezed(&shape(run));
        let run = match (fits(rows), halves && fits(rows / 2)) {
            (true, true) if !(rows / 2).is_multiple_of(size[0]) => refuse!(
                "`{}` does not show whether gate and up, of {} rows each, were cut into blocks of {} together or \
                 apart; use a checkpoint that holds them as separate tensors",
                tensor.name,
                rows / 2,
                size[0]
            ),
            (true, _) => rows,
            (false, true) => rows / 2,
            (false, false) => refuse!(
                "`{}` has shape {:?}, but `weight_block_size` in config.json makes it {:?}",
                tensor.name,
                tensor.shape,
                shape(rows)
            ),
        };
        Ok(Self { size, run, grid: grid(run), transposed, tensor })
    }

    /// The most rows, up to [`BLOCK`], that never straddle two stored blocks. `followed` means that the rows of another
    /// matrix come next.
    pub fn block_rows(&self, rows: usize, followed: bool) -> usize {
        let ends = if followed || self.run < rows { self.run } else { BLOCK };
        1 << (BLOCK | self.size[0] | ends).trailing_zeros()
    }

    /// Reads the scales of matrix number `index`, as a function of an element's row and column.
    pub fn read(&self, index: usize) -> Result<impl Fn(usize, usize) -> f32> {
        let &Self { ref tensor, size, run, grid: [down, across], transposed } = self;
        let values: Vec<f32> = widened(&read_finite(tensor, index, down * across)?, tensor.dtype()).collect();
        Ok(move |row: usize, col: usize| {
            let (i, j) = (row / run * run.div_ceil(size[0]) + row % run / size[0], col / size[1]);
            values[if transposed { j * down + i } else { i * across + j }]
        })
    }
}

/// The values of little-endian floats. Single bytes are E8M0 scales.
pub fn widened(bytes: &[u8], dtype: DType) -> impl Iterator<Item = f32> {
    bytes.chunks_exact(dtype.bytes()).map(move |one| match *one {
        [a, b, c, d] => f32::from_le_bytes([a, b, c, d]),
        [a, b] => widen(u16::from_le_bytes([a, b]).into(), dtype),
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
