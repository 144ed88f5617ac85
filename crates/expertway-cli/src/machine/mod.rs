//! The device that a command runs on, and arrays in its memory.

mod threads;

use std::{fs, str::FromStr, sync::Arc};

use expertway::{DType, Device, Element, Memory, Route, Tensor, TensorMut, bf16};
use expertway_jit::{DeviceBuffer, Gpu, OwnedStream};
use memmap2::MmapMut;
use rayon::prelude::*;

pub use self::threads::{expect_threads, on_threads};
use crate::Result;
use crate::layer::Stack;
use crate::memory::{host_memory, host_vec, system_field};

/// The value of `--device`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => match text.strip_prefix("cuda:").map(str::parse) {
                Some(Ok(ordinal)) => Ok(Self::Cuda(ordinal)),
                _ => Err("it must be auto, cpu, cuda or cuda:N"),
            },
        }
    }
}

pub struct Cuda {
    pub ordinal: usize,
    pub gpu: Arc<Gpu>,
    pub stream: OwnedStream,
}

pub struct Machine {
    pub device: Device,
    pub cuda: Option<Cuda>,
    /// Why the CPU was chosen although the machine has a GPU.
    pub gpu_problem: Option<String>,
}

impl Machine {
    pub fn open(choice: Choice) -> Result<Self> {
        threads::start_pool()?;
        let cpu = |gpu_problem| Self { device: Device::cpu(), cuda: None, gpu_problem };
        let count = match choice {
            Choice::Cpu => return Ok(cpu(None)),
            Choice::Cuda(ordinal) => return Self::gpu(ordinal),
            Choice::Auto => Gpu::count(),
        };
        let mut problem = match &count {
            Ok(_) => has_nvidia_gpu().then(|| "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES".to_owned()),
            Err(error @ expertway_jit::Error::NoDriver { .. }) => has_nvidia_gpu().then(|| error.to_string()),
            Err(error) => Some(error.to_string()),
        };
        for ordinal in 0..count.unwrap_or(0) {
            match Self::gpu(ordinal) {
                Ok(machine) => return Ok(machine),
                Err(error) => problem = Some(error.to_string()),
            }
        }
        Ok(cpu(problem))
    }

    /// Opens a GPU and runs a small kernel on it, which shows that there is a compiler for it too.
    pub fn gpu(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::primary(ordinal)?;
        let stream = OwnedStream::new(&gpu)?;
        // SAFETY: the stream is of the same primary context, and lives beside the device in the machine.
        let device = unsafe { Device::cuda(ordinal)?.on_stream(stream.stream().0) };
        let machine = Self { device, cuda: Some(Cuda { ordinal, gpu, stream }), gpu_problem: None };
        {
            let logits = machine.upload(&[0f32; 8], &[1, 8])?;
            let (mut ids, mut weights) = (machine.array(DType::I32, &[1, 1])?, machine.array(DType::F32, &[1, 1])?);
            Route::new(logits.view()?, 1).run(&machine.device, ids.view_mut()?, weights.view_mut()?)?;
            ids.download::<i32>()?;
        }
        Ok(machine)
    }

    pub fn name(&self) -> String {
        match &self.cuda {
            Some(Cuda { gpu, .. }) => format!("{}, {}", gpu.info().name, gpu.info().arch),
            None => {
                let model = system_field("/proc/cpuinfo", "model name").unwrap_or_else(|| "CPU".to_owned());
                format!("{model}, {} threads, {}", rayon::current_num_threads(), expertway::internal::cpu_isa())
            }
        }
    }

    /// An array with arbitrary contents.
    pub fn array(&self, dtype: DType, shape: &[usize]) -> Result<Array<'_>> {
        let bytes = shape.iter().product::<usize>() * dtype.bytes();
        let storage = match &self.cuda {
            Some(cuda) => Storage::Cuda(DeviceBuffer::alloc(&cuda.gpu, bytes)?, &cuda.stream),
            None => Storage::Host(host_memory(bytes)?),
        };
        Ok(Array { dtype, shape: shape.to_vec(), bytes, storage })
    }

    pub fn upload<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<Array<'_>> {
        let mut array = self.array(T::DTYPE, shape)?;
        match &mut array.storage {
            Storage::Host(memory) => memory[..array.bytes].copy_from_slice(bytes_of(values)),
            Storage::Cuda(buffer, stream) => buffer.upload(0, bytes_of(values), stream)?,
        }
        Ok(array)
    }

    /// Lays out every expert of `stack` in full.
    pub fn upload_stack(&self, stack: &Stack) -> Result<Array<'_>> {
        let each = stack.elements_each() * size_of::<bf16>();
        let (dtype, shape) = stack.layout();
        let mut array = self.array(dtype, &shape)?;
        match &mut array.storage {
            Storage::Host(memory) => {
                let experts = memory.par_chunks_mut(each).take(stack.shape[0]).enumerate();
                experts.for_each(|(index, to)| to.copy_from_slice(bytes_of(stack.expert(index))));
            }
            Storage::Cuda(buffer, stream) if stack.step == stack.elements_each() => {
                buffer.upload(0, bytes_of(&stack.values), stream)?;
            }
            Storage::Cuda(buffer, stream) => {
                let windows = self.upload(&stack.values, &[stack.values.len()])?;
                let Storage::Cuda(windows, _) = &windows.storage else { unreachable!("the machine has a GPU") };
                for index in 0..stack.shape[0] {
                    buffer.copy_from(index * each, windows, index * stack.step * size_of::<bf16>(), each, stream)?;
                }
                stream.synchronize()?;
            }
        }
        Ok(array)
    }
}

enum Storage<'m> {
    Host(MmapMut),
    Cuda(DeviceBuffer, &'m OwnedStream),
}

/// A row-major tensor in a machine's memory.
pub struct Array<'m> {
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
    storage: Storage<'m>,
}

impl Array<'_> {
    pub fn view(&self) -> Result<Tensor<'_>> {
        let (memory, address) = match &self.storage {
            Storage::Host(memory) => (Memory::Host, memory.as_ptr().expose_provenance()),
            Storage::Cuda(buffer, _) => (Memory::Cuda, buffer.address() as usize),
        };
        // SAFETY: the storage holds the shape. On a GPU all work is on one stream, and freeing waits for it.
        Ok(unsafe { Tensor::from_raw(memory, address, self.dtype, &self.shape, None) }?)
    }

    pub fn view_mut(&mut self) -> Result<TensorMut<'_>> {
        let (memory, address) = match &mut self.storage {
            Storage::Host(memory) => (Memory::Host, memory.as_mut_ptr().expose_provenance()),
            Storage::Cuda(buffer, _) => (Memory::Cuda, buffer.address() as usize),
        };
        // SAFETY: as in `view`, and the borrow is exclusive.
        Ok(unsafe { TensorMut::from_raw(memory, address, self.dtype, &self.shape, None) }?)
    }

    /// Sets every bit, which is NaN in each float type, so that a check notices what was never written.
    pub fn poisoned(mut self) -> Result<Self> {
        match &mut self.storage {
            Storage::Host(memory) => memory.fill(0xff),
            Storage::Cuda(buffer, stream) => buffer.fill(0xff, stream)?,
        }
        Ok(self)
    }

    /// The elements, once all queued work is done.
    pub fn download<T: Element + Default>(&self) -> Result<Vec<T>> {
        self.download_part(0, self.bytes)
    }

    /// One row of a matrix, likewise.
    pub fn download_row<T: Element + Default>(&self, row: usize) -> Result<Vec<T>> {
        let bytes = self.shape[1] * size_of::<T>();
        self.download_part(row * bytes, bytes)
    }

    fn download_part<T: Element + Default>(&self, offset: usize, len: usize) -> Result<Vec<T>> {
        assert_eq!(T::DTYPE, self.dtype);
        let mut values = host_vec(len / size_of::<T>())?;
        values.resize(len / size_of::<T>(), T::default());
        // SAFETY: the bytes are those of `values`, and every bit pattern is a valid `Element`.
        let bytes = unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast::<u8>(), len) };
        match &self.storage {
            Storage::Host(memory) => bytes.copy_from_slice(&memory[offset..][..len]),
            Storage::Cuda(buffer, stream) => buffer.download(offset, bytes, stream)?,
        }
        Ok(values)
    }
}

fn bytes_of<T: Element>(values: &[T]) -> &[u8] {
    // SAFETY: an `Element` is a number, with no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

/// Whether the PCI bus has an NVIDIA display or 3D controller, which can be seen without a driver.
fn has_nvidia_gpu() -> bool {
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let starts = |file, with| fs::read_to_string(device.path().join(file)).is_ok_and(|text| text.starts_with(with));
        starts("vendor", "0x10de") && starts("class", "0x03")
    })
}
