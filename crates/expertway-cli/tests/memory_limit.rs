//! Under a limit on memory a command succeeds, or says what it lacks. It never aborts, panics or hangs.

use std::{fs, process::Command};

/// The MiB that any timing takes, to flush the caches.
fn flush() -> usize {
    let l3 = fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").unwrap_or_default();
    (l3.trim().trim_end_matches('K').parse::<usize>().unwrap_or(0) >> 9).max(256)
}

/// The error, if there is one. `limit` is the option of `ulimit`.
fn error_under(limit: &str, mebibytes: usize, threads: usize, args: &str) -> Option<String> {
    let script = format!("ulimit {limit} {} && exec timeout 60 \"$0\" {args}", mebibytes << 10);
    let mut command = Command::new("sh");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_expertway")]).env("RAYON_NUM_THREADS", threads.to_string());
    let output = command.output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    let is_explained = error.starts_with("error: ") && error.contains(&format!("MB is free under `ulimit {limit}`"));
    let status = output.status;
    assert!(status.success() || (status.code() == Some(1) && is_explained), "{script}: {status}, {error}");
    (!status.success()).then_some(error)
}

#[test]
fn sizes_beyond_the_limit_are_refused() {
    for args in [
        "bench --exchange --tokens 1048576 --device cpu",
        "bench --exchange --tokens 65536 --ranks 72 --model 8x8x2048x32 --device cpu",
        "bench --tokens 1048576 --model 1024x8x2x1 --device cpu",
        "bench --tokens 1048576 --model 64x8x32x32 --device cpu",
        "bench --tokens 1 --model 65536x65536x2048x1 --device cpu",
        "run --tokens 1048576 --device cpu",
        "run --tokens 1048576 --ranks 2 --device cpu",
    ] {
        assert!(error_under("-v", flush() + 640, 2, args).is_some_and(|error| !error.contains("flush")), "{args}");
    }
    for limit in ["-v", "-d"] {
        assert!(error_under(limit, 200, 2, "bench --exchange --tokens 1048576 --plan").is_some());
    }
}

#[test]
fn threads_beyond_the_limit_are_refused() {
    assert!(error_under("-v", 200, 1024, "run --device cpu").unwrap().contains("RAYON_NUM_THREADS"));
    assert!(error_under("-v", 200, 2, "bench --exchange --ranks 72 --model 8x8x72x1 --device cpu").is_some());
}

#[test]
fn every_limit_is_refused_until_one_is_enough() {
    for args in [
        "bench --tokens 8192 --model 512x8x4x2 --device cpu",
        "bench --exchange --tokens 256 --ranks 3 --model 1024x8x4x2 --device cpu",
        "run --tokens 1 --ranks 2 --device cpu",
    ] {
        let limits = [32, 64, 128].into_iter().chain((flush() + 128..flush() + 640).step_by(32));
        let refused = limits.take_while(|&mebibytes| error_under("-v", mebibytes, 8, args).is_some()).count();
        assert!((4..19).contains(&refused), "{args}: {refused} limits were refused");
    }
}
