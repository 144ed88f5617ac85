//! The threads that CPU operations run on.

use std::ffi::{c_uint, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, Mutex, PoisonError};
use std::{hint, io, process, ptr, thread};

use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};

const MAX_THREADS: usize = 1024;
/// How often a thread polls for the end of a phase before it starts to give up its core.
const SPINS: usize = 1 << 10;
/// The addresses that must be free for a thread to start. glibc reserves 64 MiB of them for the thread's heap.
const START_BYTES: usize = 96 << 20;
/// What a thread allocates later, for its GEMMs.
const BUFFER_BYTES: usize = 1 << 20;

static REQUESTED: AtomicUsize = AtomicUsize::new(0);

/// Sets how many threads a CPU call uses, the caller's included, up to 1024. 0 means one for each available core.
pub fn set_cpu_threads(threads: usize) {
    REQUESTED.store(threads.min(MAX_THREADS), Ordering::Relaxed);
}

/// A number of tasks, and the function that does the task with a given index.
pub(crate) type Phase<'a> = (usize, &'a (dyn Fn(usize) + Sync));

/// The threads of one call.
#[derive(Clone, Copy)]
pub(crate) struct Team(usize);

impl Team {
    /// Every thread if they are `needed`, and otherwise the caller alone. There is no size in between, because OpenMP
    /// stops and starts threads whenever the size of its team changes.
    pub fn new(needed: bool) -> Self {
        Self(match REQUESTED.load(Ordering::Relaxed) {
            _ if !needed => 1,
            0 => Process::current().cores,
            threads => threads,
        })
    }

    pub fn size(self) -> usize {
        self.0
    }

    /// Does every task. A task starts only when all those of earlier phases have ended, and sees what they wrote.
    ///
    /// Threads claim tasks in order and wait only for tasks that are under way, so any number of them can finish.
    pub fn run(self, phases: &[Phase<'_>]) {
        let (claimed, ended) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = || {
            let (mut next, mut first) = (claimed.fetch_add(1, Ordering::Relaxed), 0);
            for &(tasks, task) in phases {
                while next < first + tasks {
                    wait_for(&ended, first);
                    let count = CountOnDrop(&ended);
                    task(next - first);
                    drop(count);
                    next = claimed.fetch_add(1, Ordering::Relaxed);
                }
                first += tasks;
            }
        };
        if self.0 > 1 { Process::current().run_on(self.0, &work) } else { work() }
    }

    /// Cuts `0..items` into ranges of `task_items`, and does `work` on each as a task.
    pub fn run_ranges(self, items: usize, task_items: usize, work: impl Fn(Range<usize>) + Sync) {
        self.run(&[(items.div_ceil(task_items), &|task| work(task * task_items..items.min((task + 1) * task_items)))]);
    }
}

/// Counts a task even if it unwinds, so that no thread waits for it for ever.
struct CountOnDrop<'a>(&'a AtomicUsize);

impl Drop for CountOnDrop<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Release);
    }
}

fn wait_for(counter: &AtomicUsize, value: usize) {
    let mut polls = 0;
    while counter.load(Ordering::Acquire) < value {
        polls += 1;
        if polls < SPINS { hint::spin_loop() } else { thread::yield_now() }
    }
}

/// `GOMP_parallel(function, argument, threads, flags)`, which GNU, LLVM and Intel OpenMP all export.
type OpenMp = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// What does not survive `fork`. A child leaves its parent's alone, lock included, and makes its own.
struct Process {
    id: u32,
    cores: usize,
    /// The OpenMP runtime that the program has loaded. Its threads spin for milliseconds after each of PyTorch's
    /// operations, so other threads would have to fight them for the cores.
    openmp: Option<OpenMp>,
    pool: Mutex<Option<Arc<ThreadPool>>>,
}

impl Process {
    fn current() -> &'static Self {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
        let id = process::id();
        loop {
            let seen = CURRENT.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some(process) = unsafe { seen.as_ref() }.filter(|process| process.id == id) {
                return process;
            }
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let openmp = if seen.is_null() { loaded_openmp() } else { None };
            let fresh = Box::into_raw(Box::new(Self { id, cores, openmp, pool: Mutex::new(None) }));
            // A thread that loses this race leaks a few bytes, and takes the winner's on the next turn.
            let _ = CURRENT.compare_exchange(seen, fresh, Ordering::Release, Ordering::Relaxed);
        }
    }

    /// Calls `work` on the caller's thread and on up to `threads - 1` others.
    fn run_on(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        extern "C" fn call(work: *mut c_void) {
            // SAFETY: this is the pointer to `work` that is passed below.
            unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
        }
        if let Some(parallel) = self.openmp {
            // SAFETY: `work` may be shared between threads, and the call returns when all of them are done with it.
            unsafe { parallel(call, (&raw const work).cast_mut().cast(), threads as c_uint, 0) }
        } else if let Some(pool) = self.pool(threads - 1) {
            pool.in_place_scope(|scope| {
                (1..threads).for_each(|_| scope.spawn(|_| work()));
                work();
            });
        } else {
            work();
        }
    }

    fn pool(&self, threads: usize) -> Option<Arc<ThreadPool>> {
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        if pool.as_ref().is_none_or(|pool| pool.current_num_threads() != threads) {
            *pool = start_pool(threads).map(Arc::new);
        }
        pool.clone()
    }
}

/// A worker that the system has no room for is left out, and the others take its jobs. `None` if it has room for none.
fn start_pool(threads: usize) -> Option<ThreadPool> {
    let mut started = 0;
    let spawn = |worker: ThreadBuilder| {
        if worker.index() == started && start(worker) {
            started += 1;
        }
        if started == 0 { Err(io::ErrorKind::OutOfMemory.into()) } else { Ok(()) }
    };
    ThreadPoolBuilder::new().num_threads(threads).spawn_handler(spawn).build().ok()
}

/// Under `ulimit -v`, threads that took the last addresses would make the next allocation abort the process.
fn start(worker: ThreadBuilder) -> bool {
    let (index, has_heap) = (worker.index(), Arc::new(Barrier::new(2)));
    let signal = has_heap.clone();
    let run = move || {
        drop(hint::black_box(Box::new(index)));
        signal.wait();
        worker.run()
    };
    let starts = has_addresses(START_BYTES + index * BUFFER_BYTES)
        && thread::Builder::new().name(format!("expertway-{index}")).spawn(run).is_ok();
    if starts {
        has_heap.wait();
    }
    starts
}

fn has_addresses(bytes: usize) -> bool {
    // SAFETY: makes a mapping that nothing can read or write, and removes it.
    unsafe {
        let place = libc::mmap(ptr::null_mut(), bytes, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
        place != libc::MAP_FAILED && libc::munmap(place, bytes) == 0
    }
}

/// `None` in a forked process too, where GNU OpenMP would wait for the threads of the parent.
#[cfg(target_os = "linux")]
fn loaded_openmp() -> Option<OpenMp> {
    const FORKED_WITHOUT_EXEC: u64 = 0x40;
    let stat = std::fs::read_to_string("/proc/self/stat").ok()?;
    let flags: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()?;
    if flags & FORKED_WITHOUT_EXEC != 0 {
        return None;
    }
    // SAFETY: the name ends in a zero, and the symbol is null or has this signature.
    unsafe {
        std::mem::transmute::<*mut c_void, Option<OpenMp>>(libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr()))
    }
}

#[cfg(not(target_os = "linux"))]
fn loaded_openmp() -> Option<OpenMp> {
    None
}
