//! How the front describes a tensor and a device.

use expertway::{DType, Device, Memory, Tensor, TensorMut, internal::DTYPE_CODES};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyTuple};

use crate::error::exception;

pub const MAX_RANK: usize = 3;

/// `(argument name, address, position of the type in `DTYPE_CODES`, shape, strides or None for row-major,
/// GPU ordinal or -1)`.
///
/// The front vouches for the memory: it is on the call's device, and its owner is kept alive until the call has run.
/// On a GPU, PyTorch's allocator then reuses it only in stream order.
#[derive(FromPyObject)]
pub struct View<'py>(Bound<'py, PyAny>, usize, usize, Bound<'py, PyTuple>, Option<Bound<'py, PyTuple>>, isize);

pub type FromRaw<T> = unsafe fn(Memory, usize, DType, &[usize], Option<&[usize]>) -> expertway::Result<T>;

impl View<'_> {
    pub fn tensor(&self) -> PyResult<Tensor<'static>> {
        self.convert(Tensor::from_raw)
    }

    pub fn tensor_mut(&self) -> PyResult<TensorMut<'static>> {
        self.convert(TensorMut::from_raw)
    }

    fn convert<T>(&self, from_raw: FromRaw<T>) -> PyResult<T> {
        let Self(name, address, dtype, shape, strides, ordinal) = self;
        let rank = shape.len();
        if rank > MAX_RANK {
            let shape: Vec<usize> = shape.extract()?;
            return Err(PyValueError::new_err(format!("`{name}` has shape {shape:?}, which is too many dimensions")));
        }
        let (mut sizes, mut steps) = ([0; MAX_RANK], [0; MAX_RANK]);
        for dim in 0..rank {
            sizes[dim] = shape.get_borrowed_item(dim)?.extract()?;
            steps[dim] = strides.as_ref().map_or(Ok(0), |strides| strides.get_borrowed_item(dim)?.extract())?;
        }
        let strides = strides.as_ref().map(|_| &steps[..rank]);
        // SAFETY: the front vouches for the memory (see `View`), and operations check that outputs overlap no input.
        unsafe { from_raw(memory(*ordinal), *address, DTYPE_CODES[*dtype], &sizes[..rank], strides) }
            .map_err(|error| PyValueError::new_err(format!("`{name}` is not backed by usable memory: {error}")))
    }
}

pub fn memory(ordinal: isize) -> Memory {
    if ordinal < 0 { Memory::Host } else { Memory::Cuda }
}

/// Declares an argument type that is read from a Python `$given` by `$read`. A `ValueError` from that stays one.
macro_rules! argument {
    ($(#[$doc:meta])* $name:ident($value:ty), |$bound:ident: $given:ty| $read:expr) => {
        $(#[$doc])*
        pub struct $name(pub $value);

        impl<'py> FromPyObject<'_, 'py> for $name {
            type Error = PyErr;

            fn extract(given: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
                let $bound: $given = given.extract()?;
                $read.map(Self)
            }
        }
    };
}
pub(crate) use argument;

argument!(Input(Tensor<'static>), |view: View<'_>| view.tensor());
argument!(Output(TensorMut<'static>), |view: View<'_>| view.tensor_mut());

/// An optional argument.
pub fn optional(view: Option<View<'_>>) -> PyResult<Option<Tensor<'static>>> {
    view.map(|view| view.tensor()).transpose()
}

/// An optional result.
pub fn output(view: Option<View<'_>>) -> PyResult<Option<TensorMut<'static>>> {
    view.map(|view| view.tensor_mut()).transpose()
}

/// Where a call runs: `(GPU ordinal or -1 for the CPU, stream, most threads or SMs to use or 0 for all)`.
#[derive(Clone, Copy, FromPyObject)]
pub struct Context(isize, usize, usize);

impl Context {
    pub fn ordinal(self) -> isize {
        self.0
    }

    pub fn stream(self) -> usize {
        self.1
    }

    pub fn memory(self) -> Memory {
        memory(self.0)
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
