//! What belongs to a whole process: its instruction set and its threads.

use std::{env, io::Write, process::Command, thread};

use expertway::internal::{cpu_isa, set_cpu_threads};
use expertway::{DType, Device};

use crate::array::Array;
use crate::experts::Case;

/// Runs this program with `EXPERTWAY_CPU` set, and returns whether it passed and what it printed.
fn run_tests(isa: &str, arguments: &[&str]) -> (bool, String) {
    let output = Command::new(env::current_exe().unwrap()).env("EXPERTWAY_CPU", isa).args(arguments).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success(), format!("{printed}{}", output.status))
}

#[test]
fn every_other_instruction_set_passes_too() {
    // Each set needs all that come after it.
    let names = ["amx", "avx512", "avx2", "plain"];
    let best = names.iter().position(|&name| name == cpu_isa()).unwrap();
    for (index, name) in names.into_iter().enumerate() {
        let outcome = if index < best {
            "SKIPPED, not available".to_owned()
        } else if index == best {
            "used by the other tests".to_owned()
        } else {
            let (passed, printed) = run_tests(name, &["--skip", "process::", "--skip", "route::"]);
            assert!(passed, "on {name}:\n{printed}");
            printed.lines().find(|line| line.starts_with("test result")).unwrap().to_owned()
        };
        // Unlike `eprintln!`, this is not captured.
        writeln!(std::io::stderr(), "instruction set {name}: {outcome}").unwrap();
    }
}

#[test]
fn the_variable_is_obeyed_or_refused() {
    let Ok(wanted) = env::var("EXPERTWAY_CPU") else {
        for name in ["plain", "avx2", "avx512", "amx", "sse9"] {
            let (passed, printed) = run_tests(name, &["--exact", "process::the_variable_is_obeyed_or_refused"]);
            assert!(passed && printed.contains("1 passed"), "{printed}");
        }
        return;
    };
    let layer = Case::new(DType::F32, [1, 8, 8, 1, 1]).build();
    let (mut out, mut scratch) = (Array::dense(DType::F32, &[1, 8]), Array::scratch(layer.scratch_bytes()));
    match layer.call().run(&Device::cpu(), out.tensor_mut(), scratch.tensor_mut()) {
        Ok(()) => assert_eq!(cpu_isa(), wanted),
        Err(error) => {
            let message = error.to_string();
            let (complaint, available) = message.split_once(": ").unwrap();
            assert!(complaint.starts_with(&format!("EXPERTWAY_CPU is {wanted:?}")), "{message}");
            assert!(available.ends_with("plain") && !available.contains(&wanted), "{message}");
        }
    }
}

fn threaded_case() -> Case {
    Case::new(DType::BF16, [24, 128, 64, 3, 4])
}

#[test]
fn a_forked_child_starts_its_own_threads() {
    set_cpu_threads(3);
    let layer = threaded_case().build();
    let want = layer.run();
    // SAFETY: the child only runs the layer and exits, or is ended by its alarm.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            set_cpu_threads(3);
            libc::_exit(i32::from(layer.run().bytes() != want.bytes()));
        }
        let mut status = -1;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(status, 0);
    }
}

#[test]
fn callers_on_many_threads_share_the_pool() {
    let want = threaded_case().build().run().values();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let layer = threaded_case().build();
                (0..25).for_each(|_| assert!(layer.run().values() == want));
            });
        }
    });
}
