//! Where NVSHMEM and its linker are looked for, and what to tell a user who lacks them.

use std::path::PathBuf;

use crate::driver::api::Driver;
use crate::{Error, Origin, locate};

/// The folder that the advice names when the user has not chosen one.
const SUGGESTED_FOLDER: &str = "$HOME/expertway-nvshmem";

/// Every copy of a library, those in the folder that `EXPERTWAY_NVSHMEM` names first.
pub(super) fn libraries(stem: &'static str) -> impl Iterator<Item = (Origin, PathBuf)> {
    locate::copies(stem, locate::in_nvshmem_folder(stem).chain(locate::libraries(stem)))
}

/// The error for a search for the library `stem` that found only `rejected`.
pub(super) fn missing(needed: String, stem: &'static str, mut rejected: Vec<String>) -> Error {
    let folder = locate::nvshmem_folder();
    if let Some(folder) = &folder
        && locate::in_nvshmem_folder(stem).next().is_none()
    {
        rejected.insert(0, format!("EXPERTWAY_NVSHMEM is {}, which holds no {stem}.so", folder.display()));
    }
    let wheels = match Driver::get().map(|driver| driver.version.0) {
        Ok(..=12) => "nvidia-nvshmem-cu12==3.9.1 'nvidia-nvjitlink-cu12==12.9.*' 'nvidia-cuda-nvrtc-cu12==12.9.*'",
        _ => "nvidia-nvshmem-cu13==3.9.1 'nvidia-nvjitlink==13.5.*' 'nvidia-cuda-nvrtc==13.5.*'",
    };
    // Installing over an earlier attempt would mix their files, and that folder is not ours to clear.
    let remedy = format!(
        "PyTorch pins older versions, so install these in a new folder: \
         pip install --no-deps --target {SUGGESTED_FOLDER} {wheels} && export EXPERTWAY_NVSHMEM={SUGGESTED_FOLDER}"
    );
    Error::NoNvshmem { needed, rejected, remedy }
}
