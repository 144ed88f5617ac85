//! Where copies of NVRTC are looked for.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{env, fs};

use super::choice;
use crate::driver::gpu::lock;
use crate::{Arch, Error, Nvrtc, Result, Target, Version};

static ROOTS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// Adds `site-packages` folders in which to look for NVIDIA's wheels.
pub fn add_search_roots(roots: impl IntoIterator<Item = impl Into<PathBuf>>) {
    lock(&ROOTS).extend(roots.into_iter().map(Into::into));
}

fn children(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn candidates() -> Vec<PathBuf> {
    if let Some(path) = env::var_os("EXPERTWAY_NVRTC").filter(|path| !path.is_empty()) {
        return vec![path.into()];
    }
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut files: Vec<PathBuf> = maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect();
    let mut roots = lock(&ROOTS).clone();
    if let Some(prefix) = env::var_os("VIRTUAL_ENV") {
        roots.extend(children(&Path::new(&prefix).join("lib")).iter().map(|python| python.join("site-packages")));
    }
    let script = "import sys; print(*sys.path, sep='\\n')";
    if roots.is_empty()
        && let Ok(output) = std::process::Command::new("python3").args(["-c", script]).output()
    {
        roots.extend(String::from_utf8_lossy(&output.stdout).lines().map(PathBuf::from));
    }
    for package in roots.iter().flat_map(|root| children(&root.join("nvidia"))) {
        files.extend(children(&package.join("lib")));
    }
    files.extend(children(Path::new("/usr/local/cuda/lib64")));
    files.retain(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with("libnvrtc.so")));
    files.dedup();
    files
}

impl Nvrtc {
    /// The compiler to use for a GPU, and what it should build. With no driver given, any will do.
    pub fn find(gpu: Arch, driver: Option<Version>) -> Result<(&'static Self, Target)> {
        let mut rejected = Vec::new();
        let usable = candidates().into_iter().filter_map(|path| {
            let nvrtc = Self::open(&path).map_err(|error| rejected.push(error.to_string())).ok()?;
            let target = nvrtc.compiler.target(gpu, driver);
            Some((nvrtc, target.map_err(|why| rejected.push(format!("{}: {why}", path.display()))).ok()?))
        });
        let chosen = choice::choose(usable);
        chosen.ok_or_else(|| Error::NoNvrtc { arch: gpu, rejected, remedy: choice::install_line(gpu, driver) })
    }
}
