//! A model's files, on disk or on the hub, and the settings and tensors in them.

mod client;
mod download;
mod files;
mod hub;
mod progress;
mod settings;
mod shards;

pub use self::client::{Answer, Client};
pub use self::download::{BATCH_BYTES, Download, Span, Spans};
pub use self::files::Source;
pub use self::hub::{CONFIG, HubOptions, Repository};
pub use self::progress::progress_bar;
pub use self::settings::{FLAG, Settings, positive, whole};
pub use self::shards::{Block, FLOATS, FileTensor, Shards, block_prefix, is_recipe_state, routed_name};
