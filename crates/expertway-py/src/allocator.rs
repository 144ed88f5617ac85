//! Lets a pass of training allocate through the front, and hands its results back as the front's own tensors.

use expertway::{Allocate, Buffer, DType, Device, TensorMut, internal::DTYPE_CODES};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::callback::{call_back, waiting};
use crate::view::Context;

/// A function from a position in `DTYPE_CODES` and a shape to a new row-major tensor.
#[derive(FromPyObject)]
pub struct Allocator(Py<PyAny>);

/// A tensor of the front, with the shape and strides that it was allocated with.
struct Owner(Py<PyAny>, [Vec<usize>; 2]);

impl Allocator {
    /// Runs `pass` without the GIL. A buffer that it drops is freed before the next one is allocated.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        context: Context,
        pass: impl FnOnce(&Device, Allocate<'_>) -> expertway::Result<T> + Send,
    ) -> PyResult<T> {
        let device = context.device()?;
        waiting(py, || pass(&device, &|dtype, shape| self.allocate(context, dtype, shape)))
    }

    fn allocate(&self, context: Context, dtype: DType, shape: &[usize]) -> expertway::Result<Buffer> {
        let (tensor, address) = call_back(|py| {
            let tensor = self.0.call1(py, (DTYPE_CODES.iter().position(|&known| known == dtype), shape))?;
            let address = tensor.call_method0(py, pyo3::intern!(py, "data_ptr"))?.extract(py)?;
            Ok((tensor, address))
        })?;
        // SAFETY: the front has just allocated this memory. PyTorch reuses it only in stream order, once the tensor is gone.
        unsafe {
            let view = TensorMut::from_raw(context.memory(), address, dtype, shape, None)?;
            let layout = layout(view.as_tensor());
            Ok(Buffer::from_raw(view, Owner(tensor, layout)))
        }
    }
}

fn layout(tensor: expertway::Tensor<'_>) -> [Vec<usize>; 2] {
    [tensor.shape().to_vec(), tensor.strides().to_vec()]
}

/// A buffer that an [`Allocator`] gave. It reaches the front as the tensor that was allocated, or as a view of that.
pub struct Allocated(pub Buffer);

impl<'py> IntoPyObject<'py> for Allocated {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let viewed = layout(self.0.tensor());
        let foreign = |_| PyRuntimeError::new_err("a result was not allocated by the front");
        let Owner(tensor, allocated) = *self.0.into_owner().downcast().map_err(foreign)?;
        let tensor = tensor.into_bound(py);
        if viewed == allocated { Ok(tensor) } else { tensor.call_method1("as_strided", <(_, _)>::from(viewed)) }
    }
}
