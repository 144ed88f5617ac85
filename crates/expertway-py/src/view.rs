//! How the front describes a tensor and a device.

use expertway::{DType, Device, Memory, Tensor, TensorMut, internal::DTYPE_CODES};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyTuple};

use crate::error::exception;

const MAX_RANK: usize = 3;

/// `(argument name, address, position of the type in `DTYPE_CODES`, shape, strides)`.
///
/// The front vouches for the memory: it is on the call's device, and its owner is kept alive until the call has run.
/// On a GPU, PyTorch's allocator then reuses it only in stream order.
#[derive(FromPyObject)]
pub struct View<'py>(Bound<'py, PyAny>, usize, usize, Bound<'py, PyTuple>, Bound<'py, PyTuple>);

type FromRaw<T> = unsafe fn(Memory, usize, DType, &[usize], Option<&[usize]>) -> expertway::Result<T>;

impl View<'_> {
    pub fn tensor(&self, context: Context) -> PyResult<Tensor<'static>> {
        self.convert(context, Tensor::from_raw)
    }

    pub fn tensor_mut(&self, context: Context) -> PyResult<TensorMut<'static>> {
        self.convert(context, TensorMut::from_raw)
    }

    fn convert<T>(&self, context: Context, from_raw: FromRaw<T>) -> PyResult<T> {
        let Self(name, address, dtype, shape, strides) = self;
        let rank = shape.len();
        if rank > MAX_RANK {
            let shape: Vec<usize> = shape.extract()?;
            return Err(PyValueError::new_err(format!("`{name}` has shape {shape:?}, which is too many dimensions")));
        }
        let (mut sizes, mut steps) = ([0; MAX_RANK], [0; MAX_RANK]);
        for dim in 0..rank {
            sizes[dim] = shape.get_borrowed_item(dim)?.extract()?;
            steps[dim] = strides.get_borrowed_item(dim)?.extract()?;
        }
        // SAFETY: the front vouches for the memory (see `View`), and operations check that outputs overlap no input.
        unsafe { from_raw(context.memory(), *address, DTYPE_CODES[*dtype], &sizes[..rank], Some(&steps[..rank])) }
            .map_err(|error| PyValueError::new_err(format!("`{name}` is not backed by usable memory: {error}")))
    }
}

/// An optional argument.
pub fn optional(view: Option<View<'_>>, context: Context) -> PyResult<Option<Tensor<'static>>> {
    view.map(|view| view.tensor(context)).transpose()
}

/// An optional result.
pub fn output(view: Option<View<'_>>, context: Context) -> PyResult<Option<TensorMut<'static>>> {
    view.map(|view| view.tensor_mut(context)).transpose()
}

/// Where a call runs: `(GPU ordinal or -1 for the CPU, stream, most threads or SMs to use or 0 for all)`.
#[derive(Clone, Copy, FromPyObject)]
pub struct Context(isize, usize, usize);

impl Context {
    pub const CPU: Self = Self(-1, 0, 0);

    pub fn memory(self) -> Memory {
        if self.0 < 0 { Memory::Host } else { Memory::Cuda }
    }

    pub fn device(self) -> PyResult<Device> {
        self.open().map_err(exception)
    }

    pub fn open(self) -> expertway::Result<Device> {
        let Self(ordinal, stream, workers) = self;
        let Ok(ordinal) = usize::try_from(ordinal) else {
            expertway::internal::set_cpu_threads(workers);
            return Ok(Device::cpu());
        };
        let device = Device::cuda(ordinal)?;
        // SAFETY: the front passes PyTorch's current stream on this GPU, which belongs to the primary context.
        let device = unsafe { device.on_stream(std::ptr::with_exposed_provenance_mut(stream)) };
        if workers == 0 { Ok(device) } else { device.limit_sms(workers) }
    }
}
