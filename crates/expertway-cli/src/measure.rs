//! Times a call with cold caches, as a layer runs inside a model that is larger than they are.

use std::fs;
use std::hint::black_box;
use std::time::{Duration, Instant};

use expertway_jit::{DeviceBuffer, Event};
use memmap2::MmapMut;
use rayon::prelude::*;
use serde::Serialize;

use crate::Result;
use crate::machine::{Cuda, Machine};
use crate::memory::host_memory;

const MIN_FLUSH_BYTES: usize = 256 << 20;
const MIN_RUNS: usize = 5;
const MAX_RUNS: usize = 1000;
/// How long a GPU is timed for, flushes included.
const GPU_BUDGET: Duration = Duration::from_millis(100);
const CPU_BUDGET: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Timing {
    pub median_us: f64,
    pub p90_us: f64,
    pub runs: usize,
}

impl Timing {
    fn new(mut times: Vec<Duration>) -> Self {
        times.sort();
        let at = |percent: usize| times[times.len() * percent / 100].as_nanos() as f64 / 1e3;
        Self { median_us: at(50), p90_us: at(90), runs: times.len() }
    }
}

/// Owns the memory that is swept through the caches between runs.
pub enum Stopwatch<'m> {
    Cpu(MmapMut),
    Gpu(&'m Cuda, DeviceBuffer),
}

impl<'m> Stopwatch<'m> {
    /// With more streams the flush is longer, since it must outlast the host's queueing of their work.
    pub fn new(machine: &'m Machine, streams: usize) -> Result<Self> {
        if let Some(cuda) = &machine.cuda {
            let bytes = MIN_FLUSH_BYTES.max(2 * cuda.gpu.info().l2_bytes as usize) * streams.div_ceil(3).min(4);
            return Ok(Self::Gpu(cuda, DeviceBuffer::alloc(&cuda.gpu, bytes)?));
        }
        let l3 = fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").unwrap_or_default();
        let l3_bytes = l3.trim().trim_end_matches('K').parse::<usize>().unwrap_or(0) << 10;
        let mut memory = host_memory(MIN_FLUSH_BYTES.max(2 * l3_bytes))
            .map_err(|error| format!("cannot flush the caches between runs: {error}"))?;
        // Pages that were never written are all one page of zeros.
        memory.par_chunks_mut(1 << 21).for_each(|chunk| chunk.fill(1));
        Ok(Self::Cpu(memory))
    }

    pub fn method(&self) -> &'static str {
        match self {
            Self::Cpu(_) => "calls, with the caches flushed between them",
            Self::Gpu(..) => "CUDA graph replays, with L2 flushed between them",
        }
    }

    /// Times `call`, which has run before. It must use only memory that outlives this function.
    pub fn time(&self, call: impl FnMut() -> Result<()>) -> Result<Timing> {
        let Self::Gpu(cuda, _) = self else { return self.time_eagerly(call) };
        let graph = cuda.stream.capture(call)??;
        // SAFETY: the graph's memory outlives this function, which waits for the stream.
        self.time_eagerly(|| Ok(unsafe { graph.replay(&cuda.stream) }?))
    }

    /// The same, without making a graph of it.
    pub fn time_eagerly(&self, mut call: impl FnMut() -> Result<()>) -> Result<Timing> {
        match self {
            Self::Cpu(memory) => {
                let (began, mut times) = (Instant::now(), Vec::new());
                while times.len() < MIN_RUNS || (times.len() < MAX_RUNS && began.elapsed() < CPU_BUDGET) {
                    sweep(memory);
                    let start = Instant::now();
                    call()?;
                    times.push(start.elapsed());
                }
                Ok(Timing::new(times))
            }
            Self::Gpu(cuda, flush) => {
                repeat(cuda, &mut call, flush, 1)?;
                let start = Instant::now();
                repeat(cuda, &mut call, flush, MIN_RUNS)?;
                let runs = (GPU_BUDGET.div_duration_f64(start.elapsed()) * MIN_RUNS as f64) as usize;
                repeat(cuda, &mut call, flush, (runs / 4).min(MAX_RUNS))?;
                Ok(Timing::new(repeat(cuda, &mut call, flush, runs.clamp(MIN_RUNS, MAX_RUNS))?))
            }
        }
    }
}

/// Queues all runs before it waits, so that the host's time to launch one hides behind the flush before it.
fn repeat(
    Cuda { gpu, stream, .. }: &Cuda,
    call: &mut impl FnMut() -> Result<()>,
    flush: &DeviceBuffer,
    runs: usize,
) -> Result<Vec<Duration>> {
    let events = (0..runs).map(|_| Ok([Event::new(gpu)?, Event::new(gpu)?])).collect::<Result<Vec<_>>>()?;
    for [start, end] in &events {
        flush.fill(0, stream)?;
        start.record(stream)?;
        call()?;
        end.record(stream)?;
    }
    stream.synchronize()?;
    events.iter().map(|[start, end]| Ok(end.elapsed_since(start)?)).collect()
}

/// Reads every cache line of `memory` on all threads. Each thread follows several streams, which keeps more reads in
/// flight than one stream does.
pub fn sweep(memory: &[u8]) {
    const LINE: usize = 64;
    const STREAMS: usize = 8;
    const STREAM_BYTES: usize = 1 << 16;
    memory.par_chunks_exact(STREAMS * STREAM_BYTES).for_each(|chunk| {
        let mut sum = 0u8;
        for offset in (0..STREAM_BYTES).step_by(LINE) {
            for stream in 0..STREAMS {
                sum ^= chunk[stream * STREAM_BYTES + offset];
            }
        }
        black_box(sum);
    });
}
