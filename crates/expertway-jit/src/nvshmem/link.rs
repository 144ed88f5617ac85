//! From a source that calls NVSHMEM to a cubin: the cache first, then NVRTC and nvJitLink.

use std::ffi::CStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::install;
use super::jitlink::{self, JitLink};
use crate::build::Builder;
use crate::cache::key::{Key, Variant};
use crate::nvrtc::calls::on_large_stack;
use crate::nvrtc::library::LTO_OPTIONS;
use crate::source::{Digest256, digest, hex};
use crate::{
    Arch, Cache, Compiled, Error, Gpu, Nvrtc, Nvshmem, Origin, Result, Source, Target, Usage, Version, locate,
};

const STEM: &str = "libnvJitLink";
const DEVICE_LIBRARY: &CStr = c"libnvshmem_device";
/// How long to wait for another process's link before doing it too. One takes a minute on a busy machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// NVSHMEM's device library for one architecture.
#[derive(Debug)]
struct DeviceLibrary {
    path: PathBuf,
    ltoir: Vec<u8>,
    digest: Digest256,
}

impl DeviceLibrary {
    fn read(path: &Path) -> Result<Self> {
        let ltoir = fs::read(path).map_err(|error| Error::system(format!("read {}", path.display()), error))?;
        Ok(Self { path: path.into(), digest: digest([ltoir.as_slice()]), ltoir })
    }

    /// The key of `source` linked to this library, wherever its file lies.
    fn key<'a>(&self, source: &'a Source, source_arch: Arch) -> Key<'a> {
        let options = [LTO_OPTIONS.join(" "), jitlink::OPTIONS.join(" ")].join(" ");
        Key { source, fingerprint: digest([&source.fingerprint(source_arch), &self.digest, options.as_bytes()]) }
    }
}

/// An NVRTC and an nvJitLink that can build kernels with NVSHMEM's device library, for one architecture.
#[derive(Debug)]
pub struct NvshmemLinker {
    /// The file of nvJitLink.
    pub path: PathBuf,
    /// How that was found.
    pub origin: Origin,
    /// The compiler.
    pub nvrtc: &'static Nvrtc,
    /// The machine code that they make.
    pub target: Target,
    jitlink: JitLink,
    library: DeviceLibrary,
}

impl Nvshmem {
    /// Sees that the kernel cache holds `source`, linked for this GPU. Not collective: of the processes that share a
    /// cache, one links and the others wait for it.
    pub fn prepare(&self, gpu: &Gpu, source: &Source) -> Result<()> {
        self.image(gpu, source).map(drop)
    }

    /// Neither compiler is looked for unless the image is missing.
    pub(super) fn image(&self, gpu: &Gpu, source: &Source) -> Result<Vec<u8>> {
        let (info, driver, cache) = (gpu.info(), gpu.driver_version(), Cache::from_env());
        let library = DeviceLibrary::read(self.ltoir_for(info.arch)?)?;
        let key = library.key(source, info.source_arch);
        if let Some(image) = cache.read_any(&key, info.arch, driver) {
            return Ok(image);
        }
        let linker = NvshmemLinker::find(library, info.arch, Some(driver))?;
        Ok(linker.builder(&cache, info.source_arch).build_all(&[key])?.remove(0))
    }

    /// The compilers that would build kernels for a GPU. With no driver given, any will do.
    pub fn linker(&self, gpu: Arch, driver: Option<Version>) -> Result<NvshmemLinker> {
        NvshmemLinker::find(DeviceLibrary::read(self.ltoir_for(gpu)?)?, gpu, driver)
    }
}

impl NvshmemLinker {
    /// The first nvJitLink that reads the library, and has an NVRTC to go with it.
    fn find(library: DeviceLibrary, gpu: Arch, driver: Option<Version>) -> Result<Self> {
        let mut rejected = Vec::new();
        for (origin, path) in install::libraries(STEM) {
            match Self::pair(&path, &library, gpu, driver) {
                Ok((jitlink, nvrtc, target)) => return Ok(Self { path, origin, nvrtc, target, jitlink, library }),
                Err(reason) => rejected.push(format!("{}: {reason}", path.display())),
            }
        }
        Err(install::missing(format!("an nvJitLink that links {} for {gpu}", library.path.display()), STEM, rejected))
    }

    fn pair(
        path: &Path,
        library: &DeviceLibrary,
        gpu: Arch,
        driver: Option<Version>,
    ) -> Result<(JitLink, &'static Nvrtc, Target), String> {
        let jitlink = JitLink::open(path).map_err(|error| error.to_string())?;
        let version = jitlink.version;
        if let Some(driver) = driver.filter(|driver| driver.0 < version.0) {
            return Err(format!("it is {version}, and a CUDA {driver} driver cannot run CUDA {} cubins", version.0));
        }
        // nvJitLink reads the LTO-IR of its own major version, from a compiler no newer than itself.
        let (nvrtc, target) = locate::in_nvshmem_folder("libnvrtc")
            .map(|(_, path)| Nvrtc::open(path))
            .chain(Nvrtc::candidates().map(|candidate| candidate.nvrtc))
            .flatten()
            .filter(|nvrtc| (Version(version.0, 0)..=version).contains(&nvrtc.version()))
            .filter_map(|nvrtc| Some((nvrtc, nvrtc.target(gpu, driver).ok()?)))
            .find(|(_, target)| matches!(target, Target::Cubin(_)))
            .ok_or_else(|| {
                format!("it is {version}, and no NVRTC from {}.0 to {version} compiles for {gpu}", version.0)
            })?;
        let accepted = jitlink.accepts(target, (DEVICE_LIBRARY, &library.ltoir));
        accepted.map_err(|reason| format!("it is {version}, and cannot read that file: {reason}"))?;
        Ok((jitlink, nvrtc, target))
    }

    /// The CUDA version of nvJitLink.
    pub fn version(&self) -> Version {
        self.jitlink.version
    }

    /// Changes with all that decides [`NvshmemLinker::link`]. `None` if NVRTC's file is gone.
    pub fn fingerprint(&self, source: &Source, source_arch: Arch) -> Option<String> {
        let tools = format!("{:?}", (self.nvrtc.fingerprint(source, source_arch)?, self.version(), self.target));
        Some(hex(&digest([tools.as_bytes(), &self.library.key(source, source_arch).fingerprint])))
    }

    /// Compiles the source path of `source_arch`, and links it. Needs no GPU or driver, and bypasses the cache.
    pub fn link(&self, source: &Source, source_arch: Arch) -> Result<Compiled> {
        let (target, linker, start) = (self.target, self.version(), Instant::now());
        let unit = self.nvrtc.compile_to_link(source, source_arch, target)?;
        let inputs = [(c"kernel", unit.image.as_slice()), (DEVICE_LIBRARY, &self.library.ltoir)];
        let failure = |reason| Error::Link { kernel: source.name.clone(), linker, target, reason };
        let (image, log) = on_large_stack(|| self.jitlink.link(target, &inputs).map_err(failure))?;
        let log = unit.log + &log;
        let (usage, took) = (Usage::parse(&log), start.elapsed());
        tracing::info!(kernel = source.name, %target, nvjitlink = %linker, ?took, ?usage, "linked");
        Ok(Compiled { image, log, usage })
    }

    /// Stores a linked image of every source, with no GPU present. Returns how many were not there already.
    pub fn fill(&self, cache: &Cache, sources: &[Source], source_arch: Arch) -> Result<usize> {
        let keys: Vec<_> = sources.iter().map(|source| self.library.key(source, source_arch)).collect();
        self.builder(cache, source_arch).fill(&keys)
    }

    fn builder<'a>(&'a self, cache: &'a Cache, source_arch: Arch) -> Builder<'a> {
        let make = Box::new(move |source: &Source| self.link(source, source_arch));
        Builder { cache, variant: Variant { target: self.target, nvrtc: self.version() }, patience: PATIENCE, make }
    }
}
