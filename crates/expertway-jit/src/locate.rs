//! Where NVIDIA's libraries are looked for, in order of preference.

use std::collections::HashSet;
use std::ffi::{OsStr, c_int};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fmt, fs, thread};

use libloading::Library;
use libloading::os::unix;

use crate::system::{children, lock, user_id, variable};

const PYTHON_DEADLINE: Duration = Duration::from_secs(10);

static ROOTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
/// Libraries that are in the process only because we opened them.
static OPENED_BY_US: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds `site-packages` folders in which to look for NVIDIA's wheels.
///
/// A caller that does so knows its Python environment, so no other is guessed at.
pub fn add_search_roots(roots: impl IntoIterator<Item = impl Into<PathBuf>>) {
    lock(&ROOTS).extend(roots.into_iter().map(Into::into));
}

/// How a library was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Named by `EXPERTWAY_NVRTC`.
    Variable,
    /// In the folder that `EXPERTWAY_NVSHMEM` names.
    NvshmemFolder,
    /// Loaded already, by PyTorch for example.
    Process,
    /// In one of NVIDIA's wheels.
    Wheel,
    /// Under `CONDA_PREFIX`.
    Conda,
    /// Under `CUDA_HOME` or `CUDA_PATH`.
    CudaHome,
    /// Known to the dynamic loader, or in a toolkit's usual place.
    System,
    /// In a wheel that the `python3` on `PATH` can see.
    Python,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Variable => "EXPERTWAY_NVRTC",
            Self::NvshmemFolder => "EXPERTWAY_NVSHMEM",
            Self::Process => "this process",
            Self::Wheel => "wheel",
            Self::Conda => "conda",
            Self::CudaHome => "CUDA_HOME",
            Self::System => "system",
            Self::Python => "python3's wheels",
        })
    }
}

/// Every copy of the library called `stem`, each once. Lazy: a place is searched only when the iterator reaches it.
pub(crate) fn libraries(stem: &'static str) -> impl Iterator<Item = (Origin, PathBuf)> {
    type Place = (Origin, fn() -> Vec<PathBuf>);
    const PLACES: [Place; 6] = [
        (Origin::Process, loaded_by_others),
        (Origin::Wheel, || wheel_files(&site_packages())),
        (Origin::Conda, || variable("CONDA_PREFIX").iter().flat_map(|prefix| prefix_files(prefix)).collect()),
        (Origin::CudaHome, cuda_home_files),
        (Origin::System, system_files),
        (Origin::Python, || if lock(&ROOTS).is_empty() { wheel_files(python_path()) } else { Vec::new() }),
    ];
    copies(stem, PLACES.into_iter().flat_map(|(origin, files)| files().into_iter().map(move |file| (origin, file))))
}

/// The folder that holds NVSHMEM and its compilers apart from PyTorch's, if the user has named one.
pub(crate) fn nvshmem_folder() -> Option<PathBuf> {
    variable("EXPERTWAY_NVSHMEM")
}

/// The copies in [`nvshmem_folder`], which is the target of a `pip install` or the prefix of an installation.
pub(crate) fn in_nvshmem_folder(stem: &'static str) -> impl Iterator<Item = (Origin, PathBuf)> {
    let files = nvshmem_folder().into_iter().flat_map(|folder| [prefix_files(&folder), wheel_files(&[folder])]);
    copies(stem, files.flatten().map(|file| (Origin::NvshmemFolder, file)))
}

/// Those of `files` that are the library called `stem`, each once.
pub(crate) fn copies(
    stem: &'static str,
    files: impl Iterator<Item = (Origin, PathBuf)>,
) -> impl Iterator<Item = (Origin, PathBuf)> {
    let mut seen = HashSet::new();
    files.filter(move |(_, file)| is_library(file, stem) && file.canonicalize().is_ok_and(|real| seen.insert(real)))
}

/// Whether the file is named `stem.so`, with or without version numbers.
fn is_library(file: &Path, stem: &str) -> bool {
    let name = file.file_name().and_then(OsStr::to_str);
    let version = name.and_then(|name| name.strip_prefix(stem)?.strip_prefix(".so"));
    version.is_some_and(|version| version.bytes().all(|byte| byte == b'.' || byte.is_ascii_digit()))
}

/// Opens a library for the life of the process, with its symbols kept out of the global scope.
pub(crate) fn keep_open(path: &Path) -> Result<&'static Library, libloading::Error> {
    keep_open_with(path, libc::RTLD_LAZY)
}

/// As [`keep_open`], with `dlopen`'s flags for how the library's symbols are bound.
pub(crate) fn keep_open_with(path: &Path, binding: c_int) -> Result<&'static Library, libloading::Error> {
    if let Ok(real) = path.canonicalize()
        && !loaded().contains(&real)
    {
        lock(&OPENED_BY_US).push(real);
    }
    // SAFETY: the user or the search named this as one of NVIDIA's libraries, whose initialisers have no preconditions.
    Ok(Box::leak(Box::new(unsafe { unix::Library::open(Some(path), binding | libc::RTLD_LOCAL) }?.into())))
}

fn loaded() -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let path = |line: &[u8]| Some(OsStr::from_bytes(&line[line.iter().position(|&byte| byte == b'/')?..]).into());
    let mut files: Vec<PathBuf> = maps.split(|&byte| byte == b'\n').filter_map(path).collect();
    files.dedup();
    files
}

fn loaded_by_others() -> Vec<PathBuf> {
    let mut files = loaded();
    let ours = lock(&OPENED_BY_US);
    files.retain(|file| !ours.contains(file));
    files
}

/// The caller's folders, or else those of the environments that a program without Python is likely to mean.
fn site_packages() -> Vec<PathBuf> {
    let roots = lock(&ROOTS).clone();
    if !roots.is_empty() {
        return roots;
    }
    let program = env::current_exe().ok();
    let installed_in = program.as_deref().and_then(|program| program.ancestors().nth(2)).map(PathBuf::from);
    // Opening a library runs its code, so the working directory, which may be a download, is not searched.
    let nearby = program.iter().flat_map(|program| program.ancestors()).map(|folder| folder.join(".venv"));
    // Nobody named these two kinds, so one that another user could have planted is passed over.
    let is_owned = |path: &Path| fs::symlink_metadata(path).is_ok_and(|found| found.uid() == user_id());
    let is_ours = |prefix: &PathBuf| is_owned(prefix) && is_owned(&prefix.join("lib"));
    let guessed = installed_in.into_iter().chain(nearby).filter(is_ours);
    ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(variable)
        .chain(guessed)
        .flat_map(|prefix| children_starting(&prefix.join("lib"), "python"))
        .map(|python| python.join("site-packages"))
        .collect()
}

/// Wheels put their libraries in `nvidia/cu13/lib`, or in a folder each such as `nvidia/cuda_nvrtc/lib`.
fn wheel_files(roots: &[PathBuf]) -> Vec<PathBuf> {
    let packages = roots.iter().flat_map(|root| children(&root.join("nvidia")));
    packages.flat_map(|package| children(&package.join("lib"))).collect()
}

/// The libraries of a toolkit or a conda environment.
fn prefix_files(prefix: &Path) -> Vec<PathBuf> {
    let native = [env::consts::ARCH, "sbsa"].map(|machine| format!("targets/{machine}-linux/lib"));
    ["lib64", "lib", &native[0], &native[1]].iter().flat_map(|folder| children(&prefix.join(folder))).collect()
}

fn cuda_home_files() -> Vec<PathBuf> {
    ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).flat_map(|home| prefix_files(&home)).collect()
}

fn system_files() -> Vec<PathBuf> {
    let loader_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = env::split_paths(&loader_path).filter(|folder| folder.is_absolute());
    let mut files: Vec<_> = folders.flat_map(|folder| children(&folder)).collect();
    // Every format of the loader's cache holds its paths as C strings.
    let loader_cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let strings = loader_cache.split(|&byte| byte == 0).filter(|string| string.starts_with(b"/"));
    files.extend(strings.map(|string| PathBuf::from(OsStr::from_bytes(string))));
    let toolkits = ["/usr/local", "/opt"].into_iter().flat_map(|folder| children_starting(Path::new(folder), "cuda"));
    files.extend(toolkits.flat_map(|toolkit| prefix_files(&toolkit)));
    files
}

fn children_starting(folder: &Path, start: &str) -> Vec<PathBuf> {
    let mut paths = children(folder);
    paths.retain(|path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(start.as_bytes())));
    paths
}

/// `sys.path` of the `python3` on `PATH`, less the working directory. Empty if it does not answer.
fn python_path() -> &'static [PathBuf] {
    static ANSWER: OnceLock<Vec<PathBuf>> = OnceLock::new();
    let ask = || {
        let mut command = Command::new("python3");
        command.args(["-c", "import sys; print(*sys.path, sep='\\n')"]);
        let mut python = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
        let started = Instant::now();
        while matches!(python.try_wait(), Ok(None)) {
            if started.elapsed() > PYTHON_DEADLINE {
                let _ = (python.kill(), python.wait());
                return None;
            }
            thread::sleep(Duration::from_millis(2));
        }
        let mut text = String::new();
        python.stdout?.read_to_string(&mut text).ok()?;
        Some(text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()).collect())
    };
    ANSWER.get_or_init(|| ask().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_library_itself_matches() {
        for name in ["libnvrtc.so", "libnvrtc.so.12", "libnvrtc.so.12.4.127"] {
            assert!(is_library(&Path::new("/lib").join(name), "libnvrtc"), "{name}");
        }
        for name in ["libnvrtc-builtins.so.12.4", "libnvrtc.alt.so.13", "libnvrtc_static.a", "libnvrtc.so.12 (deleted)"]
        {
            assert!(!is_library(&Path::new("/lib").join(name), "libnvrtc"), "{name}");
        }
    }
}
