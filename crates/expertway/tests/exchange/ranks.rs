//! Starts ranks as threads, each with memory that both it and its device can reach.

use std::cell::Cell;
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};
use std::{slice, thread};

use expertway::internal::jit::{Gpu, OwnedStream, PinnedBuffer};
use expertway::{DType, Device, ExpertGroup, GroupConfig, Memory, Result, Tensor, TensorMut, bf16, f16};

const ARENA_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Platform {
    Cpu,
    Gpu,
}

pub struct Rank {
    pub number: usize,
    pub device: Device,
    pub platform: Platform,
    stream: Option<OwnedStream>,
    /// Allocating or freeing on a GPU can wait for another rank's kernels, so all memory is taken beforehand.
    arena: usize,
    used: Cell<usize>,
    _owner: Box<dyn Send>,
}

impl Rank {
    fn new(platform: Platform, number: usize) -> Self {
        let rank = |device, stream, arena, _owner| Self {
            number,
            device,
            platform,
            stream,
            arena,
            used: Cell::new(0),
            _owner,
        };
        if platform == Platform::Cpu {
            let mut memory = vec![0u128; ARENA_BYTES / 16];
            return rank(Device::cpu(), None, memory.as_mut_ptr().expose_provenance(), Box::new(memory));
        }
        let gpu = Gpu::primary(0).unwrap();
        let (stream, memory) = (OwnedStream::new(&gpu).unwrap(), PinnedBuffer::zeroed(&gpu, ARENA_BYTES).unwrap());
        // SAFETY: the stream lives beside the device.
        let device = unsafe { Device::cuda(0).unwrap().on_stream(stream.stream().0) };
        rank(device.limit_sms(1 + number % 3).unwrap(), Some(stream), memory.address(), Box::new(memory))
    }

    pub fn synchronize(&self) {
        self.stream.iter().for_each(|stream| stream.synchronize().unwrap());
    }

    /// Lets later arrays take the place of all earlier ones.
    pub fn reuse_memory(&self) {
        self.synchronize();
        self.used.set(0);
    }

    /// Every byte is `STALE`, as are those just after it.
    pub fn stale(&self, dtype: DType, shape: &[usize]) -> Array {
        let bytes = shape.iter().product::<usize>() * dtype.bytes();
        let start = self.used.replace(self.used.get() + bytes.next_multiple_of(16) + GUARD_BYTES);
        assert!(self.used.get() <= ARENA_BYTES);
        let memory = if self.platform == Platform::Cpu { Memory::Host } else { Memory::Cuda };
        let array = Array { memory, address: self.arena + start, dtype, shape: shape.to_vec(), bytes };
        // SAFETY: the range is a part of the arena that nothing uses.
        unsafe { array.start().write_bytes(STALE, bytes + GUARD_BYTES) };
        array
    }

    pub fn array(&self, dtype: DType, shape: &[usize], bytes: &[u8]) -> Array {
        let array = self.stale(dtype, shape);
        assert_eq!(bytes.len(), array.bytes);
        // SAFETY: the sizes are equal.
        unsafe { array.start().copy_from(bytes.as_ptr(), bytes.len()) };
        array
    }
}

const STALE: u8 = 0x7e;
const GUARD_BYTES: usize = 16;

pub struct Array {
    memory: Memory,
    address: usize,
    dtype: DType,
    shape: Vec<usize>,
    bytes: usize,
}

impl Array {
    fn start(&self) -> *mut u8 {
        with_exposed_provenance_mut(self.address)
    }

    pub fn view(&self) -> Tensor<'static> {
        // SAFETY: tests use an array only until its rank's memory is reused.
        unsafe { Tensor::from_raw(self.memory, self.address, self.dtype, &self.shape, None) }.unwrap()
    }

    pub fn view_mut(&self) -> TensorMut<'static> {
        // SAFETY: as above.
        unsafe { TensorMut::from_raw(self.memory, self.address, self.dtype, &self.shape, None) }.unwrap()
    }

    /// The contents, once the rank has synchronised.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: as above.
        let (own, guard) =
            unsafe { slice::from_raw_parts(self.start(), self.bytes + GUARD_BYTES) }.split_at(self.bytes);
        assert_eq!(guard, [STALE; GUARD_BYTES], "something was written past an array");
        own
    }
}

pub fn encode(dtype: DType, values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        match dtype {
            DType::BF16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
            DType::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
            DType::F32 => bytes.extend(value.to_le_bytes()),
            DType::I32 => bytes.extend((value as i32).to_le_bytes()),
            DType::I64 => bytes.extend((value as i64).to_le_bytes()),
            _ => bytes.push(expertway::F8E4M3::from_f32(value).0),
        }
    }
    bytes
}

/// The GPU has only so many queues, and tests that time their waits need the processor to themselves. A group must close
/// under this lock too, since that waits for the whole GPU and can hold up another test's launches.
fn alone() -> MutexGuard<'static, ()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `body` on each of `count` ranks, with the outcome of its joining the group.
pub fn try_ranks(
    platform: Platform,
    count: usize,
    config: impl Fn(usize) -> GroupConfig + Sync,
    body: impl Fn(&Rank, Result<ExpertGroup>) + Sync,
) {
    let _alone = alone();
    run_ranks(platform, count, config, body);
}

fn run_ranks<T: Send>(
    platform: Platform,
    count: usize,
    config: impl Fn(usize) -> GroupConfig + Sync,
    body: impl Fn(&Rank, Result<ExpertGroup>) -> T + Sync,
) -> Vec<T> {
    let (barrier, messages) = (Barrier::new(count), Mutex::new(vec![Vec::new(); count]));
    let run = |rank: Rank| {
        let all_gather = |message: &[u8]| {
            messages.lock().unwrap()[rank.number] = message.to_vec();
            barrier.wait();
            let all = messages.lock().unwrap().concat();
            barrier.wait();
            Ok(all)
        };
        (body(&rank, ExpertGroup::new(&rank.device, config(rank.number), rank.number, all_gather)), rank)
    };
    let ranks: Vec<Rank> = (0..count).map(|number| Rank::new(platform, number)).collect();
    let ended: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = ranks.into_iter().map(|rank| scope.spawn(|| run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    ended.into_iter().map(|(outcome, _)| outcome).collect()
}

/// The same for a group that must form. It closes only when every rank is done, since closing waits for the whole GPU.
pub fn on_ranks<T: Send>(
    platform: Platform,
    count: usize,
    config: GroupConfig,
    body: impl Fn(&Rank, &ExpertGroup) -> T + Sync,
) -> Vec<T> {
    let config = config.timeout(std::time::Duration::from_secs(if platform == Platform::Cpu { 60 } else { 10 }));
    let _alone = alone();
    let ended = run_ranks(
        platform,
        count,
        |_| config,
        |rank, group| {
            let group = group.unwrap();
            let outcome = body(rank, &group);
            rank.synchronize();
            (outcome, group)
        },
    );
    ended.into_iter().map(|(outcome, _)| outcome).collect()
}
