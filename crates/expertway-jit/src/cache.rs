//! Compiled kernels on disk.

use std::path::PathBuf;
use std::{env, fs};

use crate::source::{Digest256, digest};

fn path(key: &Digest256) -> Option<PathBuf> {
    let folder = env::var_os("EXPERTWAY_CACHE").map(PathBuf::from);
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".cache/expertway")))?;
    Some(folder.join(key.iter().map(|byte| format!("{byte:02x}")).collect::<String>()))
}

pub(crate) fn read(key: &Digest256) -> Option<Vec<u8>> {
    let bytes = fs::read(path(key)?).ok()?;
    let (checksum, image) = bytes.split_first_chunk::<32>()?;
    (*checksum == digest([image])).then(|| image.into())
}

pub(crate) fn write(key: &Digest256, image: &[u8]) -> Option<()> {
    let path = path(key)?;
    let aside = path.with_extension(std::process::id().to_string());
    fs::create_dir_all(path.parent()?).ok()?;
    fs::write(&aside, [&digest([image]), image].concat()).ok()?;
    fs::rename(aside, path).ok()
}
