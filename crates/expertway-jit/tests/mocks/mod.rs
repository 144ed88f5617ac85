//! A machine made of mock libraries, on which a test runs programs.
//!
//! The driver and the environment are fixed for the life of a process, so each scenario gets its own.

#![allow(dead_code, reason = "each test binary uses its own part")]

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use tempfile::TempDir;

/// A home folder with a mock driver in it, and whichever compilers the test installs.
pub struct Machine {
    home: TempDir,
}

impl Machine {
    pub fn without_driver() -> Self {
        let machine = Self { home: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap() };
        // An empty file ends the loader's search, which hides a real driver.
        fs::create_dir(machine.path("driver")).unwrap();
        fs::write(machine.path("driver/libcuda.so.1"), "").unwrap();
        machine
    }

    pub fn with_driver(flags: &[&str]) -> Self {
        let machine = Self::without_driver();
        build(concat!(include_str!("cuda.c"), include_str!("sharing.c")), flags, &machine.path("driver/libcuda.so.1"));
        machine
    }

    /// A driver, and NVRTC 12.4 as a wheel in the active virtual environment.
    pub fn usual() -> Self {
        let machine = Self::with_driver(&[]);
        machine.install_nvrtc(WHEEL, 12, 4);
        machine
    }

    /// The usual machine, with NVML and NCCL too.
    pub fn in_cluster() -> Self {
        let machine = Self::usual();
        build(include_str!("nvml.c"), &[], &machine.path("driver/libnvidia-ml.so.1"));
        build(include_str!("nccl.c"), &[], &machine.path(WHEEL).join("libnccl.so.2"));
        machine
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.home.path().join(relative)
    }

    pub fn install_nvrtc(&self, folder: &str, major: u32, minor: u32) -> PathBuf {
        let library = self.path(folder).join(format!("libnvrtc.so.{major}"));
        build(include_str!("nvrtc.c"), &[&format!("-DMAJOR={major}"), &format!("-DMINOR={minor}")], &library);
        build("int builtins;", &[], &library.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
        library
    }

    pub fn install_nvjitlink(&self, folder: &str, major: u32, minor: u32) -> PathBuf {
        let library = self.path(folder).join(format!("libnvJitLink.so.{major}"));
        build(include_str!("nvjitlink.c"), &[&format!("-DMAJOR={major}"), &format!("-DMINOR={minor}")], &library);
        library
    }

    /// NVSHMEM 3.`minor`.1, with LTO-IR for `archs` that nvJitLink 13.5 or later can read.
    pub fn install_nvshmem(&self, folder: &str, minor: u32, archs: &[u32]) -> PathBuf {
        let (library, flag) = (self.path(folder).join("libnvshmem_host.so.3"), format!("-DMINOR={minor}"));
        build(include_str!("nvshmem.c"), &[&flag, "-Wl,-rpath,$ORIGIN"], &library);
        let plugin =
            "int plugin_minor() { return MINOR; } int nvshmemi_bootstrap_plugin_init() { return plugin_minor(); }";
        build(plugin, &[&flag], &library.with_file_name("nvshmem_bootstrap_uid.so.3"));
        for arch in archs {
            let ltoir = library.with_file_name(format!("libnvshmem_device_sm_{arch}.ltoir"));
            fs::write(ltoir, format!("1305 for sm_{arch}")).unwrap();
        }
        library
    }

    /// PyTorch's NVRTC, nvJitLink and NVSHMEM in the virtual environment, and the newer ones in the folder `apart`.
    pub fn install_nvshmem_apart(&self) {
        self.install_nvrtc(WHEEL, 13, 0);
        self.install_nvjitlink(WHEEL, 13, 0);
        self.install_nvshmem(WHEEL, 4, &[]);
        self.install_nvjitlink(APART, 13, 5);
        self.install_nvshmem(APART, 9, &[75, 80, 89, 90, 100, 107, 120]);
    }

    /// The variables that give a program a faulty file system.
    pub fn file_system(&self, fault: &str) -> [(&'static str, PathBuf); 2] {
        build(include_str!("file_system.c"), &[], &self.path("file_system.so"));
        [("LD_PRELOAD", self.path("file_system.so")), ("MOCK_FILE_SYSTEM", fault.into())]
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.home.path()).env_clear().env("HOME", self.home.path());
        for (name, relative) in
            [("LD_LIBRARY_PATH", "driver"), ("VIRTUAL_ENV", "venv"), ("MOCK_TRACE", "trace"), ("PATH", "bin")]
        {
            command.env(name, self.path(relative));
        }
        command
    }

    /// The calling test again, in a process where [`role`] is `role`.
    pub fn this_test(&self, role: &str) -> Command {
        let mut command = self.command(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env("TEST_ROLE", role);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// What the mocks were asked to do, for the lines that start with `verb`.
    pub fn trace(&self, verb: &str) -> Vec<String> {
        let trace = fs::read_to_string(self.path("trace")).unwrap_or_default();
        trace.lines().filter_map(|line| Some(line.strip_prefix(verb)?.trim().to_owned())).collect()
    }

    pub fn clear_trace(&self) {
        fs::write(self.path("trace"), "").unwrap();
    }
}

pub const WHEEL: &str = "venv/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib";
/// Where `pip install --target apart` puts libraries.
pub const APART: &str = "apart/nvidia/cu13/lib";

/// `None` in the test itself.
pub fn role() -> Option<String> {
    env::var("TEST_ROLE").ok()
}

/// Runs a command from [`Machine::this_test`], which must pass, and returns what it printed.
#[track_caller]
pub fn pass(command: &mut Command) -> String {
    passed(command.output().unwrap())
}

#[track_caller]
pub fn passed(output: std::process::Output) -> String {
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    printed
}

pub fn build(c_source: &str, flags: &[&str], library: &Path) {
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    let soname = format!("-Wl,-soname,{}", library.file_name().unwrap().to_str().unwrap());
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &soname, "-xc", "-", "-ldl", "-o"]).arg(library).args(flags);
    let mut cc = cc.stdin(Stdio::piped()).spawn().unwrap();
    cc.stdin.take().unwrap().write_all(c_source.as_bytes()).unwrap();
    assert!(cc.wait().unwrap().success());
}
