//! The threads of a command. One that the system refuses is an error, and not a panic.

use std::error::Error;
use std::sync::OnceLock;
use std::thread::Builder;
use std::{io, thread};

use rayon::{ThreadBuilder, ThreadPoolBuilder};

use crate::Result;
use crate::memory::{keep_spare, share_one_heap_if_limited};

/// A thread's stack, and its buffers for GEMMs.
const THREAD_BYTES: usize = 3 << 20;

/// Keeps memory free for threads that will start later.
pub fn expect_threads(count: usize) -> Result<()> {
    keep_spare(count * THREAD_BYTES)
}

/// Starts rayon's global pool, which measures the machine's peak rates, and gives the layer as many threads.
pub(super) fn start_pool() -> Result<()> {
    static PROBLEM: OnceLock<Option<String>> = OnceLock::new();
    let spawn = |worker: ThreadBuilder| {
        // The library keeps a pool of the same size.
        expect_threads(1).map_err(io::Error::other)?;
        Builder::new().spawn(|| worker.run()).map(drop)
    };
    let problem = PROBLEM.get_or_init(|| {
        share_one_heap_if_limited();
        // An error without a source says that the pool runs already.
        Some(ThreadPoolBuilder::new().spawn_handler(spawn).build_global().err()?.source()?.to_string())
    });
    if let Some(problem) = problem {
        return Err(format!("cannot start as many threads as RAYON_NUM_THREADS or the cores ask for: {problem}").into());
    }
    expertway::internal::set_cpu_threads(rayon::current_num_threads());
    Ok(())
}

/// Runs `body` for each item on a thread of its own. They wait for each other, so either all of them run or none does.
pub fn on_threads<W: Send, T: Send>(
    work: impl IntoIterator<Item = W>,
    body: impl Fn(W) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let all_started = OnceLock::<bool>::new();
    thread::scope(|scope| {
        let spawn = |work| Builder::new().spawn_scoped(scope, || all_started.wait().then(|| body(work)));
        let threads: io::Result<Vec<_>> = work.into_iter().map(spawn).collect();
        all_started.get_or_init(|| threads.is_ok());
        let threads = threads.map_err(|error| format!("cannot start a thread for each rank: {error}"))?;
        threads.into_iter().map(|thread| thread.join().ok().flatten().ok_or("a rank's thread has failed")?).collect()
    })
}
