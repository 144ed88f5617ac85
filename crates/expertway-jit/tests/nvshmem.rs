//! Finding, linking to and starting NVSHMEM, among mock copies of it and of its compilers.

mod mocks;

use std::process::Command;
use std::{fs, thread};

use expertway_jit::*;
use mocks::{APART, Machine, WHEEL, pass, passed, role};

const PIP_LINE: &str = "pip install --no-deps --target $HOME/expertway-nvshmem nvidia-nvshmem-cu13==3.9.1";

fn source() -> Source {
    Source { name: "put".into(), text: "put".into(), headers: &[] }
}

/// Does what a rank does, and prints how that ended.
fn be_a_rank() {
    // The checkout's own `.venv` is then not searched.
    add_search_roots([std::path::absolute("venv/lib/python3.11/site-packages").unwrap()]);
    let run = || {
        let (nvshmem, gpu) = (Nvshmem::get()?, Gpu::primary(0)?);
        nvshmem.prepare(&gpu, &source())?;
        let id = nvshmem.new_id()?;
        let heap_bytes = if role().unwrap() == "greedy" { 1 << 50 } else { 64 };
        let job = thread::spawn(move || nvshmem.start(&gpu, id, 1, 3, heap_bytes)).join().unwrap()?;
        assert_ne!(job.heap(), 0);
        job.load(&source())?;
        job.load(&source()).map(|_| nvshmem.version())
    };
    let before = Vec::from_iter(std::env::vars_os());
    println!("outcome: {}", run().unwrap_or_else(|error| error.to_string()));
    assert_eq!(Vec::from_iter(std::env::vars_os()), before);
}

fn machine() -> Machine {
    let machine = Machine::with_driver(&[]);
    machine.install_nvshmem_apart();
    machine
}

fn rank(machine: &Machine) -> Command {
    let mut command = machine.this_test("rank");
    command.env("EXPERTWAY_NVSHMEM", machine.path("apart"));
    command
}

#[track_caller]
fn assert_says(command: &mut Command, wanted: &[&str]) {
    let printed = pass(command);
    assert!(wanted.iter().all(|words| printed.contains(words)), "{printed}");
}

#[test]
fn a_rank_links_starts_and_loads_once() {
    if role().is_some() {
        return be_a_rank();
    }
    let machine = machine();
    assert_says(&mut rank(&machine), &["outcome: 3.9.1"]);
    let image = "put.cu EW_ARCH=90 sm_90a by 13.0 + 1305 for sm_90 + nvJitLink 13.5";
    assert_eq!([machine.trace("link"), machine.trace("load")], [[image]; 2]);
    assert_eq!(machine.trace("module").len(), 1);
    // The values of the initialisers in 3.9.1's headers.
    assert_eq!(machine.trace("id"), ["version 10080, host 3.9, plugin 3.9"]);
    assert_eq!(machine.trace("init"), ["job as 1 of 3, flags 8, versions 20090 20080 10018, device -1, plugin 3.9"]);
}

#[test]
fn ibgda_is_on_and_collectives_are_off_unless_the_user_has_chosen() {
    if role().is_some() {
        return be_a_rank();
    }
    let machine = machine();
    for (name, value, options) in [
        ("NVSHMEM_DEBUG", "INFO", "1 1 1"),
        ("NVSHMEM_IB_ENABLE_IBGDA", "0", "0 1 1"),
        ("NVSHMEM_REMOTE_TRANSPORT", "libfabric", "- 1 1"),
        ("NVSHMEM_DISABLE_NVLS", "0", "1 1 0"),
    ] {
        machine.clear_trace();
        assert_says(rank(&machine).env(name, value), &["outcome: 3.9.1"]);
        assert_eq!(machine.trace("options"), [options; 2], "{name}");
    }
}

#[test]
fn a_cached_image_needs_no_compiler_and_serves_only_its_own_device_library() {
    if role().is_some() {
        return be_a_rank();
    }
    let machine = machine();
    let ranks = [(); 3].map(|()| rank(&machine).env("MOCK_COMPILE_MS", "200").spawn().unwrap());
    for rank in ranks {
        passed(rank.wait_with_output().unwrap());
    }
    assert_eq!((machine.trace("link").len(), machine.trace("load").len()), (1, 3));

    fs::remove_dir_all(machine.path("venv")).unwrap();
    fs::remove_file(machine.path(APART).join("libnvJitLink.so.13")).unwrap();
    fs::rename(machine.path(APART), machine.path("apart/lib")).unwrap();
    assert_says(&mut rank(&machine), &["outcome: 3.9.1"]);
    fs::write(machine.path("apart/lib/libnvshmem_device_sm_90.ltoir"), "1305 rebuilt").unwrap();
    assert_says(&mut rank(&machine), &["needs an nvJitLink that links", "holds no libnvJitLink.so", PIP_LINE]);
}

#[test]
fn each_gpu_gets_the_device_library_that_suits_it() {
    if role().is_some() {
        return be_a_rank();
    }
    let machine = machine();
    for (gpu, library) in [(75, 75), (86, 80), (89, 89), (103, 100), (121, 120)] {
        machine.clear_trace();
        assert_says(rank(&machine).env("MOCK_GPUS", gpu.to_string()), &["outcome: 3.9.1"]);
        assert!(machine.trace("link")[0].contains(&format!("1305 for sm_{library} ")), "sm_{gpu}");
    }
    fs::remove_file(machine.path(APART).join("libnvshmem_device_sm_80.ltoir")).unwrap();
    assert_says(rank(&machine).env("MOCK_GPUS", "86"), &["LTO-IR for sm_86", "for sm_75, sm_89, sm_90,"]);
}

#[test]
fn what_is_missing_or_unsuitable_is_named_with_what_to_install() {
    if role().is_some() {
        return be_a_rank();
    }
    let machine = machine();
    let no_ltoir = "libnvshmem_host.so.3: no LTO-IR";
    assert_says(rank(&machine).env_remove("EXPERTWAY_NVSHMEM"), &[no_ltoir, PIP_LINE, "export EXPERTWAY_NVSHMEM="]);
    assert_says(rank(&machine).env("EXPERTWAY_NVSHMEM", "absent"), &["is absent, which holds no libnvshmem_host.so"]);
    machine.install_nvshmem("old/lib", 8, &[90]);
    assert_says(rank(&machine).env("EXPERTWAY_NVSHMEM", "old"), &["it is 3.8.1", no_ltoir, PIP_LINE]);
    let old_driver = ["a CUDA 12.8 driver cannot run CUDA 13 cubins", "nvidia-nvshmem-cu12==3.9.1"];
    assert_says(rank(&machine).env("MOCK_DRIVER", "12080"), &old_driver);

    let ltoir = machine.path(APART).join("libnvshmem_device_sm_90.ltoir");
    fs::write(ltoir, "1305 damaged").unwrap();
    assert_says(&mut rank(&machine), &["could not link `put` to NVSHMEM for sm_90a: error: undefined reference"]);
    let linker = machine.install_nvjitlink(APART, 13, 4);
    let too_old = format!("{}: it is 13.4, and cannot read that file: may need newer", linker.display());
    assert_says(&mut rank(&machine), &[&too_old, "it is 13.0, and cannot read", PIP_LINE]);
    machine.install_nvjitlink(APART, 13, 5);
    machine.install_nvrtc(WHEEL, 13, 6);
    let pinned = machine.path(WHEEL).join("libnvrtc.so.13");
    assert_says(rank(&machine).env("EXPERTWAY_NVRTC", pinned), &["no NVRTC from 13.0 to 13.5 compiles for sm_90"]);
    fs::remove_file(machine.path(APART).join("nvshmem_bootstrap_uid.so.3")).unwrap();
    assert_says(&mut rank(&machine), &["nvshmem_bootstrap_uid.so.3 is not beside it", PIP_LINE]);
}

#[test]
fn an_older_copy_in_the_process_is_never_called() {
    if role().is_some() {
        return be_a_rank();
    }
    let machine = machine();
    let older = |name: &str| machine.path(WHEEL).join(name).display().to_string();
    let libraries = ["libnvshmem_host.so.3", "libnvJitLink.so.13", "nvshmem_bootstrap_uid.so.3"].map(older);
    let loader_path = format!("{}:{}", machine.path("driver").display(), machine.path(WHEEL).display());
    for (variable, value) in [("LD_PRELOAD", libraries.join(":")), ("LD_LIBRARY_PATH", loader_path)] {
        machine.clear_trace();
        assert_says(rank(&machine).env(variable, value), &["outcome: 3.9.1"]);
        assert_eq!(machine.trace("id"), ["version 10080, host 3.9, plugin 3.9"], "{variable}");
        assert!(machine.trace("init")[0].ends_with("plugin 3.9"), "{variable}");
    }

    let allocator = machine.path("allocator.so");
    let malloc = "void* __libc_malloc(unsigned long); void* malloc(unsigned long n) { return __libc_malloc(n); }";
    mocks::build(malloc, &[], &allocator);
    let preload = |library: &str| format!("{}:{library}", allocator.display());
    assert_says(rank(&machine).env("LD_PRELOAD", preload(&libraries[0])), &["a replacement for malloc"]);
    let ours = machine.path(APART).join("libnvshmem_host.so.3");
    for library in ["", ours.to_str().unwrap()] {
        assert_says(rank(&machine).env("LD_PRELOAD", preload(library)), &["outcome: 3.9.1"]);
    }
}

#[test]
fn a_start_that_fails_is_an_error() {
    if role().is_some() {
        return be_a_rank();
    }
    let machine = machine();
    assert_says(rank(&machine).env("MOCK_NVSHMEM_STATUS", "1"), &["as PE 1 of 3: the PEs met, but"]);
    assert_says(rank(&machine).env("MOCK_NVSHMEM_STARTED", "1"), &["another library in this process has started"]);
    assert_says(rank(&machine).env("TEST_ROLE", "greedy"), &["no room for 1125899906842624 bytes"]);
}

#[test]
fn bad_arguments_do_not_use_up_the_one_start() -> Result<()> {
    if role().is_none() {
        pass(&mut rank(&machine()));
        return Ok(());
    }
    let (nvshmem, gpu) = (Nvshmem::get()?, Gpu::primary(0)?);
    let id = nvshmem.new_id()?;
    let refusal = |pe, pes, bytes| nvshmem.start(&gpu, id, pe, pes, bytes).unwrap_err().to_string();
    assert_eq!(refusal(2, 2, 64), "`pe` is 2, but must be below `pes`, which is 2");
    assert_eq!(refusal(0, 1 << 31, 64), "`pes` is 2147483648, but must be below 2^31");
    assert_eq!(refusal(0, 1, 0), "`heap_bytes` is 0, but must be positive");
    let job = nvshmem.start(&gpu, id, 0, 1, 64)?;
    assert!(refusal(0, 1, 64).contains("only once") && nvshmem.new_id().is_err());
    thread::scope(|scope| scope.spawn(|| job.load(&source())).join().unwrap()).map(drop)
}
