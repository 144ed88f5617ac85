//! Runs a layer the way an inference engine would: on a context, a stream and memory that the caller owns.
//!
//! `Engine` stands for whatever your program already has, such as candle or cudarc. Here it opens the CUDA driver
//! itself, and Expertway sees only raw handles and addresses. With no GPU, the same layer runs on the CPU.
//!
//!     cargo run --release --example own_stream

use std::error::Error;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;

use expertway::{DType, Device, Element, Experts, Linear, Memory, Route, Tensor, TensorMut, bf16};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
type Handle = *mut c_void;

const TOKENS: usize = 40;
const HIDDEN: usize = 256;
const INTERMEDIATE: usize = 128;
const EXPERTS: usize = 8;
const TOP_K: usize = 2;

fn main() -> Result<()> {
    let engine = Engine::gpu().unwrap_or_else(|why| {
        println!("no GPU ({why}), so the CPU is used");
        Engine::Cpu
    });
    run(&engine)
}

fn run(engine: &Engine) -> Result<()> {
    let device = match engine {
        Engine::Cpu => Device::cpu(),
        // SAFETY: the engine keeps its context and stream until the process ends.
        Engine::Gpu { context, stream, .. } => unsafe { Device::from_cuda_context(*context)?.on_stream(*stream) },
    };
    let host_x = noise(TOKENS * HIDDEN, 1.0, 1);
    let host_gate_up = noise(EXPERTS * 2 * INTERMEDIATE * HIDDEN, 0.2, 2);
    let host_down = noise(EXPERTS * HIDDEN * INTERMEDIATE, 0.2, 3);
    let x = engine.upload(&host_x, &[TOKENS, HIDDEN])?;
    let router = engine.upload(&noise(EXPERTS * HIDDEN, 0.2, 4), &[EXPERTS, HIDDEN])?;
    let gate_up = engine.upload(&host_gate_up, &[EXPERTS, 2 * INTERMEDIATE, HIDDEN])?;
    let down = engine.upload(&host_down, &[EXPERTS, HIDDEN, INTERMEDIATE])?;

    // Outputs and scratch memory are the caller's too. On a GPU each `run` only queues work on the stream.
    let mut logits = engine.allocate(DType::F32, &[TOKENS, EXPERTS])?;
    let linear = Linear::new(x.view()?, router.view()?);
    let mut scratch = engine.allocate(DType::U8, &[linear.scratch_bytes(&device)?])?;
    linear.run(&device, logits.view_mut()?, scratch.view_mut()?)?;

    let mut ids = engine.allocate(DType::I32, &[TOKENS, TOP_K])?;
    let mut weights = engine.allocate(DType::F32, &[TOKENS, TOP_K])?;
    Route::new(logits.view()?, TOP_K).run(&device, ids.view_mut()?, weights.view_mut()?)?;

    let mut y = engine.allocate(DType::BF16, &[TOKENS, HIDDEN])?;
    let experts = Experts::new(x.view()?, ids.view()?, weights.view()?, gate_up.view()?, down.view()?);
    let mut scratch = engine.allocate(DType::U8, &[experts.scratch_bytes(&device)?])?;
    experts.run(&device, y.view_mut()?, scratch.view_mut()?)?;

    let (y, ids, weights) = (engine.download::<bf16>(&y)?, engine.download(&ids)?, engine.download(&weights)?);
    for token in 0..TOKENS {
        let (row, slots) = (token * HIDDEN..(token + 1) * HIDDEN, token * TOP_K..(token + 1) * TOP_K);
        let want = by_hand(&host_x[row.clone()], &ids[slots.clone()], &weights[slots], &host_gate_up, &host_down)?;
        let rms = (want.iter().map(|want| want * want).sum::<f64>() / HIDDEN as f64).sqrt();
        if !y[row].iter().zip(&want).all(|(got, want)| (got.to_f64() - want).abs() < (want.abs() + rms) / 32.0) {
            return Err(format!("token {token} does not match float64").into());
        }
    }
    println!("{} back end: all {TOKENS} tokens match float64", device.backend());
    Ok(())
}

/// One token's output, in float64.
fn by_hand(x: &[bf16], ids: &[i32], weights: &[f32], gate_up: &[bf16], down: &[bf16]) -> Result<Vec<f64>> {
    let project = |all: &[bf16], expert: i32, x: &[f64]| -> Result<Vec<f64>> {
        let matrix = all.chunks(all.len() / EXPERTS).nth(expert as usize).ok_or("an id is out of range")?;
        Ok(matrix.chunks(x.len()).map(|row| row.iter().zip(x).map(|(w, x)| w.to_f64() * x).sum()).collect())
    };
    let (x, mut y): (Vec<f64>, _) = (x.iter().map(|x| x.to_f64()).collect(), vec![0.0; HIDDEN]);
    for (&expert, &weight) in ids.iter().zip(weights) {
        let projected = project(gate_up, expert, &x)?;
        let (gates, ups) = projected.split_at(INTERMEDIATE);
        let inner: Vec<f64> = gates.iter().zip(ups).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        y.iter_mut().zip(project(down, expert, &inner)?).for_each(|(y, term)| *y += f64::from(weight) * term);
    }
    Ok(y)
}

/// Values spread evenly between `-bound` and `bound`.
fn noise(len: usize, bound: f32, mut state: u64) -> Vec<bf16> {
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        bf16::from_f32(bound * (state >> 32) as i32 as f32 / i32::MAX as f32)
    };
    (0..len).map(|_| next()).collect()
}

/// Memory of the engine. For brevity it is never freed.
struct Buffer {
    memory: Memory,
    address: usize,
    dtype: DType,
    shape: Vec<usize>,
}

impl Buffer {
    fn view(&self) -> expertway::Result<Tensor<'_>> {
        // SAFETY: the memory holds the shape, is never freed, and is used in the order of one stream.
        unsafe { Tensor::from_raw(self.memory, self.address, self.dtype, &self.shape, None) }
    }

    fn view_mut(&mut self) -> expertway::Result<TensorMut<'_>> {
        // SAFETY: as in `view`, and the borrow is exclusive.
        unsafe { TensorMut::from_raw(self.memory, self.address, self.dtype, &self.shape, None) }
    }
}

enum Engine {
    Cpu,
    Gpu { driver: Driver, context: Handle, stream: Handle },
}

/// Calls the driver's function of this name, in the form that it has had since the given CUDA version.
macro_rules! cuda {
    ($driver:expr, $name:literal @ $version:literal, $($argument:expr => $type:ty),*) => {{
        let function = std::mem::transmute::<Handle, unsafe extern "C" fn($($type),*) -> i32>(
            $driver.find($name, $version)?,
        );
        match function($($argument),*) {
            0 => {}
            status => return Err(format!("{:?} failed with status {status}", $name).into()),
        }
    }};
}

struct Driver(libloading::Library);

impl Driver {
    fn find(&self, name: &CStr, version: i32) -> Result<Handle> {
        type GetProcAddress = unsafe extern "C" fn(*const c_char, *mut Handle, i32, u64, *mut i32) -> i32;
        let mut function = ptr::null_mut();
        // SAFETY: that is the function's signature, and it writes one pointer and one integer.
        unsafe {
            self.0.get::<GetProcAddress>(b"cuGetProcAddress_v2")?(name.as_ptr(), &mut function, version, 0, &mut 0)
        };
        if function.is_null() { Err(format!("the driver has no {name:?}").into()) } else { Ok(function) }
    }
}

impl Engine {
    fn gpu() -> Result<Self> {
        let (mut gpu, mut context, mut stream) = (0, ptr::null_mut(), ptr::null_mut());
        // SAFETY: each call has the signature that cuda.h gives it.
        unsafe {
            let driver = Driver(libloading::Library::new("libcuda.so.1")?);
            cuda!(driver, c"cuInit" @ 2000, 0 => u32);
            cuda!(driver, c"cuDeviceGet" @ 2000, &mut gpu => *mut i32, 0 => i32);
            cuda!(driver, c"cuDevicePrimaryCtxRetain" @ 7000, &mut context => *mut Handle, gpu => i32);
            cuda!(driver, c"cuCtxPushCurrent" @ 4000, context => Handle);
            cuda!(driver, c"cuStreamCreate" @ 2000, &mut stream => *mut Handle, 1 => u32);
            Ok(Self::Gpu { driver, context, stream })
        }
    }

    fn allocate(&self, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        let bytes = (shape.iter().product::<usize>() * dtype.bytes()).max(1);
        let (memory, address) = match self {
            Self::Cpu => (Memory::Host, vec![0u64; bytes.div_ceil(8)].leak().as_mut_ptr().expose_provenance()),
            Self::Gpu { driver, .. } => {
                let mut address = 0;
                // SAFETY: it writes one address.
                unsafe { cuda!(driver, c"cuMemAlloc" @ 3020, &mut address => *mut usize, bytes => usize) };
                (Memory::Cuda, address)
            }
        };
        Ok(Buffer { memory, address, dtype, shape: shape.to_vec() })
    }

    fn upload<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Buffer> {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        let buffer = self.allocate(T::DTYPE, shape)?;
        let (to, from, bytes) = (buffer.address, values.as_ptr().cast::<u8>(), size_of_val(values));
        // SAFETY: both sides hold `bytes`, and the copy is over before `values` can change.
        unsafe {
            match self {
                Self::Cpu => ptr::copy_nonoverlapping(from, ptr::with_exposed_provenance_mut(to), bytes),
                Self::Gpu { driver, stream, .. } => {
                    cuda!(driver, c"cuMemcpyHtoDAsync" @ 3020,
                        to => usize, from => *const u8, bytes => usize, *stream => Handle);
                    cuda!(driver, c"cuStreamSynchronize" @ 2000, *stream => Handle);
                }
            }
        }
        Ok(buffer)
    }

    /// Waits for the stream, and copies a buffer to the host.
    fn download<T: Element + Default>(&self, buffer: &Buffer) -> Result<Vec<T>> {
        assert_eq!(T::DTYPE, buffer.dtype);
        let mut values = vec![T::default(); buffer.shape.iter().product()];
        let (bytes, to, from) = (size_of_val(&*values), values.as_mut_ptr().cast::<u8>(), buffer.address);
        // SAFETY: both sides hold `bytes`, and the copy is over before `values` is read.
        unsafe {
            match self {
                Self::Cpu => ptr::copy_nonoverlapping(ptr::with_exposed_provenance(from), to, bytes),
                Self::Gpu { driver, stream, .. } => {
                    cuda!(driver, c"cuMemcpyDtoHAsync" @ 3020,
                        to => *mut u8, from => usize, bytes => usize, *stream => Handle);
                    cuda!(driver, c"cuStreamSynchronize" @ 2000, *stream => Handle);
                }
            }
        }
        Ok(values)
    }
}

#[test]
fn on_the_cpu() -> Result<()> {
    run(&Engine::Cpu)
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() -> Result<()> {
    run(&Engine::gpu()?)
}
