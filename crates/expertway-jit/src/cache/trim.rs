//! Measures the cache, and decides what to drop when it is too large.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::key::Variant;
use crate::system::children;

/// The folder of one source.
pub(super) struct Measured {
    pub folder: PathBuf,
    pub entries: usize,
    pub bytes: u64,
    pub last_used: SystemTime,
}

/// Every folder that is named as the cache names them. Nothing else is counted, so nothing else is ever removed.
pub(super) fn measure(kernels: &Path) -> Vec<Measured> {
    let is_ours = |folder: &PathBuf| {
        let digest = folder.file_name().and_then(|name| Some(name.to_str()?.rsplit_once('-')?.1));
        digest.is_some_and(|hex| hex.len() == 32 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    let measure = |folder: PathBuf| {
        let files = children(&folder);
        let facts: Vec<_> = files.iter().filter_map(|file| fs::symlink_metadata(file).ok()).collect();
        Measured {
            folder,
            entries: files.iter().filter_map(|file| Variant::of_file(file)).count(),
            bytes: facts.iter().map(fs::Metadata::len).sum(),
            last_used: facts.iter().filter_map(|file| file.modified().ok()).max().unwrap_or_else(SystemTime::now),
        }
    };
    children(kernels).into_iter().filter(is_ours).map(measure).collect()
}

/// The folders to remove so that the rest fit in `limit_bytes`.
pub(super) fn least_recently_used(mut sources: Vec<Measured>, limit_bytes: u64) -> impl Iterator<Item = PathBuf> {
    sources.sort_by_key(|source| std::cmp::Reverse(source.last_used));
    let mut total = 0u64;
    sources.into_iter().filter_map(move |source| {
        total = total.saturating_add(source.bytes);
        (total > limit_bytes).then_some(source.folder)
    })
}
