//! Several ranks in this process: threads on the CPU, or streams spread over the GPUs.

use std::sync::{Barrier, Mutex, PoisonError};
use std::time::Duration;
use std::{env, fmt};

use expertway::internal::network::{Plan, planned_window_bytes};
use expertway::{ExpertGroup, GroupConfig, LayerConfig, Sizes};
use expertway_jit::{Event, Gpu};

use crate::Result;
use crate::machine::{Choice, Cuda, Machine, expect_threads, on_threads};
use crate::measure::{Stopwatch, Timing};
use crate::memory::{require_mapping, resident_shared_bytes};

/// Streams that share a hardware queue block each other, and a GPU has at most 32 queues.
const RANKS_PER_GPU: usize = 16;
/// A window on the CPU has room for float32 rows, and those here are bfloat16.
const HOST_WINDOW_FACTOR: usize = 2;
const QUEUES_VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

pub struct Ranks {
    pub machines: Vec<Machine>,
    /// How many they are spread over.
    pub gpus: usize,
}

impl Ranks {
    /// `auto` takes the GPUs in turn.
    pub fn open(choice: Choice, count: usize) -> Result<Self> {
        if count > 1 && env::var_os(QUEUES_VARIABLE).is_none() {
            // SAFETY: the command has started no thread yet.
            unsafe { env::set_var(QUEUES_VARIABLE, "32") };
        }
        let mut machines = vec![Machine::open(choice)?];
        let first = machines[0].cuda.as_ref().map(|cuda| cuda.ordinal);
        let gpus = match first {
            Some(first) if choice == Choice::Auto => count.min(Gpu::count()? - first),
            _ => usize::from(first.is_some()),
        };
        if gpus > 0 && count > gpus * RANKS_PER_GPU {
            return Err(format!(
                "`--ranks` is {count}, but at most {RANKS_PER_GPU} can share a GPU; try `--device cpu`"
            )
            .into());
        }
        // Each rank has a thread, and its group another.
        expect_threads(2 * count)?;
        for rank in 1..count {
            machines.push(first.map_or_else(|| Machine::open(Choice::Cpu), |first| Machine::gpu(first + rank % gpus))?);
        }
        expertway::internal::set_cpu_threads(rayon::current_num_threads().div_ceil(count));
        Ok(Self { machines, gpus })
    }

    /// Refuses windows that the host has no room for.
    pub fn require_windows(&self, layer: &LayerConfig, max_tokens: usize) -> Result<()> {
        if self.gpus > 0 {
            return Ok(());
        }
        let (count, config) =
            (self.machines.len(), GroupConfig::new(layer.experts, max_tokens, layer.hidden, layer.top_k));
        let used = count * planned_window_bytes(&config, &Plan::new(vec![(0..count).collect()], 0));
        require_mapping(HOST_WINDOW_FACTOR * used, used)
    }

    /// A group with worst-case sizes, so that one thread can queue the work of all GPU ranks.
    pub fn join(&self, layer: &LayerConfig, max_tokens: usize) -> Result<Vec<ExpertGroup>> {
        self.require_windows(layer, max_tokens)?;
        let config = GroupConfig::new(layer.experts, max_tokens, layer.hidden, layer.top_k).sizes(Sizes::Worst);
        let config = if self.gpus > 0 { config.timeout(Duration::from_secs(10)) } else { config };
        let (barrier, messages) =
            (Barrier::new(self.machines.len()), Mutex::new(vec![Vec::new(); self.machines.len()]));
        on_threads(self.machines.iter().enumerate(), |(rank, machine)| {
            let all_gather = |message: &[u8]| {
                let lock = || messages.lock().unwrap_or_else(PoisonError::into_inner);
                lock()[rank] = message.to_vec();
                barrier.wait();
                let all = lock().concat();
                barrier.wait();
                Ok(all)
            };
            Ok(ExpertGroup::new(&machine.device, config, rank, all_gather)?)
        })
    }

    fn streams(&self) -> impl Iterator<Item = &Cuda> {
        self.machines.iter().filter_map(|machine| machine.cuda.as_ref())
    }

    fn queue<'w, W: Send, T: Send>(
        &self,
        work: &'w mut [W],
        queue: impl Fn(&'w mut W) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        if self.gpus > 0 || work.len() == 1 { work.iter_mut().map(queue).collect() } else { on_threads(work, queue) }
    }

    fn finish(&self, groups: &[ExpertGroup]) -> Result<()> {
        self.streams().try_for_each(|cuda| cuda.stream.synchronize())?;
        Ok(groups.iter().try_for_each(ExpertGroup::check)?)
    }

    /// Does each rank's work once, to its end.
    pub fn run<'w, W: Send, T: Send>(
        &self,
        groups: &[ExpertGroup],
        work: &'w mut [W],
        queue: impl Fn(&'w mut W) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        if self.gpus == 0 {
            // A window's pages are allocated when first written, so check again that they still fit.
            let used = groups.iter().map(ExpertGroup::window_bytes).sum::<usize>() / HOST_WINDOW_FACTOR;
            require_mapping(0, used.saturating_sub(resident_shared_bytes()))?;
        }
        let results = self.queue(work, queue)?;
        self.finish(groups).map(|()| results)
    }

    /// The time from when all ranks may start until the last has ended. With `graphs`, each GPU rank replays its own.
    pub fn time<W: Send>(
        &self,
        stopwatch: &Stopwatch<'_>,
        groups: &[ExpertGroup],
        work: &mut [W],
        graphs: bool,
        queue: impl Fn(&mut W) -> Result<()> + Sync,
    ) -> Result<Timing> {
        let events = self.streams().map(|cuda| Ok((cuda, Event::untimed(&cuda.gpu)?))).collect::<Result<Vec<_>>>()?;
        let captured = self.streams().zip(&mut *work).filter(|_| graphs);
        let captured = captured.map(|(cuda, work)| Ok((cuda, cuda.stream.capture(|| queue(work))??)));
        let captured = captured.collect::<Result<Vec<_>>>()?;
        // SAFETY: the streams are live, and the graphs' memory outlives this function, which waits for them.
        let timing = stopwatch.time_eagerly(|| unsafe {
            let leader = events.split_first().filter(|(_, others)| !others.is_empty());
            if let Some(((leader, start), others)) = leader {
                start.record(&leader.stream)?;
                others.iter().try_for_each(|(cuda, _)| start.hold_back(cuda.stream.stream()))?;
            }
            captured.iter().try_for_each(|(cuda, graph)| graph.replay(&cuda.stream))?;
            if captured.is_empty() {
                self.queue(work, &queue)?;
            }
            if let Some(((leader, _), others)) = leader {
                others.iter().try_for_each(|(cuda, end)| {
                    end.record(&cuda.stream).and_then(|()| end.hold_back(leader.stream.stream()))
                })?;
            }
            Ok(())
        });
        self.finish(groups).and(timing)
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.machines.len(), self.gpus) {
            (count, 0) => write!(f, "{count} threads"),
            (count, 1) => write!(f, "{count} streams of one GPU"),
            (count, gpus) => write!(f, "{count} streams on {gpus} GPUs"),
        }
    }
}
