//! What an exchange between nodes takes from the front: memory, and on the CPU a routing to move it.

use expertway::internal::jit::Transfer;
use expertway::internal::network::HostTransport;
use expertway::{Device, Result};
use pyo3::prelude::*;

use crate::callback::call_back;
use crate::view::Context;

/// `allocate` is given a number of bytes and whether they belong to a route, and returns a tensor.
pub fn device_with(context: Context, allocate: Option<Py<PyAny>>) -> PyResult<Device> {
    let device = context.device()?;
    let Some(allocate) = allocate else { return Ok(device) };
    let allocator = move |bytes, for_route| {
        call_back(|py| {
            let tensor = allocate.call1(py, (bytes, for_route))?;
            Ok((tensor.call_method0(py, "data_ptr")?.extract(py)?, Box::new(tensor) as Box<dyn Send + Sync>))
        })
    };
    // SAFETY: the front vouches for the memory, as it does for a view's.
    Ok(unsafe { device.with_allocator(allocator) })
}

/// An object with the methods of the trait.
pub struct FrontTransport(pub Py<PyAny>);

impl HostTransport for FrontTransport {
    fn start(&self, transfers: &[Transfer]) -> Result<()> {
        let plain: Vec<_> = transfers.iter().map(|each| (each.peer, each.sends, each.address, each.bytes)).collect();
        call_back(|py| self.0.call_method1(py, "start", (plain,)).map(drop))
    }

    fn wait(&self, batches: u64) -> Result<Option<(usize, bool)>> {
        call_back(|py| self.0.call_method1(py, "wait", (batches,))?.extract(py))
    }

    fn close(&self) {
        Python::try_attach(|py| {
            let raised = PyErr::take(py);
            self.0.call_method0(py, "close").err().into_iter().for_each(|error| error.write_unraisable(py, None));
            raised.into_iter().for_each(|error| error.restore(py));
        });
    }
}
