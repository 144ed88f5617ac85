//! How `run` and `bench` choose a device and use a GPU, against a mock driver that runs no kernel.

#[path = "../../expertway-jit/tests/mocks/mod.rs"]
mod mocks;

use std::{collections::BTreeSet, fs, process::Stdio, thread, time::Duration};

use mocks::Machine;
use serde_json::Value;

fn expertway(machine: &Machine, args: &str, gpus: &str) -> (Option<i32>, Value) {
    let mut command = machine.command(env!("CARGO_BIN_EXE_expertway"));
    let output = command.args(args.split(' ')).arg("--json").env("MOCK_GPUS", gpus).output().unwrap();
    let report = serde_json::from_slice(&output.stdout);
    (output.status.code(), report.unwrap_or_else(|_| String::from_utf8_lossy(&output.stderr).into()))
}

#[test]
fn a_gpu_that_cannot_be_used_is_explained_and_the_cpu_takes_over() {
    let machine = Machine::usual();
    let (status, report) = expertway(&machine, "run --tokens 1", "70");
    assert_eq!((status, report["backend"].as_str()), (Some(0), Some("cpu")), "{report}");
    assert!(report["gpu_problem"].as_str().unwrap().contains("sm_70"), "{report}");

    let (status, error) = expertway(&machine, "run --device cuda", "70");
    assert!(status == Some(1) && error.as_str().unwrap().contains("sm_70"), "{error}");
}

#[test]
fn a_gpu_whose_kernels_write_nothing_fails_the_check() {
    let (status, report) = expertway(&Machine::usual(), "bench --model 64x32x4x2 --tokens 3", "70,90");
    assert_eq!((status, report["backend"].as_str()), (Some(1), Some("hopper")), "{report}");
    let point = &report["points"][0];
    assert!(point["check"]["matches"] == false && point["speed"].is_null(), "{report}");
}

#[test]
fn the_layer_runs_on_as_many_threads_as_are_reported() {
    let machine = Machine::without_driver();
    for threads in [1, 3] {
        let mut command = machine.command(env!("CARGO_BIN_EXE_expertway"));
        command.args(["bench", "--model", "256x128x8x2", "--tokens", "64,64,64,64"]).stdout(Stdio::piped());
        let mut child = command.env("RAYON_NUM_THREADS", threads.to_string()).spawn().unwrap();
        let mut names = BTreeSet::new();
        while child.try_wait().unwrap().is_none() {
            let tasks = fs::read_dir(format!("/proc/{}/task", child.id())).unwrap().flatten();
            names.extend(tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok()));
            thread::sleep(Duration::from_millis(1));
        }
        let printed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        assert!(printed.contains(&format!(", {threads} threads, ")), "{printed}");
        // The caller is one of the threads.
        assert_eq!(names.iter().filter(|name| name.starts_with("expertway-")).count(), threads - 1, "{names:?}");
    }
}
