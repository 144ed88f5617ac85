//! `doctor`, `check` and warm-up on machines made of a mock driver, which runs no kernel, and mock compilers.

#[path = "../../expertway-jit/tests/mocks/mod.rs"]
mod mocks;

use std::{fs, path::Path};

use expertway::internal::nvshmem_sources;
use expertway::{DType, Device, Experts, Memory, Tensor, TensorMut};
use expertway_jit::{Gpu, Nvshmem};
use mocks::{APART, Machine, WHEEL, pass, role};
use serde_json::{Value, json};

/// The exit status, the report, and all that the same command prints without `--json`.
fn expertway(machine: &Machine, arguments: &str, variables: &[(&str, &str)]) -> (i32, Value, String) {
    let mut command = machine.command(env!("CARGO_BIN_EXE_expertway"));
    command.args(arguments.split(' ')).envs(variables.iter().copied());
    let text = command.output().unwrap();
    let json = command.arg("--json").output().unwrap();
    assert_eq!(text.status.code(), json.status.code());
    let printed = String::from_utf8([text.stdout, text.stderr].concat()).unwrap();
    (json.status.code().unwrap(), serde_json::from_slice(&json.stdout).unwrap_or_default(), printed)
}

#[test]
fn doctor_is_useful_with_no_gpu() {
    let machine = Machine::without_driver();
    machine.install_nvrtc(WHEEL, 12, 4);
    let nccl = machine.path(WHEEL).join("libnccl.so.2");
    mocks::build("int ncclGetVersion(int* code) { return *code = 22809, 0; }", &[], &nccl);
    let (status, report, text) = expertway(&machine, "doctor", &[]);
    assert_eq!((status, &report["gpus"], &report["nccl"]["version"]), (0, &json!([]), &json!("2.28.9")), "{text}");
    assert_eq!(report["devices"][0]["backends"]["experts"], "cpu");
    assert_eq!(report["devices"][0]["self_test"]["matches"], true);
    assert!(text.contains("no NVIDIA driver") && text.contains("12.4 from wheel"), "{text}");
    assert!(report.get("deep_ep") == Some(&Value::Null) && text.contains("deep_ep   unknown without Python"), "{text}");
    assert!(report.get("engines") == Some(&Value::Null) && text.contains("engines   unknown without Python"), "{text}");
}

#[test]
fn an_old_gpu_gets_one_sentence_and_the_cpu() {
    let machine = Machine::usual();
    for command in ["doctor", "run --tokens 1"] {
        let (status, _, text) = expertway(&machine, command, &[("MOCK_GPUS", "70")]);
        assert_eq!((status, text.matches("is sm_70, older than the sm_75").count()), (0, 1), "{text}");
        assert!(text.contains("get the cpu back end") || text.contains("back end  cpu"), "{text}");
    }
}

#[test]
fn doctor_explains_each_compiler_and_fails_a_gpu_that_computes_nothing() {
    let machine = Machine::usual();
    machine.install_nvrtc(&WHEEL.replace("cuda_nvrtc", "cu13"), 13, 0);
    machine.install_nvrtc("driver", 12, 8);
    let (status, report, text) = expertway(&machine, "doctor", &[("MOCK_DRIVER", "12080"), ("MOCK_GPUS", "90,120,90")]);
    // The checkout's own `.venv` is searched too.
    let is_mock = |found: &&Value| Path::new(found["path"].as_str().unwrap()).starts_with(machine.path(""));
    let mocks: Vec<_> = report["nvrtc"]["found"].as_array().unwrap().iter().filter(is_mock).collect();
    let reasons = |index: usize| [0, 1].map(|gpu| mocks[index]["verdicts"][gpu]["reason"].clone());
    assert_eq!(reasons(0), ["a CUDA 12.8 driver cannot run CUDA 13 cubins"; 2], "{text}");
    assert_eq!(
        reasons(1),
        ["it is the first that builds sm_90a", "it does not know sm_120, and would build only compute_90"]
    );
    assert_eq!(reasons(2), ["an earlier one fits too", "it is the first that builds sm_120"]);
    assert_eq!([0, 1].map(|gpu| report["gpus"][gpu]["peers"].clone()), [json!([2]), json!([])]);
    assert_eq!(report["topology"]["gpu_nodes"], json!([[0, 2], [1]]));
    let devices = report["devices"].as_array().unwrap().iter();
    let found: Vec<_> =
        devices.map(|device| json!([device["backends"]["linear"], device["self_test"]["matches"]])).collect();
    assert_eq!(
        json!(found),
        json!([["hopper", false], ["portable", false], ["hopper", false], ["cpu", true]]),
        "{text}"
    );
    assert_eq!(status, 1);
}

#[test]
fn a_cache_filled_for_a_named_gpu_serves_it_with_no_compiler() {
    let builder = Machine::without_driver();
    builder.install_nvrtc(WHEEL, 12, 4);
    let (status, report, text) =
        expertway(&builder, "warm-up --gpu H100,l4 --driver 12.2", &[("EXPERTWAY_CACHE", "image")]);
    assert_eq!(
        (status, &report["gpus"][1]["target"], &report["gpus"][1]["compiled"]),
        (0, &json!("sm_90a"), &json!(0)),
        "{text}"
    );

    let server = Machine::with_driver(&[]);
    let image = builder.path("image");
    let (_, report, text) = expertway(&server, "doctor", &[("EXPERTWAY_CACHE", image.to_str().unwrap())]);
    assert_eq!(report["cache"]["entries"], builder.trace("compile").len());
    // The self-test ran to its end, on kernels that all came from the image.
    assert_eq!(report["devices"][0]["self_test"]["matches"], false, "{text}");
    let loaded = server.trace("load");
    assert!(loaded.len() > 4 && loaded.iter().all(|image| image.ends_with("sm_90a by 12.4")), "{loaded:?}");
}

const NVSHMEM: [(&str, &str); 1] = [("EXPERTWAY_NVSHMEM", "apart")];

#[test]
fn without_nvshmem_commands_say_what_to_install_and_fail_only_if_it_is_required() {
    let machine = Machine::without_driver();
    machine.install_nvshmem_apart();
    for (arguments, want_status) in [
        ("doctor", 0),
        ("check --arch sm_75", 0),
        ("warm-up --gpu t4", 0),
        ("check --arch sm_75 --nvshmem required", 1),
        ("check --nvshmem only", 1),
        ("warm-up --gpu t4 --nvshmem required", 1),
    ] {
        let (status, report, text) = expertway(&machine, arguments, &[]);
        assert_eq!((status, text.matches("--target $HOME/expertway-nvshmem").count()), (want_status, 1), "{text}");
        assert_eq!(report["nvshmem"]["problem"].is_string(), want_status == 0, "{arguments}");
    }
}

#[test]
fn doctor_names_nvshmem_and_its_linker() {
    let machine = Machine::without_driver();
    machine.install_nvshmem_apart();
    let (_, report, text) = expertway(&machine, "doctor", &NVSHMEM);
    assert!(text.contains("3.9.1 from EXPERTWAY_NVSHMEM") && text.contains("NVRTC 13.0 and nvJitLink 13.5"), "{text}");
    assert_eq!(
        [&report["nvshmem"]["linkers"][0]["version"], &report["nvshmem"]["problem"]],
        [&json!("13.5"), &Value::Null]
    );
    machine.install_nvjitlink(APART, 13, 4);
    let (status, report, text) = expertway(&machine, "doctor", &NVSHMEM);
    assert!(status == 0 && report["nvshmem"]["problem"].as_str().unwrap().contains("it is 13.4, and cannot"), "{text}");
}

#[test]
fn check_links_for_each_architecture_and_fails_where_the_link_does() {
    let machine = Machine::without_driver();
    machine.install_nvshmem_apart();
    let statuses = |report: &Value| {
        Value::from_iter(report["nvshmem"]["cells"].as_array().unwrap().iter().map(|cell| cell["status"].clone()))
    };
    let (status, report, text) = expertway(&machine, "check --arch sm_75,sm_999", &NVSHMEM);
    assert_eq!((status, statuses(&report)), (0, json!(["ok", "unsupported"])), "{text}");
    fs::write(machine.path(APART).join("libnvshmem_device_sm_80.ltoir"), "damaged").unwrap();
    let (status, report, text) = expertway(&machine, "check --arch sm_86,sm_90 --nvshmem only", &NVSHMEM);
    assert_eq!((status, statuses(&report), &report["cells"]), (1, json!(["failed", "ok"]), &json!([])), "{text}");
    assert!(text.contains("NVSHMEM, sm_86: ") && text.contains("undefined reference"), "{text}");
}

#[test]
fn nvshmem_kernels_stored_for_a_named_gpu_serve_it_with_no_linker() -> expertway_jit::Result<()> {
    if role().is_some() {
        return nvshmem_sources().iter().try_for_each(|source| Nvshmem::get()?.prepare(&*Gpu::primary(0)?, source));
    }
    let machine = Machine::with_driver(&[]);
    machine.install_nvshmem_apart();
    let (status, report, text) = expertway(&machine, "warm-up --gpu h200 --nvshmem only", &NVSHMEM);
    assert_eq!((status, &report["nvshmem"]["gpus"][0]["target"]), (0, &json!("sm_90a")), "{text}");
    fs::remove_file(machine.path(APART).join("libnvJitLink.so.13")).unwrap();
    pass(machine.this_test("rank").envs(NVSHMEM));
    assert_eq!(machine.trace("link").len(), nvshmem_sources().len());
    Ok(())
}

#[test]
fn bad_arguments_say_what_would_work() {
    let machine = Machine::without_driver();
    machine.install_nvrtc(WHEEL, 12, 4);
    machine.install_nvrtc("new", 13, 0);
    fs::write(machine.path("binary.cu"), [0, 1]).unwrap();
    for (arguments, want_status, want) in [
        ("warm-up", 1, "name a GPU to compile for"),
        ("warm-up --gpu h101", 2, "such as sm_90, or one of t4"),
        ("warm-up --gpu sm_70", 1, "older than the sm_75"),
        ("warm-up --gpu t4 --driver 11.8", 1, "must be 12.0 or later"),
        ("warm-up --gpu t4 --driver 580.65", 1, "not the driver's release"),
        ("warm-up --gpu t4 --driver 12.4 --nvrtc new/libnvrtc.so.13", 1, "cannot run CUDA 13 cubins"),
        ("check --arch 90", 2, "written like sm_80"),
        ("check --arch sm_999", 1, "NVRTC 12.4 knows sm_75, sm_80"),
        ("check --nvrtc absent", 1, "absent cannot be used as NVRTC"),
        ("check absent.cu", 1, "cannot read absent.cu"),
        ("check binary.cu", 1, "must be a text file"),
    ] {
        let (status, _, text) = expertway(&machine, arguments, &[]);
        assert!(status == want_status && text.contains(want), "{arguments}: {status}, {text}");
    }
}

#[test]
fn after_warm_up_no_token_count_compiles_anything() -> expertway::Result<()> {
    if role().is_none() {
        let machine = Machine::usual();
        for arch in ["sm_90", "sm_80", "sm_75"] {
            pass(machine.this_test("user").env("EXPERTWAY_ARCH", arch).env("MOCK_TRACE", "/dev/null"));
        }
        return Ok(());
    }
    let (hidden, intermediate, experts, top_k) = (2048, 768, 128, 8);
    let (device, gpu) = (Device::cuda(0)?, Gpu::primary(0)?);
    let address = |slot: usize| (slot + 1) << 36;
    // SAFETY: the mock driver runs no kernel, so no address is ever followed.
    let input =
        |slot, dtype, shape: &[usize]| unsafe { Tensor::from_raw(Memory::Cuda, address(slot), dtype, shape, None) };
    // SAFETY: as above.
    let output =
        |slot, dtype, shape: &[usize]| unsafe { TensorMut::from_raw(Memory::Cuda, address(slot), dtype, shape, None) };
    let call = |tokens| -> expertway::Result<_> {
        Ok(Experts::new(
            input(0, DType::BF16, &[tokens, hidden])?,
            input(1, DType::I32, &[tokens, top_k])?,
            input(2, DType::F32, &[tokens, top_k])?,
            input(3, DType::BF16, &[experts, 2 * intermediate, hidden])?,
            input(4, DType::BF16, &[experts, hidden, intermediate])?,
        ))
    };
    call(1)?.warm_up(&device)?;
    let warmed = gpu.loaded_kernels();
    for tokens in 1..=16384 {
        let scratch = output(5, DType::U8, &[call(tokens)?.scratch_bytes(&device)?])?;
        call(tokens)?.run(&device, output(6, DType::BF16, &[tokens, hidden])?, scratch)?;
        assert_eq!(gpu.loaded_kernels(), warmed, "at {tokens} tokens");
    }
    Ok(())
}
