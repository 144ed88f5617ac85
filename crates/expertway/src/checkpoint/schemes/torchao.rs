//! The settings of torchao, and its `Float8Tensor` and `Int8Tensor` as transformers saves them.

use safetensors::Dtype::I8;

use super::compressed_tensors::UNPACKED;
use super::format::Format;
use super::fp8;
use super::integers::Integers;
use super::module::{Matrices, Module};
use crate::base::Result;
use crate::checkpoint::error::refuse;
use crate::checkpoint::piece::Content;
use crate::checkpoint::scales::{BlockSize, WHOLE};
use crate::checkpoint::source::{Block, FLOATS, FileTensor, Settings};
use crate::quant::packed::layout::MIN_GROUP_SIZE;

const CONFIGS: [&str; 4] = [
    "Float8WeightOnlyConfig",
    "Float8DynamicActivationFloat8WeightConfig",
    "Int8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
];

pub fn configure(settings: Settings<'_>) -> Result<Vec<Format>> {
    let config =
        settings.required("quant_type", "an object with a `default`", |all| all.get("default")?.as_object())?;
    formats(Settings(config, settings.1))
}

fn formats(config: Settings<'_>) -> Result<Vec<Format>> {
    let name = config.required("_type", "the name of a config of torchao", |name| name.as_str())?;
    let data = Settings(config.required("_data", "an object", |data| data.as_object())?, config.1);
    if name.ends_with("FqnToConfig") {
        let mut all = Vec::new();
        for key in ["fqn_to_config", "module_fqn_to_config"] {
            let Some(rules) = data.object(key)? else { continue };
            for module in rules.0.keys() {
                all.extend(rules.object(module)?.map(formats).transpose()?.into_iter().flatten());
            }
        }
        return Ok(all);
    }
    if !CONFIGS.contains(&name) {
        return Ok(vec![Format::unsupported(&format!("any config but {}", CONFIGS.join(", ")), config, "_type")]);
    }
    data.absent("activation_value_lb", "bounds on activations are")?;
    data.absent("activation_value_ub", "bounds on activations are")?;
    data.object("packing_format")?.map_or(Ok(()), |packing| packing.only("_data", "plain"))?;
    Ok(vec![Format::Torchao])
}

/// Gives the tensors of a parameter the keys that other tools use: `weight` for `_weight_qdata`, and so on.
pub fn respelled(block: Block) -> Result<Block> {
    let mut all = Block::new();
    for (key, tensor) in block {
        let is_part = ["_qdata", "_scale", "_zero_point"].iter().any(|end| key.ends_with(end));
        let key = match key.rsplit_once("._").filter(|_| is_part) {
            Some((module, own)) => format!("{module}.{}", own.strip_suffix("_qdata").unwrap_or(own)),
            None => key,
        };
        if let Some(other) = all.get(&key) {
            refuse!("`{}` repeats `{}`", tensor.name, other.name);
        }
        all.insert(key, tensor);
    }
    Ok(all)
}

/// Blocks always divide a weight, so the shape of its scales gives their size.
pub fn take(module: &mut Module<'_>, matrices: Matrices) -> Result<(FileTensor, Content)> {
    let Some((_, scales)) = module.find(".weight_scale") else {
        refuse!("`{}` is quantised by torchao, but has no tensor of scales", module.name());
    };
    scales.require(FLOATS)?;
    let Some(size) = block_size(scales, matrices) else {
        refuse!(
            "`{}` has shape {:?}, but must cut {:?} into equal blocks, whose inputs are whole rows or a multiple of \
             {MIN_GROUP_SIZE}",
            scales.name,
            scales.shape,
            matrices.stored([matrices.rows, matrices.cols])
        );
    };
    if module.find(".weight").is_none_or(|(_, codes)| codes.stored != I8) {
        return fp8::take(module, size, Matrices { halves: false, ..matrices });
    }
    let symmetric = module.find(".weight_zero_point").is_none();
    Integers { one_scale: size == [WHOLE; 2], ..Integers::new(8, UNPACKED, size[1], symmetric) }.take(module, matrices)
}

fn block_size(scales: &FileTensor, Matrices { rows, cols, transposed, .. }: Matrices) -> Option<BlockSize> {
    let [first, last] = scales.shape.last_chunk().copied().unwrap_or([1, 1]);
    let [down, across] = if transposed { [last, first] } else { [first, last] };
    let side =
        |size: usize, count| if count == 1 { Some(WHOLE) } else { size.is_multiple_of(count).then(|| size / count) };
    Some([side(rows, down)?, side(cols, across)?]).filter(|size| size[1].is_multiple_of(MIN_GROUP_SIZE))
}
