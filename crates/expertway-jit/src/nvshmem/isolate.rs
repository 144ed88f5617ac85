//! Keeps our copy of NVSHMEM apart from another in the process, such as PyTorch's, whose files have the same sonames.

use std::env;
use std::ffi::{CStr, c_void};
use std::path::Path;

use libloading::Library;
use libloading::os::unix;

use super::settings::with_variables;
use crate::locate::keep_open_with;

/// The name by which the host library opens its bootstrap plugin. The transport plugins' names hold the version of
/// their interface, so whichever is found fits.
pub(super) const BOOTSTRAP_PLUGIN: &str = "nvshmem_bootstrap_uid.so.3";
const PLUGIN_VARIABLE: &str = "NVSHMEM_BOOTSTRAP_UID_PLUGIN";

/// Opens one of NVSHMEM's libraries so that its references to what it exports, such as `export`, stay inside it.
pub(super) fn open(path: &Path, export: &CStr) -> Result<&'static Library, String> {
    let global = |symbol| address(&unix::Library::this(), symbol);
    let in_loaded = |library: &Path, symbol| address(&loaded(library)?, symbol);
    let is_shadowed = global(export).is_some_and(|first| Some(first) != in_loaded(path, export));
    // Deep binding also passes over a replacement for `malloc`, which the C library's own `strdup` still calls.
    if is_shadowed && global(c"malloc") != in_loaded("libc.so.6".as_ref(), c"malloc") {
        return Err(format!(
            "this process has both another NVSHMEM and a replacement for malloc, so this copy would free memory with \
             the wrong allocator: take the allocator out of LD_PRELOAD, or add {} to it",
            path.display()
        ));
    }
    let binding = if is_shadowed { libc::RTLD_NOW | libc::RTLD_DEEPBIND } else { libc::RTLD_NOW };
    keep_open_with(path, binding).map_err(|error| error.to_string())
}

/// Runs `call`, during which the host library opens its bootstrap plugin, so that it gets the one in `folder`.
///
/// The loader answers a bare name with the first library loaded under it, and otherwise looks in `LD_LIBRARY_PATH`
/// before the host library's own folder.
pub(super) fn with_own_plugin<T>(folder: &Path, call: impl FnOnce() -> T) -> Result<T, String> {
    const ENTRY: &CStr = c"nvshmemi_bootstrap_plugin_init";
    let path = folder.join(BOOTSTRAP_PLUGIN);
    if env::var_os(PLUGIN_VARIABLE).is_some() {
        return Ok(call());
    }
    open(&path, ENTRY)?;
    let entry = |library: &Path| address(&loaded(library)?, ENTRY);
    if entry(BOOTSTRAP_PLUGIN.as_ref()) == entry(&path) {
        return Ok(call());
    }
    // Another NVSHMEM has started.
    Ok(with_variables(&[PLUGIN_VARIABLE], path.as_os_str(), call))
}

/// The library that the loader would give for a name or path, if it is in the process already.
fn loaded(library: &Path) -> Option<unix::Library> {
    // SAFETY: loads nothing, so no initialiser runs.
    unsafe { unix::Library::open(Some(library), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

fn address(library: &unix::Library, symbol: &CStr) -> Option<*mut c_void> {
    // SAFETY: the address is only compared.
    unsafe { library.get::<*mut c_void>(symbol.to_bytes_with_nul()) }.ok().map(|symbol| *symbol)
}
