//! Finds a copy of NVSHMEM that kernels can be linked to, and opens its host library.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::structs::{InitAttributes, UniqueId};
use super::{install, isolate};
use crate::system::children;
use crate::{Arch, Error, Origin, Result};

const STEM: &str = "libnvshmem_host";
/// A major version is an ABI. The minor one is the first whose wheel has LTO-IR.
const OLDEST_VERSION: [c_int; 3] = [3, 9, 0];

/// The host library's entry points.
#[derive(Debug)]
pub(super) struct Calls {
    pub get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    pub set_unique_id_args: unsafe extern "C" fn(c_int, c_int, *const UniqueId, *mut InitAttributes) -> c_int,
    pub init: unsafe extern "C" fn(c_uint, *mut InitAttributes) -> c_int,
    pub init_status: unsafe extern "C" fn() -> c_int,
    pub malloc: unsafe extern "C" fn(usize) -> *mut c_void,
    pub module_init: unsafe extern "C" fn(*mut c_void) -> c_int,
}

/// One copy of NVSHMEM: its open host library, and the device libraries beside it.
#[derive(Debug)]
pub struct Nvshmem {
    path: PathBuf,
    origin: Origin,
    version: [c_int; 3],
    ltoir: BTreeMap<Arch, PathBuf>,
    pub(super) calls: Calls,
}

impl Nvshmem {
    /// The first copy that is new enough and has LTO-IR. The folder that `EXPERTWAY_NVSHMEM` names is searched first,
    /// then the places that NVRTC is searched in.
    pub fn get() -> Result<&'static Self> {
        static NVSHMEM: OnceLock<Result<Nvshmem>> = OnceLock::new();
        let find = || {
            let mut rejected = Vec::new();
            for (origin, path) in install::libraries(STEM) {
                match Self::at(&path, origin) {
                    Ok(nvshmem) => return Ok(nvshmem),
                    Err(reason) => rejected.push(format!("{}: {reason}", path.display())),
                }
            }
            // A wheel holds the same library under three names.
            rejected.dedup_by_key(|line| line.rsplit_once(STEM).map(|(folder, _)| folder.to_owned()));
            Err(install::missing("NVSHMEM 3.9 or a later 3.x, with its LTO-IR".into(), STEM, rejected))
        };
        NVSHMEM.get_or_init(find).as_ref().map_err(Error::clone)
    }

    fn at(path: &Path, origin: Origin) -> Result<Self, String> {
        let path = path.canonicalize().map_err(|error| error.to_string())?;
        let beside = children(path.parent().unwrap_or(&path));
        let ltoir: BTreeMap<_, _> = beside.into_iter().filter_map(|file| Some((arch_of(&file)?, file))).collect();
        if ltoir.is_empty() {
            return Err("no LTO-IR, libnvshmem_device_sm_*.ltoir, is beside it".into());
        }
        if !path.with_file_name(isolate::BOOTSTRAP_PLUGIN).is_file() {
            return Err(format!("{} is not beside it", isolate::BOOTSTRAP_PLUGIN));
        }
        let library = isolate::open(&path, c"nvshmem_malloc")?;
        let mut version = [0; 3];
        // SAFETY: this is the signature in nvshmem_api.h; it writes three integers and needs no GPU.
        unsafe {
            type GetVersion = unsafe extern "C" fn(*mut c_int, *mut c_int, *mut c_int);
            let [major, minor, patch] = &mut version;
            let get_version = library.get::<GetVersion>(b"nvshmemx_vendor_get_version_info");
            get_version.map_err(|error| error.to_string())?(major, minor, patch);
        }
        if version[0] != OLDEST_VERSION[0] || version < OLDEST_VERSION {
            return Err(format!("it is {}", dotted(version)));
        }
        // SAFETY: each field has its function's signature in NVSHMEM's headers, and the library is never closed.
        let resolve = || unsafe {
            Ok::<_, libloading::Error>(Calls {
                get_unique_id: *library.get(b"nvshmemx_get_uniqueid")?,
                set_unique_id_args: *library.get(b"nvshmemx_set_attr_uniqueid_args")?,
                init: *library.get(b"nvshmemx_hostlib_init_attr")?,
                init_status: *library.get(b"nvshmemx_init_status")?,
                malloc: *library.get(b"nvshmem_malloc")?,
                module_init: *library.get(b"nvshmemx_cumodule_init")?,
            })
        };
        let calls = resolve().map_err(|error| error.to_string())?;
        Ok(Self { path, origin, version, ltoir, calls })
    }

    /// Its release, such as `3.9.1`.
    pub fn version(&self) -> String {
        dotted(self.version)
    }

    /// The host library's file, with links resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How it was found.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    pub(super) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// The device library for a GPU: its own, or else that of the first member of its family or an earlier one.
    pub(super) fn ltoir_for(&self, gpu: Arch) -> Result<&Path> {
        let suits = |arch: Arch| arch == gpu || arch.0 == 10 * arch.major();
        let found = self.ltoir.range(..=gpu).rev().find(|(arch, _)| suits(**arch));
        found.map(|(_, file)| file.as_path()).ok_or_else(|| {
            let archs: Vec<_> = self.ltoir.keys().map(Arch::to_string).collect();
            let reason = format!("{}: it has LTO-IR for {} only", self.path.display(), archs.join(", "));
            install::missing(format!("NVSHMEM's LTO-IR for {gpu}"), STEM, vec![reason])
        })
    }
}

fn arch_of(ltoir: &Path) -> Option<Arch> {
    ltoir.file_name()?.to_str()?.strip_prefix("libnvshmem_device_")?.strip_suffix(".ltoir")?.parse().ok()
}

fn dotted([major, minor, patch]: [c_int; 3]) -> String {
    format!("{major}.{minor}.{patch}")
}
