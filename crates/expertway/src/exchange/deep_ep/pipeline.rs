//! DeepEP's pipeline: messages between neighbours in a ring of ranks, first in first out.
//!
//! A pipe has a group to itself. Each of a window's two buffers is a ring of slots for one neighbour's messages.
//! `ready` and `done` count the messages of a pair of ranks, and order their bytes as they order a step's rows.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::base::{Memory, Result, Tensor, TensorMut, require};
use crate::exchange::fault::MESSAGE_SIZE;
use crate::exchange::group::ExpertGroup;
use crate::exchange::intranode::cpu;
use crate::exchange::intranode::notifier::FailureNotifier;
use crate::exchange::layout::{Comm, DEPTH, Fault, MAX_NODE_RANKS};
use crate::exchange::protocol::{Word, World};
use crate::numeric::DType;
use crate::params::PipeParams;
use crate::runtime::{Argument, Device, Grid, Target, kernel};

/// Sizes are multiples of this, and a slot starts with its message's size in such units.
const PIECE_BYTES: usize = 16;
const HEAD_BYTES: usize = 256;
const MAX_MESSAGE_BYTES: usize = 1 << 35;
const MAX_DEPTH: usize = 1 << 16;
const COPY_THREADS: u32 = 1024;

/// The limits of a pipe, which must be the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Pipe {
    most_bytes: usize,
    depth: usize,
}

impl Pipe {
    /// For messages of up to `most_bytes`, of which `depth` may be sent and not yet received.
    pub fn new(most_bytes: usize, depth: usize) -> Result<Self> {
        require!(
            (1..=MAX_MESSAGE_BYTES).contains(&most_bytes),
            "`num_max_tensor_bytes` is {most_bytes}, but must be 1 to {MAX_MESSAGE_BYTES}"
        );
        require!(
            (1..=MAX_DEPTH).contains(&depth),
            "`num_max_inflight_tensors` is {depth}, but must be 1 to {MAX_DEPTH}"
        );
        Ok(Self { most_bytes, depth })
    }

    fn slot_bytes(&self) -> usize {
        HEAD_BYTES + self.most_bytes.next_multiple_of(HEAD_BYTES)
    }

    /// The size of its group.
    pub fn bytes(&self) -> usize {
        DEPTH * self.depth * self.slot_bytes()
    }

    /// Sends bytes. It waits, on the device, only while `depth` messages to `peer` have not been received.
    pub fn send(&self, group: &ExpertGroup, device: &Device, data: Tensor<'_>, peer: usize) -> Result<()> {
        self.transfer(group, device, data, peer, true)
    }

    /// Fills `data` with the next message from `peer`.
    pub fn receive(&self, group: &ExpertGroup, device: &Device, data: TensorMut<'_>, peer: usize) -> Result<()> {
        self.transfer(group, device, data.0, peer, false)
    }

    fn check(&self, comm: &Comm, device: &Device, data: &Tensor<'_>, peer: usize, sends: bool) -> Result<PipeParams> {
        let (rank, ranks, name) = (comm.rank as usize, comm.ranks as usize, if sends { "dst" } else { "src" });
        let [before, after] = [ranks - 1, 1].map(|step| (rank + step) % ranks);
        require!(peer == before || peer == after, "`{name}_rank_idx` is {peer}, but must be {before} or {after}");
        require!(self.bytes() <= DEPTH * comm.buffer_bytes as usize, "the group is too small for {self:?}");
        let data = Argument::new("t", data, device, &[DType::U8])?;
        let ([bytes], address) = (data.dims(["bytes"])?, data.dense()?.address);
        require!(
            bytes <= self.most_bytes && bytes.is_multiple_of(PIECE_BYTES),
            "`t` has {bytes} bytes, but must have a multiple of {PIECE_BYTES}, up to {}",
            self.most_bytes
        );
        require!(
            device.memory() == Memory::Host || address.is_multiple_of(PIECE_BYTES),
            "`t` starts at {address:#x}, but on a GPU must start at a multiple of {PIECE_BYTES}"
        );
        let (source, target) = if sends { (rank, peer) } else { (peer, rank) };
        Ok(PipeParams {
            comm: *comm,
            data: address as u64,
            ring: comm.buffer(target, (source == (target + 1) % ranks).into()) as u64,
            slot_bytes: self.slot_bytes() as u64,
            pieces: (bytes / PIECE_BYTES) as u32,
            depth: self.depth as u32,
            peer: peer as u32,
            sends: sends.into(),
            closes: 0,
        })
    }

    fn transfer(&self, group: &ExpertGroup, device: &Device, data: Tensor<'_>, peer: usize, sends: bool) -> Result<()> {
        let group = &group.0;
        group.check_device(device)?;
        group.require_one_node("a pipeline")?;
        let (params, mut state) = (self.check(&group.node, device, &data, peer, sends)?, group.lock()?);
        group.notifier.check()?;
        let (Target::Cuda(cuda), Some(stream_order)) = (&device.0, &mut state.stream_order) else {
            // SAFETY: the data was checked against a view, the group has not left, and this thread holds its lock.
            return unsafe { on_cpu(&params, &group.notifier) }.or_else(|fault| group.notifier.raise(&fault));
        };
        // A receive on one stream must not hold up a send on another.
        stream_order.allow_unordered();
        let blocks = params.pieces.div_ceil(4 * COPY_THREADS).clamp(1, cuda.sms);
        let kernels = [(PipeKernel::Wait, 1, 0), (PipeKernel::Copy, blocks, 0), (PipeKernel::Wait, 1, 1)];
        let launched = kernels.into_iter().try_for_each(|(kernel, blocks, closes)| {
            // SAFETY: likewise, and closing the group waits for its kernels.
            unsafe { cuda.launch(kernel, Grid { blocks, smem_bytes: 0 }, &PipeParams { closes, ..params }) }
        });
        launched.inspect_err(|error| group.give_up(error))
    }
}

/// # Safety
/// The windows and the data are valid host memory, and no other thread is acting as this rank.
unsafe fn on_cpu(params: &PipeParams, notifier: &FailureNotifier) -> std::result::Result<(), Box<Fault>> {
    let (own, peer, sends) = (params.comm.rank as usize, params.peer as usize, params.sends != 0);
    let (told, awaited) = match sends {
        true => (Word::Ready { at: peer, of: own }, Word::Done { at: own, of: peer }),
        false => (Word::Done { at: peer, of: own }, Word::Ready { at: own, of: peer }),
    };
    // SAFETY: the caller's promise.
    let mut me = unsafe { cpu::rank(&params.comm, notifier) };
    let (number, depth) = (me.world.load(told, Relaxed), u64::from(params.depth));
    let needed = (number + 1).saturating_sub(if sends { depth } else { 0 });
    me.wait_for(vec![peer], false, |me, _| me.world.load(awaited, Acquire) >= needed)?;
    let slot = with_exposed_provenance_mut::<u8>((params.ring + number % depth * params.slot_bytes) as usize);
    let (data, bytes) = (with_exposed_provenance_mut(params.data as usize), params.pieces as usize * PIECE_BYTES);
    // SAFETY: likewise, and the slot is this rank's until it tells the peer.
    unsafe {
        let size = slot.cast::<u32>();
        if sends {
            *size = params.pieces;
            slot.add(HEAD_BYTES).copy_from(data, bytes);
        } else if *size == params.pieces {
            slot.add(HEAD_BYTES).copy_to(data, bytes);
        } else {
            return Err(Fault::disagreement(peer, MESSAGE_SIZE, params.pieces, *size));
        }
    }
    me.world.store(told, number + 1, Release);
    Ok(())
}

kernel! {
    enum PipeKernel for PipeParams {
        Wait => ("exchange/deep_ep/pipeline.cu", "pipe_wait", MAX_NODE_RANKS.next_multiple_of(32) as u32),
        Copy => ("exchange/deep_ep/pipeline.cu", "pipe_copy", COPY_THREADS),
    }
    pdl: false,
    checks: format!("static_assert(kHeadBytes == {HEAD_BYTES});"),
}
