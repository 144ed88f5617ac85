//! Finding NVRTC among mock copies in every place that it is looked for.

mod mocks;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use expertway_jit::*;
use mocks::{Machine, WHEEL, pass, role};

/// Prints each mock copy in order, then the choice. Copies that the real machine has are left out.
fn print_search() {
    let home = std::env::current_dir().unwrap();
    let list = || {
        let mocks = Nvrtc::candidates().filter(|found| found.path.canonicalize().unwrap().starts_with(&home));
        mocks.map(|found| format!("{} {}", found.origin, found.nvrtc.unwrap().version())).collect::<Vec<_>>()
    };
    let first = list();
    assert_eq!(first, list(), "opening a copy must not move it up the order");
    println!("found: {}.", first.join(", "));
}

#[track_caller]
fn assert_prints(command: &mut Command, want: &str) {
    let printed = pass(command);
    assert!(printed.contains(want), "{printed}");
}

#[test]
fn every_place_is_searched_in_order() {
    if let Some(role) = role() {
        if role == "python" {
            add_search_roots([std::path::absolute("site").unwrap()]);
        }
        return print_search();
    }
    let machine = Machine::usual();
    let preloaded = machine.install_nvrtc("torch/lib", 12, 1);
    // In the working directory, where it must never be opened.
    machine.install_nvrtc(".venv/lib/python3.12/site-packages/nvidia/cu13/lib", 13, 0);
    machine.install_nvrtc("site/nvidia/cu13/lib", 13, 1);
    let conda = machine.install_nvrtc("conda/lib", 12, 5);
    symlink(&conda, conda.with_file_name("libnvrtc.so")).unwrap();
    machine.install_nvrtc("toolkit/lib64", 12, 6);
    machine.install_nvrtc("driver", 12, 7);
    machine.install_nvrtc("user/nvidia/cuda_nvrtc/lib", 12, 8);
    fs::create_dir(machine.path("bin")).unwrap();
    fs::write(machine.path("bin/python3"), "#!/bin/sh\necho; echo \"$HOME/user\"").unwrap();
    fs::set_permissions(machine.path("bin/python3"), fs::Permissions::from_mode(0o755)).unwrap();
    let command = |role| {
        let mut command = machine.this_test(role);
        command.env("CONDA_PREFIX", machine.path("conda")).env("CUDA_HOME", machine.path("toolkit"));
        command.env("LD_PRELOAD", &preloaded);
        command
    };
    let rest = "conda 12.5, CUDA_HOME 12.6, system 12.7";
    let all = format!("found: this process 12.1, wheel 12.4, {rest}, python3's wheels 12.8.");
    assert_prints(&mut command("rust"), &all);
    let installed = machine.path("target/program");
    fs::create_dir(machine.path("target")).unwrap();
    let program = std::env::current_exe().unwrap();
    fs::copy(program, &installed).unwrap();
    let mut beside_venv = machine.command(installed);
    beside_venv.args(command("rust").get_args()).env("TEST_ROLE", "rust");
    assert_prints(&mut beside_venv, "found: wheel 12.4, wheel 13.0, system 12.7");
    assert_prints(&mut command("python"), &format!("found: this process 12.1, wheel 13.1, {rest}."));
    assert_prints(command("rust").env("EXPERTWAY_NVRTC", conda), "found: EXPERTWAY_NVRTC 12.5.");
}

#[test]
fn broken_and_unfit_copies_are_passed_over_or_explained() {
    if role().is_some() {
        return match Nvrtc::find(Arch(90), Some(Version(12, 2))) {
            Ok((nvrtc, target)) => println!("chose {} for {target}", nvrtc.version()),
            Err(error) => println!("{error}"),
        };
    }
    let machine = Machine::usual();
    let wheel = |name| WHEEL.replace("cuda_nvrtc", name);
    let too_new = machine.install_nvrtc(&wheel("a"), 13, 0);
    let too_old = machine.install_nvrtc(&wheel("b"), 11, 8);
    let [cut_off, incomplete] = ["c1", "c2"].map(|name| machine.install_nvrtc(&wheel(name), 12, 1));
    fs::write(&cut_off, "\x7fELF").unwrap();
    fs::remove_file(incomplete.with_file_name("libnvrtc-builtins.so.12.1")).unwrap();
    assert_prints(&mut machine.this_test("user"), "chose 12.4 for sm_90a");
    for (pinned, why) in [
        (too_new, "a CUDA 12.2 driver cannot run CUDA 13 cubins"),
        (too_old, "the kernels need NVRTC 12.1 or later"),
        (cut_off, "file too short"),
        (incomplete, "libnvrtc-builtins.so.12.1 is not beside it"),
        (machine.path("driver/libcuda.so.1"), "undefined symbol: nvrtcVersion"),
        (machine.path("driver"), "name the library file, such as libnvrtc.so.12"),
        (machine.path("absent"), "No such file or directory (os error 2)"),
    ] {
        let remedy =
            "correct EXPERTWAY_NVRTC, or unset it and install one with: pip install \"nvidia-cuda-nvrtc-cu12>=12.1\"";
        assert_prints(machine.this_test("user").env("EXPERTWAY_NVRTC", pinned), &format!("{why}); {remedy}"));
    }
}
