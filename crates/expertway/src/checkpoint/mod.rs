//! One MoE layer of a model in the Hugging Face format. Each module uses only those named before it.
//!
//! `source` finds files and the tensors in them. `piece` reads one stored matrix, with `scales` if it is FP8. `join` packs
//! several as one, and a `part` is a run of pieces. `schemes` knows how each quantisation tool stores a weight, and
//! `families` what each model computes and calls its tensors. `read` fills memory from pieces, which `prefetch` downloads
//! in few requests. `layer` is the public interface, and `model` finds the quantised weights of a whole model.

mod error;
mod families;
mod join;
mod layer;
mod model;
mod part;
mod piece;
mod prefetch;
mod read;
mod scales;
mod schemes;
mod source;

pub use self::families::config::{LayerConfig, plain_config};
pub use self::layer::{StoredLayer, named_parts, read_packed_part, read_part};
pub use self::model::StoredModel;
pub use self::part::Part;
pub use self::source::{Answer, Client, HubOptions};
