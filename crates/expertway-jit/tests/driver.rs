//! The driver calls, against a mock `libcuda.so.1`.

mod mocks;

use std::{sync::Arc, time::Duration};

use expertway_jit::*;
use mocks::{Machine, pass, role};

fn load(gpu: &Gpu, name: &str) -> Result<Kernel> {
    Ok(gpu.load(&[Source { name: name.into(), text: String::new(), headers: &[] }])?.remove(0))
}

fn launch(gpu: &Gpu, launch: Launch) -> Result<()> {
    let kernel = load(gpu, "k")?;
    let _current = gpu.enter()?;
    // SAFETY: the mock reads one word of the parameter, and prints the stream.
    unsafe { kernel.launch(&launch, Stream(std::ptr::without_provenance_mut(5)), &42u64) }
}

const PLAIN: Launch = Launch { blocks: 6, threads: 128, smem_bytes: 0, cluster: 1, overlap: false };
const MAP: TensorMapSpec = TensorMapSpec {
    address: 4096,
    element_bytes: 2,
    dims: [72, 9, 3],
    stride_bytes: [144, 1296],
    box_dims: [64, 8, 1],
    swizzled: true,
    fetches_wide: false,
};

#[test]
fn a_machine_without_a_usable_gpu_gets_one_clear_error() {
    if role().is_some() {
        return println!("{:?} {}", Gpu::count().ok(), Gpu::primary(0).unwrap_err());
    }
    let says = |machine: &Machine, variables: &[(&str, &str)], want: &str| {
        let printed = pass(machine.this_test("user").envs(variables.iter().copied()));
        assert!(printed.contains(want), "{printed}");
    };
    says(&Machine::without_driver(), &[], "None no NVIDIA driver could be opened");
    let old_driver = Machine::with_driver(&["-DBEFORE_CUDA_12"]);
    says(&old_driver, &[("MOCK_DRIVER", "11080")], "driver for CUDA 12.0 or later; this driver, for CUDA 11.8");
    let machine = Machine::with_driver(&[]);
    says(&machine, &[("MOCK_GPUS", "")], "Some(0) there is no GPU 0: the driver sees 0");
    let sentence = "Mock 0 is sm_70, older than the sm_75 that Expertway's kernels need, so use the CPU back end";
    says(&machine, &[("MOCK_GPUS", "70")], sentence);
    says(&machine, &[("EXPERTWAY_ARCH", "ampere")], "`EXPERTWAY_ARCH` is \"ampere\", but must be written like sm_80");
    says(&machine, &[("EXPERTWAY_ARCH", "sm_100")], "`EXPERTWAY_ARCH` is sm_100, but must be from sm_75 to");
}

#[test]
fn a_missing_entry_point_names_the_version_needed_and_spoils_nothing_else() {
    if role().is_none() {
        let machine = Machine::usual();
        pass(machine.this_test("user").env("MOCK_MISSING", "cuTensorMapEncodeTiled"));
        return;
    }
    let gpu = Gpu::primary(0).unwrap();
    launch(&gpu, PLAIN).unwrap();
    let error = gpu.tensor_map(&MAP).unwrap_err().to_string();
    assert!(error.starts_with("`cuTensorMapEncodeTiled` needs an NVIDIA driver for CUDA 12.0 or later"), "{error}");
}

#[test]
fn launches_and_tensor_maps_reach_the_driver_as_described() {
    if role().is_some() {
        let gpu = Gpu::primary(0).unwrap();
        // The mock's kernels have 1 KiB of static shared memory.
        let smem_bytes = gpu.info().smem_per_block - 1024;
        launch(&gpu, Launch { blocks: 0, ..PLAIN }).unwrap();
        launch(&gpu, Launch { smem_bytes, ..PLAIN }).unwrap();
        launch(&gpu, Launch { cluster: 2, overlap: true, ..PLAIN }).unwrap();
        let error = launch(&gpu, Launch { smem_bytes: smem_bytes + 1, ..PLAIN }).unwrap_err().to_string();
        assert!(error.starts_with("kernel `k` did not start") && error.contains("CUDA_ERROR_INVALID_VALUE"), "{error}");
        assert!(load(&gpu, "absent").unwrap_err().to_string().starts_with("kernel `absent` did not load"));
        assert_eq!(gpu.loaded_kernels(), 1);
        assert_ne!(gpu.tensor_map(&MAP).unwrap(), TensorMap::default());
        gpu.tensor_map(&TensorMapSpec { stride_bytes: [2048, 18432], fetches_wide: true, ..MAP }).unwrap();
        assert!(gpu.tensor_map(&TensorMapSpec { address: 8, ..MAP }).unwrap_err().to_string().contains("address: 8"));
        return;
    }
    let machine = Machine::usual();
    for (arch, smem, overlap) in [(90, 226 << 10, ", attribute 6 = 1 0 0"), (75, 63 << 10, "")] {
        machine.clear_trace();
        pass(machine.this_test("user").env("EXPERTWAY_ARCH", format!("sm_{arch}")));
        assert_eq!(machine.trace("load")[0], format!("k.cu EW_ARCH={arch} sm_90a by 12.4"));
        let want = [
            format!("6x1x1 of 128x1x1, smem {smem}, stream 5, param 42"),
            format!("6x1x1 of 128x1x1, smem 0, stream 5, param 42, attribute 4 = 2 1 1{overlap}"),
        ];
        assert_eq!(machine.trace("launch"), want);
        assert_eq!(machine.trace("unload").len(), 1);
        let map = "type 1 rank 3 at 4096, dims 72 9 3, strides 144 1296, box 64 8 1, steps 1 1 1, modes 0 3 2 0";
        let long_rows = map.replace("144 1296", "2048 18432").replace("0 3 2 0", "0 3 3 0");
        assert_eq!(machine.trace("map"), [map, &long_rows]);
    }
}

#[test]
fn each_context_has_one_gpu_and_is_entered_only_when_not_current() {
    if role().is_none() {
        let machine = Machine::with_driver(&[]);
        pass(machine.this_test("user").env("MOCK_GPUS", "90,86"));
        assert_eq!(machine.trace(""), ["push 0", "push 1", "pop", "pop"]);
        return;
    }
    let [first, second] = [0, 1].map(|ordinal| Gpu::primary(ordinal).unwrap());
    assert_eq!((first.info().arch, first.info().sms, second.info().arch), (Arch(90), 132, Arch(86)));
    assert_eq!(first.info().memory_bytes_per_second(), 3.35232e12);
    // SAFETY: a primary context is never released, and a null one is refused.
    unsafe {
        assert!(Arc::ptr_eq(&second, &Gpu::from_context(second.context()).unwrap()));
        assert!(Gpu::from_context(std::ptr::null_mut()).is_err());
    }
    std::fs::write("trace", "").unwrap();
    let _outer = first.enter().unwrap();
    let _again = first.enter().unwrap();
    let _inner = second.enter().unwrap();
}

#[test]
fn memory_streams_events_and_graphs_work_and_are_destroyed() {
    if role().is_none() {
        let machine = Machine::usual();
        pass(&mut machine.this_test("user"));
        let [mut created, mut destroyed] = ["create", "destroy"].map(|verb| machine.trace(verb));
        created.sort();
        destroyed.sort();
        assert_eq!((created.len(), machine.trace("replay").len()), (8, 1));
        assert_eq!(created, destroyed);
        return;
    }
    let gpu = Gpu::primary(0).unwrap();
    let stream = OwnedStream::new(&gpu).unwrap();
    assert_ne!(DeviceBuffer::alloc(&gpu, 0).unwrap().address(), 0);
    let buffer = DeviceBuffer::alloc(&gpu, 5).unwrap();
    let mut bytes = [0; 4];
    buffer.fill(9, &stream).unwrap();
    buffer.upload(2, &[1, 2], &stream).unwrap();
    buffer.download(1, &mut bytes, &stream).unwrap();
    assert_eq!(bytes, [9, 1, 2, 9]);
    buffer.copy_from(1, &buffer, 3, 1, &stream).unwrap();
    buffer.download(1, &mut bytes, &stream).unwrap();
    assert_eq!(bytes, [2, 1, 2, 9]);
    assert!(buffer.upload(4, &[1, 2], &stream).is_err() && buffer.download(usize::MAX, &mut bytes, &stream).is_err());

    assert_eq!(stream.capture(|| Err("refused")).unwrap().unwrap_err(), "refused");
    stream.synchronize().expect("a failed capture has ended");
    // The kernel is first loaded during the capture.
    let graph = stream.capture(|| launch(&gpu, PLAIN)).unwrap().unwrap();
    let [start, end] = [(); 2].map(|()| Event::new(&gpu).unwrap());
    start.record(&stream).unwrap();
    // SAFETY: the graph uses no memory.
    unsafe { graph.replay(&stream) }.unwrap();
    end.record(&stream).unwrap();
    assert_eq!(end.elapsed_since(&start).unwrap(), Duration::from_millis(2));
    assert!(start.elapsed_since(&end).is_err());
}
