//! Keeps a rank's kernels in order when its calls come on different streams.

use std::sync::Arc;

use expertway_jit::{Event, Gpu, Stream};

use crate::{base::error::Result, exchange::intranode::notifier::Notices, runtime::cuda::Cuda};

pub(crate) struct Queue {
    gpu: Arc<Gpu>,
    /// The end of the last call that was not captured, and that call's stream.
    end: Event,
    stream: Stream,
    /// Whether there may be kernels that `end` does not follow.
    has_strays: bool,
}

impl Queue {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let (gpu, stream) = (cuda.gpu().clone(), cuda.stream);
        let queue = Self { end: Event::untimed(&gpu)?, gpu, stream, has_strays: false };
        queue.mark().map(|()| queue)
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Starts a call, and returns whether it is being captured. A graph's order is up to whoever replays it.
    pub fn enter(&mut self, cuda: &Cuda) -> Result<bool> {
        // SAFETY: a device's stream is live whenever it is used.
        unsafe {
            if self.gpu.is_capturing(cuda.stream)? {
                self.has_strays = true;
                return Ok(true);
            }
            if std::mem::replace(&mut self.stream, cuda.stream) != cuda.stream {
                self.end.hold_back(cuda.stream)?;
            }
        }
        Ok(false)
    }

    /// Notes a call that is in no order with the others.
    pub fn stray(&mut self) {
        self.has_strays = true;
    }

    /// Notes how far the call that has entered has come.
    pub fn mark(&self) -> Result<()> {
        // SAFETY: the stream is that call's.
        Ok(unsafe { self.end.record_on(self.stream) }?)
    }

    /// Waits for the last mark.
    pub fn wait(&self, notices: &Notices) -> Result<()> {
        notices.wait_for(&self.end)
    }

    /// Waits for all of this rank's kernels. Where it can, it does not wait for other ranks' in the same context.
    pub fn finish(&self, notices: &Notices) -> Result<()> {
        self.wait(notices)?;
        if self.has_strays {
            self.gpu.synchronize()?;
        }
        Ok(())
    }
}
