//! `expertway check` with real compilers, which `scripts/fetch-nvrtc` and `scripts/fetch-nvshmem` download.
//!
//! Run with `cargo test --test toolchains -- --ignored`.

use std::fs;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

/// NVRTC 12.1, 12.4, 12.8, 13.0 and the newest.
static COMPILERS: LazyLock<String> = LazyLock::new(|| fetch("nvrtc"));
/// The folder with NVSHMEM and its compilers.
static NVSHMEM: LazyLock<String> = LazyLock::new(|| fetch("nvshmem"));

fn fetch(what: &str) -> String {
    let script = format!("{}/../../scripts/fetch-{what}", env!("CARGO_MANIFEST_DIR"));
    let output = Command::new(script).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// Where the sample keeps its passes. Delete it to compile everything again.
const PASSES: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/passed-compiles");

struct Grid {
    cells: Vec<Value>,
}

impl Grid {
    fn of(arguments: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_expertway"));
        // With no environment there is no host compiler, header or library path to lean on.
        command.env_clear().args(["check", "--json"]).args(arguments);
        Self::from_report(command.args(COMPILERS.lines().flat_map(|path| ["--nvrtc", path])), "/cells")
    }

    /// The row of the kernels that are linked to NVSHMEM.
    fn linked(arguments: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_expertway"));
        command.env_clear().env("EXPERTWAY_NVSHMEM", &*NVSHMEM).args(["check", "--json", "--nvshmem", "only"]);
        Self::from_report(command.args(arguments), "/nvshmem/cells")
    }

    fn from_report(command: &mut Command, cells: &str) -> Self {
        let output = command.output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let grid = Self { cells: report.pointer(cells).unwrap().as_array().unwrap().clone() };
        assert_eq!(output.status.code(), Some(i32::from(!grid.errors().is_empty())));
        grid
    }

    fn of_file(text: &str, arguments: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("planted.cu");
        fs::write(&file, text).unwrap();
        Self::of(&[&[file.to_str().unwrap()], arguments].concat())
    }

    /// A word for each compiler, with a mark for each architecture: `.` compiles, `X` fails, `-` is unknown to it.
    fn picture(&self) -> String {
        let mark = |cell: &Value| match cell["status"].as_str().unwrap() {
            "ok" => '.',
            "failed" => 'X',
            _ => '-',
        };
        let rows = self.cells.chunk_by(|a, b| a["library"] == b["library"]);
        rows.map(|row| row.iter().map(mark).collect()).collect::<Vec<String>>().join(" ")
    }

    fn errors(&self) -> Vec<&str> {
        self.cells.iter().filter_map(|cell| cell["first_error"].as_str()).collect()
    }
}

#[test]
#[ignore = "downloads five versions of NVRTC"]
fn a_covering_sample_of_our_kernels_compiles_everywhere() {
    let grid = Grid::of(&["--sample", "--remember", PASSES]);
    assert_eq!(grid.picture(), ".....-- .....-- ....... ....... .......", "{}", grid.errors().join("\n"));
    let column = |key| grid.cells.iter().map(|cell| cell[key].as_str().unwrap()).collect::<Vec<_>>();
    assert_eq!(column("arch")[..7], ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"]);
    assert_eq!([0, 7, 14, 21].map(|cell| column("nvrtc")[cell]), ["12.1", "12.4", "12.8", "13.0"]);

    // Their warps share out all of a block's registers. If it started with fewer, they would wait for ever.
    for cell in grid.cells.iter().filter(|cell| cell["arch"] == "sm_90a") {
        for (family, registers) in [("expertway_few_rows_", 96), ("expertway_sm90_", 168)] {
            let is_in_family = |kernel: &&Value| kernel["name"].as_str().unwrap().starts_with(family);
            let kernels = Vec::from_iter(cell["kernels"].as_array().unwrap().iter().filter(is_in_family));
            assert!(!kernels.is_empty(), "NVRTC {} compiled no {family}", cell["nvrtc"]);
            for kernel in kernels {
                assert_eq!(kernel["registers"], registers, "{} with NVRTC {}", kernel["name"], cell["nvrtc"]);
            }
        }
    }
}

#[test]
#[ignore = "downloads five versions of NVRTC"]
fn only_a_pass_of_the_same_text_compiler_and_architecture_is_reused() {
    let kernel = r#"extern "C" __global__ void square(unsigned* pair) {
    asm("fma.rn.bf16x2 %0, %0, %0, %0;" : "+r"(*pair));
}"#;
    let folder = tempfile::tempdir().unwrap();
    let check = |text, archs| Grid::of_file(text, &["--arch", archs, "--remember", folder.path().to_str().unwrap()]);
    let files = || fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
    let marked = |grid: &Grid| grid.cells.iter().filter(|cell| cell["registers"] == 999).count();

    assert_eq!(check(kernel, "sm_75,sm_80").picture(), "X. X. X. X. X.");
    let passes = files();
    assert_eq!(passes.len(), 5);
    for file in &passes {
        let mut result: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        result["registers"] = 999.into();
        fs::write(file, result.to_string()).unwrap();
    }
    fs::write(&passes[0], "{").unwrap();
    let again = check(kernel, "sm_75,sm_80");
    assert_eq!((again.picture().as_str(), marked(&again)), ("X. X. X. X. X.", 4));
    let broken = kernel.replace("fma", "nonsense");
    assert_eq!(check(&broken, "sm_80").picture(), "X X X X X");
    assert_eq!(files().len(), 5);
}

#[test]
#[ignore = "downloads five versions of NVRTC"]
fn a_bulk_copy_to_shared_cta_fails_before_nvrtc_12_8() {
    let kernel = r#"extern "C" __global__ void copy(const char* from, unsigned to, unsigned barrier) {
#if EW_ARCH >= 90
    asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
                 :: "r"(to), "l"(from), "r"(barrier) : "memory");
#endif
}"#;
    let grid = Grid::of_file(kernel, &[]);
    assert_eq!(grid.picture(), "....X-- ....X-- ....... ....... .......");
    for error in grid.errors() {
        assert!(error.starts_with("planted.cu(3): error: State space") && error.contains("shared::cta"), "{error}");
    }
    let portable = Grid::of_file(&kernel.replace("shared::cta", "shared::cluster"), &["--arch", "sm_90a"]);
    assert_eq!(portable.picture(), ". . . . .");
}

#[test]
#[ignore = "downloads five versions of NVRTC"]
fn bf16_arithmetic_fails_on_sm_75() {
    let kernel = r#"extern "C" __global__ void square(unsigned* pair) {
    asm("fma.rn.bf16x2 %0, %0, %0, %0;" : "+r"(*pair));
}"#;
    let grid = Grid::of_file(kernel, &[]);
    assert_eq!(grid.picture(), "X....-- X....-- X...... X...... X......");
    for error in grid.errors() {
        assert!(error.starts_with("planted.cu(2): error:") && error.contains("asm(\"fma.rn.bf16x2"), "{error}");
    }
}

#[test]
#[ignore = "downloads five versions of NVRTC"]
fn every_compiler_reports_registers_and_spills() {
    let kernel = r#"extern "C" __global__ void __launch_bounds__(1024, 2) reverse(float* values) {
    float held[64];
    _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = values[i * threadIdx.x];
    __syncthreads();
    _Pragma("unroll") for (int i = 0; i < 64; ++i) values[i + threadIdx.x] = held[63 - i];
}"#;
    let grid = Grid::of_file(kernel, &["--arch", "sm_80"]);
    assert_eq!(grid.picture(), ". . . . .");
    for cell in grid.cells {
        assert!(cell["registers"] == 32 && cell["spill_bytes"].as_u64().unwrap() >= 32 * 4, "{cell}");
    }
}

#[test]
#[ignore = "downloads five versions of NVRTC"]
fn the_first_error_is_the_real_one() {
    for (text, want) in [
        ("__global__ void k() {\n    int error;\n    missing();\n}", "planted.cu(3): error: identifier \"missing\""),
        ("#include <cuda_bf16.h>", "could not open source file \"cuda_bf16.h\""),
        ("__device__ void never_called() { asm(\"nonsense;\"); }", "no `__global__` function was compiled"),
    ] {
        let grid = Grid::of_file(text, &["--arch", "sm_80"]);
        assert_eq!(grid.picture(), "X X X X X");
        assert!(grid.errors().iter().all(|error| error.contains(want)), "{:?}", grid.errors());
    }
}

#[test]
#[ignore = "downloads NVSHMEM"]
fn our_kernels_link_to_nvshmem_everywhere() {
    let grid = Grid::linked(&["--remember", PASSES]);
    assert_eq!(grid.picture(), ".......", "{}", grid.errors().join("\n"));
}

#[test]
#[ignore = "downloads NVSHMEM"]
fn a_call_that_nvshmem_lacks_fails_to_link() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("planted.cu");
    let kernel = r#"extern "C" __device__ void nvshmem_silence();
extern "C" __global__ void planted() { nvshmem_silence(); }"#;
    fs::write(&file, kernel).unwrap();
    let grid = Grid::linked(&[file.to_str().unwrap(), "--arch", "sm_90a"]);
    assert_eq!(grid.picture(), "X");
    assert!(grid.errors()[0].contains("nvshmem_silence"), "{:?}", grid.errors());
}
