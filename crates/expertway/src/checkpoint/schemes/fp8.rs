//! FP8 weights with a scale for each block, as DeepSeek-V3 has them, or for each matrix.

use safetensors::Dtype;

use super::scheme::{Reader, Scheme};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::scales::{BlockSize, STEP, Scales, WHOLE};
use crate::checkpoint::source::{Block, FileTensor, Settings, whole};
use crate::numeric::BLOCK;

pub const SCHEME: Scheme = Scheme { method: "fp8", tensors: &[], configure: |settings, _| configure(settings) };

fn configure(settings: Settings<'_>) -> Result<Reader> {
    settings.only("fmt", "e4m3")?;
    settings.optional("activation_scheme", "dynamic or static", |scheme| {
        (scheme == "dynamic" || scheme == "static").then_some(())
    })?;
    let side = |value, step| whole(value).filter(|side| (1..WHOLE).contains(side) && side.is_multiple_of(step));
    let what = format!("a multiple of {STEP} and then a multiple of {BLOCK}, such as [128, 128]");
    let size = settings.optional("weight_block_size", &what, |size| match size.as_array()?.as_slice() {
        [rows, cols] => Some([side(rows, STEP)?, side(cols, BLOCK)?]),
        _ => None,
    })?;
    Ok(Reader::Fp8(size.unwrap_or([WHOLE; 2])))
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

/// Removes from `block` the scales of `weight`, which is called `name` there.
pub fn take_scales(
    block: &mut Block,
    name: &str,
    weight: &FileTensor,
    size: Option<BlockSize>,
    matrices: Option<Matrices>,
) -> Result<Scales> {
    let Some(size) = size else {
        refuse!("`{}` is F8_E4M3, but config.json has no `quantization_config` for FP8", weight.name);
    };
    let Some(Matrices { count, rows, cols, transposed, halves }) = matrices else {
        refuse!("`{}` is F8_E4M3, but a bias or an interleaved weight must be BF16, F16 or F32", weight.name);
    };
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
    let fits = |run| tensor.shape == shape(run) || size[0] == WHOLE && squeezed(&tensor.shape) == squeezed(&shape(run));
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
    Ok(Scales { size, run, grid: grid(run), transposed, tensor })
}
