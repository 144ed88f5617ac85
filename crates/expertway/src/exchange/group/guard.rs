//! Keeps a group to one thread at a time.
//!
//! A lock would not do: each rank's threads would take it in a different order, so their calls would not match.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
};

use crate::base::error::{Error, Result};

/// The thread that is in a call, if any.
#[derive(Default)]
pub(crate) struct ThreadGuard(Mutex<Option<ThreadId>>);

/// Lasts for a call. One that lies within another call of the same thread has nothing to give back.
pub(crate) struct Admission<'c>(Option<&'c ThreadGuard>);

impl ThreadGuard {
    pub fn admit(&self) -> Result<Admission<'_>> {
        let (own, mut inside) = (thread::current().id(), self.lock());
        match *inside {
            None => {
                *inside = Some(own);
                Ok(Admission(Some(self)))
            }
            Some(thread) if thread == own => Ok(Admission(None)),
            Some(_) => Err(Error::Group(TWO_THREADS.into())),
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<ThreadId>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.0.inspect(|guard| *guard.lock() = None);
    }
}

/// Why a second thread is refused.
pub const TWO_THREADS: &str =
    "two threads are calling one group at once, so ranks cannot keep their calls in one order; give each its own group";
