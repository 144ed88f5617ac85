//! Keeps a group to one thread at a time.
//!
//! A lock would not do: each rank's threads would take it in a different order, so their calls would not match.

use std::sync::{Mutex, PoisonError};
use std::thread;
use std::thread::ThreadId;

use crate::base::{Error, Result};

const TWO_THREADS: &str =
    "two threads are calling one group at once, so ranks cannot keep their calls in one order; give each its own group";

/// The thread that is in a call, if any, and how many of its calls are nested.
#[derive(Default)]
pub(crate) struct ThreadGuard(Mutex<Option<(ThreadId, usize)>>);

/// Exits the guard when it is dropped.
pub(crate) struct Admission<'g>(&'g ThreadGuard);

impl ThreadGuard {
    pub fn admit(&self) -> Result<Admission<'_>> {
        self.enter().map(|()| Admission(self))
    }

    pub fn enter(&self) -> Result<()> {
        let (own, mut inside) = (thread::current().id(), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let (thread, depth) = inside.get_or_insert((own, 0));
        (*thread == own).then(|| *depth += 1).ok_or_else(|| Error::Group(TWO_THREADS.into()))
    }

    pub fn exit(&self) {
        let mut inside = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *inside = inside.filter(|&(_, depth)| depth > 1).map(|(thread, depth)| (thread, depth - 1));
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.0.exit();
    }
}
