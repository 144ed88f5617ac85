//! Keeps a rank's kernels in order when its calls come on different streams.

use std::sync::Arc;

use expertway_jit::{Event, Gpu, Stream};

use crate::base::Result;
use crate::exchange::intranode::notifier::FailureNotifier;
use crate::runtime::Cuda;

pub(crate) struct StreamOrder {
    pub gpu: Arc<Gpu>,
    /// The end of the last call that was not captured, and that call's stream.
    end: Event,
    stream: Stream,
    /// Whether kernels may have been queued that `end` does not cover.
    has_unordered: bool,
}

impl StreamOrder {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let (gpu, stream) = (cuda.gpu().clone(), cuda.stream);
        let stream_order = Self { end: Event::untimed(&gpu)?, gpu, stream, has_unordered: false };
        stream_order.mark().map(|()| stream_order)
    }

    /// Starts a call, and returns whether it is being captured. A graph's order is up to whoever replays it.
    pub fn enter(&mut self, cuda: &Cuda) -> Result<bool> {
        // SAFETY: a device's stream is live whenever it is used.
        unsafe {
            if self.gpu.is_capturing(cuda.stream)? {
                self.has_unordered = true;
                return Ok(true);
            }
            if std::mem::replace(&mut self.stream, cuda.stream) != cuda.stream {
                self.end.hold_back(cuda.stream)?;
            }
        }
        Ok(false)
    }

    /// Records that a call's kernels are not ordered with the others.
    pub fn allow_unordered(&mut self) {
        self.has_unordered = true;
    }

    /// Records how far the current call has come.
    pub fn mark(&self) -> Result<()> {
        // SAFETY: the stream is that call's.
        Ok(unsafe { self.end.record_on(self.stream) }?)
    }

    /// Waits for the last mark.
    pub fn wait(&self, notifier: &FailureNotifier) -> Result<()> {
        notifier.wait_for(&self.end)
    }

    /// Waits for all of this rank's kernels. If it can, it avoids waiting for other ranks in the same CUDA context.
    pub fn finish(&self, notifier: &FailureNotifier) -> Result<()> {
        self.wait(notifier)?;
        if self.has_unordered {
            self.gpu.synchronize()?;
        }
        Ok(())
    }
}
