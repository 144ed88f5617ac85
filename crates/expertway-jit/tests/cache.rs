//! The kernel cache under crowds, kills and faulty file systems, with a mock compiler that counts its work.

mod mocks;

use std::{fs, path::PathBuf, thread, time::Duration};

use expertway_jit::*;
use mocks::{Machine, WHEEL, pass, passed, role};

const KERNELS: usize = 4;

fn sources() -> Vec<Source> {
    (0..KERNELS).map(|index| Source { name: format!("k{index}"), text: String::new(), headers: &[] }).collect()
}

/// Plays the role, if this process has one.
fn played_a_role() -> bool {
    match role().as_deref() {
        None => return false,
        Some("fill") => {
            let (nvrtc, target) = Nvrtc::find(Arch(90), None).unwrap();
            let filled = Cache::from_env().fill(&sources(), Arch(90), nvrtc, target);
            println!("filled: {:?}", filled.map_err(|error| error.to_string()));
        }
        Some(role) => {
            tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::DEBUG).init();
            for ordinal in 0..Gpu::count().unwrap() {
                let kernels = Gpu::primary(ordinal).unwrap().load(&[sources(), sources()].concat()).unwrap();
                assert!(
                    kernels.iter().zip(sources().iter().cycle()).all(|(kernel, source)| kernel.name() == source.name)
                );
            }
            let opened_nvrtc = fs::read_to_string("/proc/self/maps").unwrap().contains("libnvrtc");
            assert_eq!(opened_nvrtc, role != "load without NVRTC");
        }
    }
    true
}

fn files(machine: &Machine, extension: &str) -> Vec<PathBuf> {
    let children = |folder| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let files = children(machine.path(".cache/expertway/kernels")).flat_map(children);
    files.filter(|file| file.extension().is_some_and(|found| found == extension)).collect()
}

#[track_caller]
fn assert_loaded(machine: &Machine, nvrtc: &str, times: usize) {
    let mut loaded = machine.trace("load");
    loaded.sort();
    let want = (0..KERNELS).flat_map(|index| vec![format!("k{index}.cu EW_ARCH=90 sm_90a by {nvrtc}"); times]);
    assert_eq!(loaded, want.collect::<Vec<_>>());
    machine.clear_trace();
}

/// Every kernel loads from the cache alone, and nothing else is in it.
#[track_caller]
fn assert_sound(machine: &Machine) {
    machine.clear_trace();
    pass(&mut machine.this_test("load without NVRTC"));
    assert_loaded(machine, "12.4", 1);
    assert_eq!(["bin", "log", "cu", "partial"].map(|kind| files(machine, kind).len()), [KERNELS, KERNELS, KERNELS, 0]);
}

#[test]
fn each_compile_and_cache_hit_is_a_tracing_event() {
    if played_a_role() {
        return;
    }
    let machine = Machine::usual();
    for (role, want) in [("load", [KERNELS, 0]), ("load without NVRTC", [0, KERNELS])] {
        let printed = pass(&mut machine.this_test(role));
        assert_eq!(["compiled kernel=", "cache hit kernel="].map(|event| printed.matches(event).count()), want);
    }
}

#[test]
fn sixteen_processes_on_an_empty_cache_compile_each_kernel_once() {
    if played_a_role() {
        return;
    }
    let machine = Machine::usual();
    // A process that starts late finds a full cache, so each names its compiler to be sure of opening it.
    let nvrtc = machine.path(WHEEL).join("libnvrtc.so.12");
    let start = || machine.this_test("load").env("MOCK_COMPILE_MS", "100").env("EXPERTWAY_NVRTC", &nvrtc).spawn();
    for process in [(); 16].map(|()| start().unwrap()) {
        passed(process.wait_with_output().unwrap());
    }
    assert_eq!(machine.trace("compile").len(), KERNELS);
    assert_loaded(&machine, "12.4", 16);
    assert_sound(&machine);
}

#[test]
fn a_process_killed_while_compiling_or_writing_leaves_nothing_in_the_way() {
    if played_a_role() {
        return;
    }
    let machine = Machine::usual();
    let mut victim = machine.this_test("load").env("MOCK_COMPILE_MS", "60000").spawn().unwrap();
    while machine.trace("compile").is_empty() && victim.try_wait().unwrap().is_none() {
        thread::sleep(Duration::from_millis(5));
    }
    let is_locked = |source: &PathBuf| fs::File::open(source.join("lock")).is_ok_and(|lock| lock.try_lock().is_err());
    let locked = || {
        let sources = fs::read_dir(machine.path(".cache/expertway/kernels")).unwrap();
        sources.map(|entry| entry.unwrap().path()).filter(is_locked).count()
    };
    let locked_while_alive = locked();
    victim.kill().unwrap();
    victim.wait().unwrap();
    assert!(locked_while_alive > 0 && locked() == 0);

    let writer = machine.this_test("load").envs(machine.file_system("killed-before-rename")).output().unwrap();
    assert!(writer.status.code() == Some(9) && !files(&machine, "partial").is_empty());
    pass(&mut machine.this_test("load"));
    assert_sound(&machine);
}

#[test]
fn empty_and_cut_off_entries_are_compiled_again() {
    if played_a_role() {
        return;
    }
    let machine = Machine::usual();
    pass(&mut machine.this_test("load"));
    for (entry, length) in files(&machine, "bin").iter().zip([0, 40]) {
        fs::OpenOptions::new().write(true).open(entry).unwrap().set_len(length).unwrap();
    }
    machine.clear_trace();
    pass(&mut machine.this_test("load"));
    assert_eq!(machine.trace("compile").len(), 2);
    assert_loaded(&machine, "12.4", 1);
    assert_sound(&machine);
}

#[test]
fn with_a_read_only_home_kernels_are_kept_in_memory() {
    if played_a_role() {
        return;
    }
    let machine = Machine::usual();
    let read_only = machine.file_system("read-only");
    pass(machine.this_test("load").envs(read_only.clone()).env("MOCK_GPUS", "90,90"));
    assert!(machine.trace("compile").len() == KERNELS && !machine.path(".cache").exists());
    assert_loaded(&machine, "12.4", 2);
    let printed = pass(machine.this_test("fill").envs(read_only));
    assert!(printed.contains("could not fill the kernel cache") && printed.contains("Read-only"), "{printed}");
}

#[test]
fn a_shared_file_system_may_lose_renames_replies_and_locks() {
    if played_a_role() {
        return;
    }
    for (fault, stored) in [("rename-lost", 0), ("reply-lost", KERNELS), ("no-locks", KERNELS)] {
        let machine = Machine::usual();
        pass(machine.this_test("load").envs(machine.file_system(fault)));
        assert_loaded(&machine, "12.4", 1);
        assert_eq!(files(&machine, "bin").len(), stored, "{fault}");
        if stored == 0 {
            let printed = pass(machine.this_test("fill").envs(machine.file_system(fault)));
            assert!(printed.contains("4 kernels could not be stored"), "{printed}");
            pass(&mut machine.this_test("load"));
        }
        assert_sound(&machine);
    }
}

#[test]
fn a_cache_filled_with_no_gpu_runs_with_no_compiler() {
    if played_a_role() {
        return;
    }
    let builder = Machine::without_driver();
    builder.install_nvrtc(WHEEL, 12, 4);
    for want in ["filled: Ok(4)", "filled: Ok(0)"] {
        assert!(pass(builder.this_test("fill").env("EXPERTWAY_CACHE", "image")).contains(want));
    }
    let server = Machine::with_driver(&[]);
    fs::create_dir(server.path(".cache")).unwrap();
    fs::rename(builder.path("image"), server.path(".cache/expertway")).unwrap();
    assert_sound(&server);
}

#[test]
fn cached_code_is_passed_over_if_the_driver_or_the_user_needs_another_compiler() {
    if played_a_role() {
        return;
    }
    let machine = Machine::usual();
    let [newer, older] = [(13, 0), (12, 1)].map(|(major, minor)| machine.install_nvrtc("elsewhere", major, minor));
    pass(machine.this_test("load").env("EXPERTWAY_NVRTC", newer));
    assert_loaded(&machine, "13.0", 1);
    pass(machine.this_test("load").env("MOCK_DRIVER", "12040"));
    assert_loaded(&machine, "12.4", 1);
    pass(machine.this_test("load").env("EXPERTWAY_NVRTC", older));
    assert_loaded(&machine, "12.1", 1);
    pass(&mut machine.this_test("load without NVRTC"));
    assert_loaded(&machine, "13.0", 1);
}
