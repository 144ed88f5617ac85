//! Reads and allocates the tensors of one call, and orders its stream after the caller's.

use std::sync::{Mutex, PoisonError};

use expertway::internal::DTYPE_CODES;
use expertway::internal::jit::{Event, Gpu, Stream};
use expertway::{DType, Device, Memory, Tensor, TensorMut};
use pyo3::types::{PyList, PyTuple};
use pyo3::{intern, prelude::*};

use crate::callback::{ExchangeMemory, waiting};
use crate::dlpack::Layout;
use crate::error::exception;
use crate::group::Group;
use crate::reader::{Reader, field};
use crate::view::{Context, FromRaw, Input, MAX_RANK, argument};

pub type Object<'py> = Bound<'py, PyAny>;

/// Makes the later work of `stream` wait for the present end of `until`. Both are PyTorch's, on the GPU of `context`.
fn make_wait(context: Context, stream: usize, until: usize) -> expertway::Result<()> {
    static SPARE: Mutex<Vec<(isize, Event)>> = Mutex::new(Vec::new());
    let (spare, ordinal) = (|| SPARE.lock().unwrap_or_else(PoisonError::into_inner), context.ordinal());
    let known = {
        let mut spare = spare();
        spare.iter().position(|&(gpu, _)| gpu == ordinal).map(|found| spare.swap_remove(found).1)
    };
    let event = known.map_or_else(|| Event::untimed(&Gpu::primary(ordinal as usize)?), Ok)?;
    let [stream, until] = [stream, until].map(|raw| Stream(std::ptr::with_exposed_provenance_mut(raw)));
    // SAFETY: the front passes live streams of the primary context.
    unsafe { event.record_on(until).and_then(|()| event.hold_back(stream)) }?;
    spare().push((ordinal, event));
    Ok(())
}

/// As PyTorch's `wait_stream`, at a fraction of its cost.
#[pyfunction]
pub fn wait_stream(py: Python<'_>, context: Context, stream: usize, until: usize) -> PyResult<()> {
    waiting(py, || make_wait(context, stream, until))
}

/// Where a call's kernels run, and the caller's stream if they must follow that.
#[derive(Clone, Copy)]
pub struct Place {
    pub context: Context,
    follows: Option<usize>,
}

impl Place {
    /// Comes before each launch, since memory from the caller's stream is free only after the work queued there.
    pub fn follow(self) -> expertway::Result<()> {
        self.follows.map_or(Ok(()), |caller| make_wait(self.context, self.context.stream(), caller))
    }
}

/// The front's `StreamScope`, whose lists keep every tensor alive for as long as the call needs it.
pub struct Scope<'py> {
    front: Bound<'py, PyAny>,
    pub place: Place,
    reader: Bound<'py, Reader>,
    dtypes: Bound<'py, PyAny>,
    new_strided: Bound<'py, PyAny>,
    given: Bound<'py, PyList>,
    made: Bound<'py, PyList>,
}

impl<'py> FromPyObject<'_, 'py> for Scope<'py> {
    type Error = PyErr;

    fn extract(front: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let [context, follows, reader, dtypes, new_strided, given, made] =
            field!(front.[context, follows, reader, dtypes, new_strided, tensors, made]);
        let place = Place { context: context.extract()?, follows: follows.extract()? };
        let (reader, given, made) = (reader.cast_into()?, given.cast_into()?, made.cast_into()?);
        Ok(Self { front: front.to_owned(), place, reader, dtypes, new_strided, given, made })
    }
}

argument!(
    /// One of the library's types, given by its position in `DTYPE_CODES`.
    Code(DType), |code: usize| Ok(DTYPE_CODES[code])
);

/// A tensor that has just been allocated.
pub struct New<'py> {
    pub tensor: Bound<'py, PyAny>,
    memory: Memory,
    address: usize,
}

impl New<'_> {
    /// Its memory as a row-major tensor.
    ///
    /// # Safety
    /// That is no larger than the allocation.
    pub unsafe fn view<T>(&self, from_raw: FromRaw<T>, dtype: DType, shape: &[usize]) -> PyResult<T> {
        // SAFETY: the caller's promise, and the scope keeps the tensor.
        unsafe { from_raw(self.memory, self.address, dtype, shape, None) }.map_err(exception)
    }
}

/// A new tensor, and where the library writes it.
pub type Made<'py> = (Bound<'py, PyAny>, TensorMut<'static>);

impl<'py> Scope<'py> {
    pub fn py(&self) -> Python<'py> {
        self.front.py()
    }

    /// The call's device, which across nodes takes its scratch from the front.
    pub fn device(&self, group: &Group) -> PyResult<Device> {
        let (front, context) = (&self.front, self.place.context);
        if group.0.nodes().len() == 1 {
            return context.device();
        }
        field!(front.allocate).extract::<ExchangeMemory>()?.device(self.py(), context)
    }

    pub fn torch_dtype(&self, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
        self.dtypes.get_item(DTYPE_CODES.iter().position(|&known| known == dtype))
    }

    /// One of the caller's tensors, or a contiguous copy. With `dtype`, its bytes are taken for that type.
    pub fn dense(&self, name: &str, tensor: &Bound<'py, PyAny>, dtype: Option<DType>) -> PyResult<Tensor<'static>> {
        self.read(name, tensor, false, dtype)
    }

    pub fn optional(&self, name: &str, tensor: Option<&Bound<'py, PyAny>>) -> PyResult<Option<Tensor<'static>>> {
        tensor.map(|tensor| self.dense(name, tensor, None)).transpose()
    }

    /// The same as a matrix, whose rows kernels can move in vectors.
    pub fn rows(&self, name: &str, tensor: &Bound<'py, PyAny>, dtype: Option<DType>) -> PyResult<Tensor<'static>> {
        self.read(name, tensor, true, dtype)
    }

    /// Whatever is not ordinary and contiguous goes to the front, which describes, copies or refuses it.
    fn read(
        &self,
        name: &str,
        tensor: &Bound<'py, PyAny>,
        as_rows: bool,
        dtype: Option<DType>,
    ) -> PyResult<Tensor<'static>> {
        let reader = self.reader.get();
        let layout = if dtype.is_some() { reader.layout_of_any_type(tensor) } else { reader.layout(tensor) };
        let is_readable = |layout: &Layout| {
            layout.ordinal == self.place.context.ordinal()
                && layout.is_contiguous()
                && (!as_rows || layout.is_vector_aligned())
        };
        let layout = layout.filter(is_readable).map(|layout| match (as_rows, dtype) {
            (false, None) => layout,
            _ => layout.as_matrix(dtype.unwrap_or(layout.dtype)),
        });
        // SAFETY: the scope keeps the tensor, and operations check that outputs overlap no input.
        if let Some(view) = layout.and_then(|layout| unsafe { layout.view(Tensor::from_raw) }) {
            return self.given.append(tensor).map(|()| view);
        }
        let dtype = dtype.map(|dtype| self.torch_dtype(dtype)).transpose()?;
        Ok(self.front.call_method1(intern!(self.py(), "read"), (name, tensor, as_rows, dtype))?.extract::<Input>()?.0)
    }

    /// One of the caller's tensors that is written in place.
    pub fn output(&self, name: &str, tensor: &Bound<'py, PyAny>) -> PyResult<TensorMut<'static>> {
        self.given.append(tensor)?;
        self.reader.get().for_call(self.place.context).output(name, tensor)
    }

    /// `dtype` is PyTorch's. `strides` of `None` means row-major.
    pub fn allocate(
        &self,
        dtype: &Bound<'py, PyAny>,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> PyResult<New<'py>> {
        let (py, mut steps) = (self.py(), [1usize; MAX_RANK]);
        for dim in (1..shape.len()).rev() {
            steps[dim - 1] = steps[dim].saturating_mul(shape[dim].max(1));
        }
        let strides = PyTuple::new(py, strides.unwrap_or(&steps[..shape.len()]))?;
        let tensor = self.new_strided.call1((PyTuple::new(py, shape)?, strides, dtype))?;
        self.made.append(&tensor)?;
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        Ok(New { tensor, memory: self.place.context.memory(), address })
    }

    pub fn empty(&self, dtype: DType, shape: &[usize]) -> PyResult<Made<'py>> {
        let new = self.allocate(&self.torch_dtype(dtype)?, shape, None)?;
        // SAFETY: that is what has been allocated.
        let view = unsafe { new.view(TensorMut::from_raw, dtype, shape) }?;
        Ok((new.tensor, view))
    }

    /// Both parts of a result that may not be wanted.
    pub fn empty_if(
        &self,
        is_wanted: bool,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<(Option<Bound<'py, PyAny>>, Option<TensorMut<'static>>)> {
        Ok(is_wanted.then(|| self.empty(dtype, shape)).transpose()?.unzip())
    }

    /// Bytes that the handle of the scope's dispatch keeps.
    pub fn route_memory(&self, bytes: usize) -> PyResult<Bytes> {
        let (front, memory) = (&self.front, self.place.context.memory());
        if bytes == 0 {
            return Ok(Bytes { memory, address: 0, len: 0 });
        }
        let New { tensor, address, .. } = self.allocate(&self.torch_dtype(DType::U8)?, &[bytes], None)?;
        field!(front.route_memory).cast::<PyList>()?.append(tensor).map(|()| Bytes { memory, address, len: bytes })
    }
}

/// The part of a route's memory that has not been given out.
pub struct Bytes {
    memory: Memory,
    address: usize,
    pub len: usize,
}

impl Bytes {
    /// Gives out the first `len`, or all if there are fewer.
    pub fn take(&mut self, len: usize) -> PyResult<TensorMut<'static>> {
        let (address, len) = (self.address, len.min(self.len));
        (self.address, self.len) = (address + len, self.len - len);
        // SAFETY: the handle keeps the memory, and nothing else has been given this part.
        unsafe { TensorMut::from_raw(self.memory, address, DType::U8, &[len], None) }.map_err(exception)
    }
}
