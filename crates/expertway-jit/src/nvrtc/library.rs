//! One copy of NVRTC, opened at run time.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;
use std::{fs, ptr};

use super::calls::{CStrings, Output, Program, Strings, on_large_stack};
use super::choice::Compiler;
use super::log;
use super::log::Usage;
use crate::locate::keep_open;
use crate::system::lock;
use crate::{Arch, Error, Result, Source, Target, Version, source};

pub(crate) const LTO_OPTIONS: [&str; 2] = ["-dlto", "-rdc=true"];

/// An open NVRTC library. Several versions can be open at once, and none is ever closed.
#[derive(Debug)]
pub struct Nvrtc {
    path: PathBuf,
    pub(crate) compiler: Compiler,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    log: Output,
    cubin: Output,
    ptx: Output,
    ltoir: Option<Output>,
}

/// The result of a compile.
#[derive(Clone, Debug)]
pub struct Compiled {
    /// A cubin, or NUL-terminated PTX.
    pub image: Vec<u8>,
    /// All that the compiler and assembler said.
    pub log: String,
    /// Registers, spills and warnings, read from the log.
    pub usage: Usage,
}

static OPENED: Mutex<BTreeMap<PathBuf, &'static Nvrtc>> = Mutex::new(BTreeMap::new());

impl Nvrtc {
    /// Opens the library file at `path`, and the builtins library beside it.
    pub fn open(path: impl AsRef<Path>) -> Result<&'static Self> {
        let path = path.as_ref();
        let bad = |reason: String| Error::BadNvrtc { path: path.into(), reason };
        let real_path = path.canonicalize().map_err(|error| bad(error.to_string()))?;
        if real_path.is_dir() {
            return Err(bad("it is a folder; name the library file, such as libnvrtc.so.12".into()));
        }
        let mut opened = lock(&OPENED);
        if let Some(nvrtc) = opened.get(&real_path) {
            return Ok(nvrtc);
        }
        let nvrtc = Self::bind(&real_path).map_err(|error| bad(error.to_string()))?;
        nvrtc.open_builtins(path).map_err(bad)?;
        let nvrtc = Box::leak(Box::new(nvrtc));
        opened.insert(real_path, nvrtc);
        Ok(nvrtc)
    }

    /// NVRTC opens its builtins by bare name, which finds a wheel's copy only if that is loaded already. The name
    /// holds the minor version, so each NVRTC in the process gets its own.
    fn open_builtins(&self, named_as: &Path) -> Result<(), String> {
        let variant = if self.path.to_string_lossy().contains("libnvrtc.alt.") { ".alt" } else { "" };
        let name = format!("libnvrtc-builtins{variant}.so.{}", self.version());
        if [&self.path, named_as].iter().any(|library| keep_open(&library.with_file_name(&name)).is_ok()) {
            return Ok(());
        }
        // They may be on the loader's path instead, which only a compile can tell.
        let arch = self.archs().last().copied().unwrap_or(Arch::OLDEST);
        let empty = Source { name: "empty".into(), text: "\n".into(), headers: &[] };
        let compiled = self.compile_for(&empty, arch, Target::Ptx(arch));
        compiled.map(drop).map_err(|_| format!("it cannot compile, and {name} is not beside it"))
    }

    fn bind(path: &Path) -> Result<Self, libloading::Error> {
        let library = keep_open(path)?;
        // SAFETY: each symbol is given its signature in nvrtc.h, and each query the room it asks for.
        unsafe {
            let (mut major, mut minor, mut count) = (0, 0, 0);
            type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>(b"nvrtcVersion")?(
                &mut major, &mut minor,
            );
            library.get::<Query>(b"nvrtcGetNumSupportedArchs")?(&mut count);
            let mut archs = vec![0; count.max(0) as usize];
            library.get::<Query>(b"nvrtcGetSupportedArchs")?(archs.as_mut_ptr());
            let output = |name| Output::bind(library, name);
            Ok(Self {
                path: path.into(),
                compiler: Compiler {
                    version: Version(major as u32, minor as u32),
                    archs: archs.into_iter().map(|arch| Arch(arch as u32)).collect(),
                },
                create: *library.get(b"nvrtcCreateProgram")?,
                compile: *library.get(b"nvrtcCompileProgram")?,
                destroy: *library.get(b"nvrtcDestroyProgram")?,
                describe: *library.get(b"nvrtcGetErrorString")?,
                log: output("nvrtcGetProgramLog")?,
                cubin: output("nvrtcGetCUBIN")?,
                ptx: output("nvrtcGetPTX")?,
                ltoir: output("nvrtcGetLTOIR").ok(),
            })
        }
    }

    /// The library file, with links resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its CUDA version.
    pub fn version(&self) -> Version {
        self.compiler.version
    }

    /// The architectures it makes cubins for, oldest first.
    pub fn archs(&self) -> &[Arch] {
        &self.compiler.archs
    }

    /// Changes with all that decides [`Nvrtc::compile`]: the source's cache key, and the compiler's version and file.
    /// `None` if that file is gone.
    pub fn fingerprint(&self, source: &Source, arch: Arch) -> Option<String> {
        let file = fs::metadata(self.path()).ok()?;
        let compiler = format!("{:?}", (self.version(), self.path(), file.len(), file.mtime(), file.mtime_nsec()));
        Some(source::hex(&source::digest([compiler.as_bytes(), &source.fingerprint(arch)])))
    }

    /// Compiles `source` to a cubin for `arch`. Needs no GPU or driver, and bypasses the cache.
    pub fn compile(&self, source: &Source, arch: Arch) -> Result<Compiled> {
        self.compile_for(source, arch, Target::Cubin(arch))
    }

    /// Compiles the source path of `source_arch` for `target`.
    pub fn compile_for(&self, source: &Source, source_arch: Arch, target: Target) -> Result<Compiled> {
        let output = if matches!(target, Target::Cubin(_)) { self.cubin } else { self.ptx };
        on_large_stack(|| self.compile_here(source, source_arch, target, &[], output))
    }

    /// Compiles to LTO-IR, in which device functions may be left for a linker to supply.
    pub(crate) fn compile_to_link(&self, source: &Source, source_arch: Arch, target: Target) -> Result<Compiled> {
        let lacking = || Error::BadNvrtc { path: self.path.clone(), reason: "it makes no LTO-IR".into() };
        let output = self.ltoir.ok_or_else(lacking)?;
        on_large_stack(|| self.compile_here(source, source_arch, target, &LTO_OPTIONS, output))
    }

    fn compile_here(
        &self,
        source: &Source,
        source_arch: Arch,
        target: Target,
        more_options: &[&str],
        output: Output,
    ) -> Result<Compiled> {
        let arch = format!("-arch={target}");
        let start = Instant::now();
        let Run { status, log, output: image } =
            self.run(source, source_arch, &[&[arch.as_str()], more_options].concat(), output)?;
        if status == 0 && !image.is_empty() {
            let (usage, took) = (Usage::parse(&log), start.elapsed());
            tracing::info!(kernel = source.name, %target, nvrtc = %self.version(), ?took, ?usage, "compiled");
            return Ok(Compiled { image, usage, log });
        }
        let first_error = match log::first_error(&log) {
            Some(error) if log::ptx_error(&error).is_some() => self.trace(source, source_arch, target).unwrap_or(error),
            Some(error) => error,
            // SAFETY: every status has a static description.
            None => unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy().into_owned(),
        };
        Err(Error::Compile { kernel: source.name.clone(), nvrtc: self.version(), target, first_error, log })
    }

    /// The assembler points at a line of PTX. Compiling again with line tables finds the source line behind it.
    fn trace(&self, source: &Source, source_arch: Arch, target: Target) -> Option<String> {
        let run = |arch: &str| self.run(source, source_arch, &[&format!("-arch={arch}"), "-lineinfo"], self.ptx).ok();
        let error = log::first_error(&run(&target.to_string())?.log)?;
        let ptx = run(&target.to_string().replace("sm_", "compute_"))?.output;
        log::trace_to_source(&error, &String::from_utf8_lossy(&ptx), source)
    }

    fn run(&self, source: &Source, source_arch: Arch, more_options: &[&str], output: Output) -> Result<Run> {
        let common = source::options(source_arch);
        let mut options: Vec<_> = common.iter().map(String::as_str).chain(more_options.iter().copied()).collect();
        if self.version() >= Version(12, 9) {
            // NVRTC's own cache initialises the driver, and its hits come without the assembler's log.
            options.push("--no-cache");
        }
        let options = CStrings::new(options)?;
        let unit = CStrings::new([source.text.as_str(), &source.file_name()])?;
        let headers = source.includes();
        let texts = CStrings::new(headers.iter().map(|header| header.text))?;
        let names = CStrings::new(headers.iter().map(|header| header.name))?;

        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, which is destroyed once, after its last use.
        let (status, log, output) = unsafe {
            let [text, name] = [unit.pointers[0], unit.pointers[1]];
            match (self.create)(&mut program, text, name, texts.len(), texts.pointers.as_ptr(), names.pointers.as_ptr())
            {
                0 => {
                    let status = (self.compile)(program, options.len(), options.pointers.as_ptr());
                    let outputs = (status, self.log.fetch(program), output.fetch(program));
                    (self.destroy)(&mut program);
                    outputs
                }
                status => (status, Vec::new(), Vec::new()),
            }
        };
        // The log has a NUL at its end, and another where the assembler's errors begin.
        Ok(Run { status, log: String::from_utf8_lossy(&log).replace('\0', ""), output })
    }
}

/// What one call of the compiler left.
struct Run {
    status: c_int,
    log: String,
    output: Vec<u8>,
}
