//! From sources to images: the cache first, then the compiler.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::cache::key::{Key, Variant};
use crate::source::Digest256;
use crate::system::lock;
use crate::{Arch, Cache, Compiled, Error, GpuInfo, Nvrtc, Result, Source, Target, Version, parallel_map};

/// How long to wait for other processes' compiles before doing them too: their owner may be stopped.
const PATIENCE: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

type Image = Vec<u8>;

/// Images that could not be stored, kept so that the process's other GPUs need not compile them again.
static UNSTORED: LazyLock<Mutex<HashMap<(Digest256, Variant), Image>>> = LazyLock::new(Mutex::default);

/// An image of each source that this GPU and driver can run. NVRTC is not looked for unless one is missing.
pub(crate) fn images(keys: &[Key], gpu: &GpuInfo, driver: Version) -> Result<Vec<Image>> {
    let cache = Cache::from_env();
    // A user who names a compiler gets that compiler's code and no other's.
    let any_will_do = Nvrtc::pinned().is_none();
    let cached: Vec<_> = keys.iter().map(|key| any_will_do.then(|| cache.read_any(key, gpu.arch, driver))?).collect();
    complete(keys, cached, |missing| {
        let (nvrtc, target) = Nvrtc::find(gpu.arch, Some(driver))?;
        compiler(&cache, nvrtc, gpu.source_arch, target).build_all(missing)
    })
}

impl Cache {
    /// Stores an image of every source, with no GPU present. Returns how many were not there already.
    pub fn fill(&self, sources: &[Source], source_arch: Arch, nvrtc: &Nvrtc, target: Target) -> Result<usize> {
        let keys: Vec<_> = sources.iter().map(|source| Key::new(source, source_arch)).collect();
        compiler(self, nvrtc, source_arch, target).fill(&keys)
    }
}

fn compiler<'a>(cache: &'a Cache, nvrtc: &'a Nvrtc, source_arch: Arch, target: Target) -> Builder<'a> {
    let make = Box::new(move |source: &Source| nvrtc.compile_for(source, source_arch, target));
    Builder { cache, variant: Variant { target, nvrtc: nvrtc.version() }, patience: PATIENCE, make }
}

/// Fills the gaps in `found` with what `make` returns for their keys. It is not called if there are none.
fn complete(
    keys: &[Key],
    found: Vec<Option<Image>>,
    make: impl FnOnce(&[Key]) -> Result<Vec<Image>>,
) -> Result<Vec<Image>> {
    let missing: Vec<_> = keys.iter().zip(&found).filter(|(_, image)| image.is_none()).map(|(key, _)| *key).collect();
    let mut made = if missing.is_empty() { Vec::new() } else { make(&missing)? }.into_iter();
    Ok(found.into_iter().filter_map(|image| image.or_else(|| made.next())).collect())
}

type Make<'a> = Box<dyn Fn(&Source) -> Result<Compiled> + Sync + 'a>;

/// Makes the images of one variant, and stores them.
pub(crate) struct Builder<'a> {
    pub cache: &'a Cache,
    pub variant: Variant,
    /// How long to wait for an image that another process is making.
    pub patience: Duration,
    pub make: Make<'a>,
}

impl Builder<'_> {
    /// Sees that every image is stored. Returns how many were not there already.
    pub(crate) fn fill(&self, keys: &[Key]) -> Result<usize> {
        let cache = self.cache;
        let failure = |reason| {
            Error::system(format!("fill the kernel cache in {:?}", cache.folder().unwrap_or("~".as_ref())), reason)
        };
        let missing = || keys.iter().copied().filter(|key| cache.read(key, self.variant).is_none()).collect::<Vec<_>>();
        let wanted = missing();
        if wanted.is_empty() {
            return Ok(0);
        }
        if let Some(problem) = cache.state().problem {
            return Err(failure(problem));
        }
        self.build_all(&wanted)?;
        match missing().len() {
            0 => Ok(wanted.len()),
            lost => Err(failure(format!("{lost} kernels could not be stored; is the disk full?"))),
        }
    }

    /// Ranks that start together share the work: each builds what nobody has claimed, then waits for the rest.
    pub(crate) fn build_all(&self, keys: &[Key]) -> Result<Vec<Image>> {
        let unclaimed = parallel_map(keys, |key| self.cache.claim(key).map(|_claim| self.build(key)).transpose());
        let images = complete(keys, unclaimed.into_iter().collect::<Result<_>>()?, |claimed_by_others| {
            let deadline = Instant::now() + self.patience;
            parallel_map(claimed_by_others, |key| self.build_in_turn(key, deadline)).into_iter().collect()
        });
        self.cache.trim();
        images
    }

    fn build_in_turn(&self, key: &Key, deadline: Instant) -> Result<Image> {
        loop {
            let claim = self.cache.claim(key);
            if claim.is_some() || Instant::now() >= deadline {
                return self.build(key);
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn build(&self, key: &Key) -> Result<Image> {
        let variant = self.variant;
        if let Some(image) =
            self.cache.read(key, variant).or_else(|| lock(&UNSTORED).get(&(key.fingerprint, variant)).cloned())
        {
            return Ok(image);
        }
        let compiled = (self.make)(key.source)?;
        // The image in hand is used, never the file, which may not have arrived.
        if self.cache.write(key, variant, &compiled).is_err() {
            lock(&UNSTORED).insert((key.fingerprint, variant), compiled.image.clone());
        }
        Ok(compiled.image)
    }
}
