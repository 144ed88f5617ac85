//! The transport that the front gives to CPU ranks of several nodes.

use expertway::Result;
use expertway::internal::network::{Chunk, HostTransport};
use pyo3::prelude::*;

use crate::callback::call_back;

/// An object with the methods of the trait.
pub struct FrontTransport(pub Py<PyAny>);

impl HostTransport for FrontTransport {
    fn start(&self, chunks: &[Chunk]) -> Result<()> {
        let plain: Vec<_> = chunks.iter().map(|each| (each.peer, each.sends, each.address, each.bytes)).collect();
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
