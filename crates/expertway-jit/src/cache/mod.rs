//! Compiled kernels on disk.
//!
//! ```text
//! kernels/<kernel>-<fingerprint of the source, the headers it includes and the options>/
//!     source.cu                 for people to read, like the log
//!     sm_90a-13.0.log
//!     sm_90a-13.0.bin           the image that NVRTC 13.0 made for sm_90a, then a checksum
//!     lock                      held while compiling
//! ```
//!
//! Correctness rests on the checksum alone: an entry that is missing, cut off or misplaced is a miss. Renames keep
//! readers from seeing half an entry, and the lock keeps ranks from compiling the same kernel at once.

mod files;
pub(crate) mod key;
mod trim;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::{fs, io};

use self::key::{Key, Variant};
use crate::system::{children, variable};
use crate::{Arch, Compiled, Target, Version};

const LIMIT_BYTES: u64 = 512 << 20;

/// The kernel cache of one user.
#[derive(Clone, Debug)]
pub struct Cache {
    /// `None` if the user has no home.
    folder: Option<PathBuf>,
    limit_bytes: u64,
}

/// What a cache holds.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct CacheState {
    /// Compiled kernels.
    pub entries: usize,
    /// Their size, with their sources and logs.
    pub bytes: u64,
    /// The size beyond which the least recently used are removed.
    pub limit_bytes: u64,
    /// Why nothing can be stored, if so.
    pub problem: Option<String>,
}

/// The right to compile a source. The system releases it if the process dies.
pub(crate) struct Claim(Option<File>);

impl Cache {
    /// The cache in `EXPERTWAY_CACHE`, or else `expertway` in `XDG_CACHE_HOME` or `~/.cache`.
    pub fn from_env() -> Self {
        let shared = || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let folder = variable("EXPERTWAY_CACHE").or_else(|| Some(shared()?.join("expertway")));
        Self { folder, limit_bytes: LIMIT_BYTES }
    }

    /// The cache in `folder`, which need not exist yet.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), limit_bytes: LIMIT_BYTES }
    }

    /// Where it is, unless the user has no home.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Counts the entries, and tries a write.
    pub fn state(&self) -> CacheState {
        let sources = self.kernels().map(|kernels| trim::measure(&kernels)).unwrap_or_default();
        let problem = self.writable().and_then(|kernels| files::probe(&kernels)).err();
        CacheState {
            entries: sources.iter().map(|source| source.entries).sum(),
            bytes: sources.iter().map(|source| source.bytes).sum(),
            limit_bytes: self.limit_bytes,
            problem: problem.map(|error| error.to_string()),
        }
    }

    /// The one folder that is written to, so that whatever else `EXPERTWAY_CACHE` holds is left alone.
    fn kernels(&self) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join("kernels"))
    }

    fn writable(&self) -> io::Result<PathBuf> {
        let kernels = self.kernels().ok_or_else(|| io::Error::other("there is no home; set EXPERTWAY_CACHE"))?;
        files::make_private_folder(&kernels)?;
        Ok(kernels)
    }

    fn writable_for(&self, key: &Key) -> io::Result<PathBuf> {
        let folder = self.writable()?.join(key.folder_name());
        files::make_private_folder(&folder)?;
        Ok(folder)
    }

    pub(crate) fn read(&self, key: &Key, variant: Variant) -> Option<Vec<u8>> {
        let path = self.kernels()?.join(key.folder_name()).join(variant.file_name("bin"));
        let mut bytes = files::read_trusted(&path, self.limit_bytes)?;
        let (image, checksum) = bytes.split_last_chunk()?;
        let image_len = (*checksum == key.checksum(variant, image)).then_some(image.len())?;
        bytes.truncate(image_len);
        tracing::debug!(kernel = key.source.name, target = %variant.target, nvrtc = %variant.nvrtc, "cache hit");
        Some(bytes)
    }

    /// The best image that this GPU and driver can run, from any compiler: a cubin before PTX, then the newest.
    pub(crate) fn read_any(&self, key: &Key, gpu: Arch, driver: Version) -> Option<Vec<u8>> {
        let files = children(&self.kernels()?.join(key.folder_name()));
        let mut variants: Vec<_> = files.iter().filter_map(|file| Variant::of_file(file)).collect();
        variants.retain(|variant| variant.runs_on(gpu, driver));
        variants.sort_by_key(|variant| (matches!(variant.target, Target::Cubin(_)), variant.nvrtc));
        variants.into_iter().rev().find_map(|variant| self.read(key, variant))
    }

    pub(crate) fn write(&self, key: &Key, variant: Variant, compiled: &Compiled) -> io::Result<()> {
        let folder = self.writable_for(key)?;
        // The kernel runs without these two.
        let _ = files::publish(&folder.join("source.cu"), key.source.listing().as_bytes());
        let _ = files::publish(&folder.join(variant.file_name("log")), compiled.log.as_bytes());
        let entry = [&compiled.image, &key.checksum(variant, &compiled.image)[..]].concat();
        files::publish(&folder.join(variant.file_name("bin")), &entry)
    }

    /// `None` while another thread or process is compiling this source. Where nothing can be locked, all may claim.
    pub(crate) fn claim(&self, key: &Key) -> Option<Claim> {
        let Ok(folder) = self.writable_for(key) else { return Some(Claim(None)) };
        let Ok(file) = files::private().create(true).open(folder.join("lock")) else { return Some(Claim(None)) };
        match file.try_lock() {
            Ok(()) => {
                files::remove_unpublished(&folder);
                Some(Claim(Some(file)))
            }
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Error(_)) => Some(Claim(None)),
        }
    }

    /// Brings the cache back under its limit.
    pub(crate) fn trim(&self) {
        let Ok(kernels) = self.writable() else { return };
        for folder in trim::least_recently_used(trim::measure(&kernels), self.limit_bytes) {
            let _ = fs::remove_dir_all(folder);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Closing is not enough: a child forked meanwhile shares the lock.
        if let Some(file) = &self.0 {
            let _ = file.unlock();
        }
    }
}

#[cfg(test)]
mod tests;
