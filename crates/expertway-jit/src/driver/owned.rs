//! The lifetime of what the driver creates.

use std::{ptr, sync::Arc};

use super::api::{Driver, Handle};
use crate::{Gpu, Result};

type Destroy = unsafe fn(&Driver, Handle) -> Result<()>;

/// A driver object that is destroyed, in its context, on drop.
#[derive(Debug)]
pub(super) struct Owned {
    pub gpu: Arc<Gpu>,
    pub handle: Handle,
    destroy: Destroy,
}

// SAFETY: memory, streams, events and graphs may be used from any thread.
unsafe impl Send for Owned {}
// SAFETY: several threads may use them at once, except a graph, whose only use is itself unsafe.
unsafe impl Sync for Owned {}

impl Owned {
    /// # Safety
    /// If `create` succeeds, it has written a new handle of the kind that `destroy` takes.
    pub unsafe fn new(
        gpu: &Arc<Gpu>,
        destroy: Destroy,
        create: impl FnOnce(&Driver, &mut Handle) -> Result<()>,
    ) -> Result<Self> {
        let mut handle = ptr::null_mut();
        gpu.with_context(|driver| create(driver, &mut handle))?;
        Ok(Self { gpu: gpu.clone(), handle, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`; the handle is destroyed once.
        let _ = self.gpu.with_context(|driver| unsafe { (self.destroy)(driver, self.handle) });
    }
}
