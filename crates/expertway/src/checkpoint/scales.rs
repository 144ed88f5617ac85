//! The scales of FP8 matrices: how a checkpoint lays them out, and how they map onto the blocks that kernels take.

use super::{
    convert::decode,
    refuse,
    shards::{Block, FileTensor},
    zeroed,
};
use crate::{
    base::error::Result,
    numeric::{
        dtype::DType::{self, F8E4M3, U8},
        fp8::BLOCK,
        scale::mx_value,
    },
    runtime::argument::MAX_FEATURES,
};

/// Kernels need FP8 matrices' sides, and the rows of a block, to be multiples of this.
pub(super) const STEP: usize = 16;
/// The side of a block that holds any matrix whole.
pub(super) const WHOLE: usize = 2 * MAX_FEATURES;

/// The rows and columns that share a scale in a checkpoint. Multiples of [`STEP`] and of [`BLOCK`].
pub(super) type BlockSize = [usize; 2];

/// The scales that go with one stored FP8 tensor.
#[derive(Clone)]
pub(super) struct Scales {
    tensor: FileTensor,
    size: BlockSize,
    /// The blocks start afresh after this many rows: all of them, or the gate's where it was quantised on its own.
    run: usize,
    /// The number of blocks down and across one matrix.
    grid: [usize; 2],
    transposed: bool,
}

/// How the matrices of a stored tensor lie.
#[derive(Clone, Copy)]
pub(super) struct Matrices {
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
    pub fn take(block: &mut Block, name: &str, weight: &FileTensor, size: BlockSize, lie: Matrices) -> Result<Self> {
        let Matrices { count, rows, cols, transposed, halves } = lie;
        let Some(tensor) = ["_scale_inv", "_scale"].iter().find_map(|suffix| block.remove(&format!("{name}{suffix}")))
        else {
            refuse!("`{}` is FP8, but the layer's MoE block has no `{name}_scale_inv`", weight.name);
        };
        // Activations get their scales as they come, so the ones that were fixed by calibration are not needed.
        let module = name.strip_suffix("weight").map_or_else(|| format!("{name}_"), str::to_owned);
        for unused in ["activation_scale", "input_scale"] {
            block.remove(&format!("{module}{unused}"));
        }
        if tensor.dtype == F8E4M3 {
            refuse!("`{}` is F8_E4M3, but must be F32, BF16, F16 or F8_E8M0", tensor.name);
        }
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
        let values: Vec<f32> = widened(&read_finite(tensor, index, down * across)?, tensor.dtype).collect();
        Ok(move |row: usize, col: usize| {
            let (i, j) = (row / run * run.div_ceil(size[0]) + row % run / size[0], col / size[1]);
            values[if transposed { j * down + i } else { i * across + j }]
        })
    }
}

fn widened(bytes: &[u8], dtype: DType) -> impl Iterator<Item = f32> {
    bytes.chunks_exact(dtype.bytes()).map(move |one| if dtype == U8 { mx_value(one[0]) } else { decode(one, dtype) })
}

/// The bytes of run number `index` of `len` scales of any format. A scale that is NaN or infinite is an error.
pub(super) fn read_finite(tensor: &FileTensor, index: usize, len: usize) -> Result<Vec<u8>> {
    let mut bytes = zeroed::<u8>(len * tensor.dtype.bytes())?;
    tensor.file.read_at(tensor.offset + (index * bytes.len()) as u64, &mut bytes)?;
    if let Some((at, value)) = widened(&bytes, tensor.dtype).enumerate().find(|(_, value)| !value.is_finite()) {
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
