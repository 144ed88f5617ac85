//! How a host thread waits for other ranks.

use std::cell::Cell;
use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

/// A wait shorter than this never sleeps, since waking up takes about as long.
const EAGER: Duration = Duration::from_micros(300);
/// The same for a wait on a GPU, which stands idle for as long as the host oversleeps.
const EAGER_FOR_GPU: Duration = Duration::from_millis(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
const INTERRUPT_PERIOD: Duration = Duration::from_millis(50);

static INTERRUPT: OnceLock<fn() -> bool> = OnceLock::new();

thread_local! {
    static INTERRUPTING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside [`call_out`], and so in the middle of a call of some group.
pub(crate) fn is_interrupting() -> bool {
    INTERRUPTING.get()
}

/// Runs the caller's code in the middle of a call. Its signal handlers may run there.
pub(crate) fn call_out<T>(call: impl FnOnce() -> T) -> T {
    let outer = INTERRUPTING.replace(true);
    let outcome = call();
    INTERRUPTING.set(outer);
    outcome
}

/// Sets a function that long waits call on their own thread, and that ends the wait by returning true.
pub fn set_interrupt(interrupted: fn() -> bool) {
    INTERRUPT.get_or_init(|| interrupted);
}

pub(crate) struct Waiter {
    eager: Duration,
    last_look: Instant,
    last_asked: Instant,
}

impl Waiter {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { eager: EAGER, last_look: now, last_asked: now }
    }

    pub fn for_gpu() -> Self {
        Self { eager: EAGER_FOR_GPU, ..Self::new() }
    }

    /// Lets other threads run. Returns the length of a wait that was `waited`, or `None` if it has been interrupted.
    pub fn pause(&mut self, waited: Duration) -> Option<Duration> {
        if waited < self.eager {
            thread::yield_now()
        } else {
            thread::sleep(LONGEST_SLEEP.min(waited / 8))
        }
        let now = Instant::now();
        if now - self.last_asked >= INTERRUPT_PERIOD {
            self.last_asked = now;
            if call_out(|| INTERRUPT.get().is_some_and(|interrupted| interrupted())) {
                return None;
            }
        }
        Some(waited + (now - std::mem::replace(&mut self.last_look, now)))
    }
}
