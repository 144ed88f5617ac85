//! DeepEP's Engram: a table in host memory, sharded over the ranks, from which any rank reads rows on its own.

use std::ptr::with_exposed_provenance;

use expertway_jit::PinnedRange;

use crate::base::{Array, Error, Matrix, Result, Tensor, TensorMut, require};
use crate::exchange::group::ExpertGroup;
use crate::exchange::intranode::cpu::fill_rows;
use crate::exchange::intranode::window::Window;
use crate::exchange::layout::{DEPTH, MAX_NODE_RANKS};
use crate::numeric::DType;
use crate::params::FetchParams;
use crate::runtime::{Argument, Device, Grid, INDICES, MAX_FEATURES, MAX_ROWS, Target, kernel};

const BLOCK_WARPS: u32 = 32;

/// Every rank's shard, as one device reaches it. It outlives the group that it was made from.
pub struct Table {
    // Declared, and so dropped, before the memory that they pin.
    _pins: Vec<PinnedRange>,
    windows: Vec<Window>,
    shards: [u64; MAX_NODE_RANKS],
    own: usize,
    home: Device,
    entries: usize,
    row_bytes: usize,
}

/// What a fetch reads, and what it writes.
type Ends<'a> = (Tensor<'a>, TensorMut<'a>);

impl Table {
    /// `group` is on the CPU, and sized in bytes for `entries` rows of `row_bytes`. `device` is the one that reads.
    pub fn new(group: &ExpertGroup, device: &Device, entries: usize, row_bytes: usize) -> Result<Self> {
        let (comm, cpu) = (&group.0.node, Device::cpu());
        group.0.check_device(&cpu)?;
        group.0.require_one_node("a table")?;
        let most = i32::MAX as usize / group.ranks();
        require!((1..=most).contains(&entries), "`storage` has {entries} rows, but must have 1 to {most}");
        require!(
            (8..=MAX_FEATURES).contains(&row_bytes) && row_bytes.is_multiple_of(8),
            "`storage` has rows of {row_bytes} bytes, but must have a multiple of 8, from 8 to {MAX_FEATURES}"
        );
        let state = group.0.lock()?;
        group.check()?;
        require!(entries * row_bytes <= DEPTH * comm.buffer_bytes as usize, "the group is too small for the table");
        // Ranks that are threads share a mapping, which only one of them could pin.
        let map = |window: &Window| {
            let file = window.file().and_then(|file| file.try_clone_to_owned());
            let file =
                file.map_err(|error| Error::Group(format!("cannot open a shard of the table: {error}").into()))?;
            Window::open(&cpu, file, window.bytes())
        };
        let windows = state.windows.iter().map(|window| map(window)).collect::<Result<Vec<_>>>()?;
        let (mut pins, mut shards) = (Vec::new(), [0; MAX_NODE_RANKS]);
        for (shard, window) in shards.iter_mut().zip(&windows) {
            if let Target::Cuda(cuda) = &device.0 {
                // SAFETY: a mapping is whole pages, and is dropped after its pin.
                pins.push(unsafe { PinnedRange::new(cuda.gpu(), window.address() as usize, window.bytes()) }?);
            }
            *shard = pins.last().map_or(window.address(), PinnedRange::address) + comm.first_buffer;
        }
        let own = (windows[group.rank()].address() + comm.first_buffer) as usize;
        Ok(Self { _pins: pins, windows, shards, own, home: device.clone(), entries, row_bytes })
    }

    /// The host address of this rank's shard, for it to fill while no rank reads.
    pub fn own_shard(&self) -> usize {
        self.own
    }

    /// Queues reads of the rows that `indices`, `[T, J]`, name, into the bytes `out`, `[T, J * row bytes]`. An index
    /// that is out of range gives a row of NaN.
    ///
    /// `scales` is `i32`: every row's scales, `[ranks * entries, S]`, and where they go, `[T, J * S]` with any strides.
    pub fn fetch(&self, device: &Device, (indices, out): Ends<'_>, scales: Option<Ends<'_>>) -> Result<()> {
        require!(self.home.is_on(device), "the call is on {device:?}, but must be on the table's device");
        let (ranks, row_bytes) = (self.windows.len(), self.row_bytes);
        let indices = Argument::new("indices", &indices, device, INDICES)?;
        let ([tokens, per_token], indices) = (indices.dims(["tokens", "rows"])?, indices.dense()?);
        let count = tokens * per_token;
        require!(count <= MAX_ROWS, "`indices` names {count} rows, but at most {MAX_ROWS} fit in one call");
        let out = Argument::new("out", &out.0, device, &[DType::U8])?;
        let out = out.shaped(&[tokens, per_token * row_bytes], "[tokens, bytes of their rows]")?.dense()?;
        require!(count == 0 || out.address.is_multiple_of(16), "`out` must start at a multiple of 16 bytes");
        let mut params = FetchParams {
            shards: self.shards,
            indices: Array::from(&indices),
            out: out.address as u64,
            count: count as u32,
            per_token: per_token as u32,
            ranks: ranks as u32,
            entries: self.entries as u32,
            row_bytes: row_bytes as u32,
            ..FetchParams::default()
        };
        let mut all_scales = None;
        if let Some((given, TensorMut(wanted))) = &scales {
            let given = Argument::new("sf", given, device, &[DType::I32])?;
            let [_, each] = given.dims(["rows", "scales"])?;
            let given = given.shaped(&[ranks * self.entries, each], "[rows of all ranks, scales]")?.matrix()?;
            require!(each <= row_bytes, "`sf` has {each} scales a row, but may have at most {row_bytes}");
            Argument::new("out", wanted, device, &[DType::I32])?.shaped(&[tokens, per_token * each], "their scales")?;
            (params.scales, params.scales_out, all_scales) = (Array::from(&given), wanted.address as u64, Some(given));
            [params.token_step, params.column_step] = [0, 1].map(|dim| wanted.strides()[dim] as u64);
            params.scale_count = each as u32;
        }
        let blocks = |sms| params.count.div_ceil(BLOCK_WARPS).clamp(1, sms);
        // SAFETY: all were checked against views, and a pin waits for kernels before it ends.
        unsafe {
            match &device.0 {
                Target::Cpu => on_cpu(&params, &indices, all_scales),
                Target::Cuda(cuda) => {
                    cuda.launch(EngramKernel, Grid { blocks: blocks(cuda.sms), smem_bytes: 0 }, &params)?
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// All addresses are of valid host memory.
unsafe fn on_cpu(params: &FetchParams, indices: &Matrix, scales: Option<Matrix>) {
    let [count, per_token, ranks, entries, cols] =
        [params.count, params.per_token, params.ranks, params.entries, params.row_bytes].map(|n| n as usize);
    let out = Matrix { address: params.out as usize, dtype: DType::U8, rows: count, cols, row_stride: cols };
    let row_stride = params.token_step as usize;
    let scales_out = Matrix { address: params.scales_out as usize, dtype: DType::I32, row_stride, ..out };
    for item in 0..count {
        // SAFETY: the caller's promise.
        unsafe {
            let index = usize::try_from(indices.index(0, item)).ok().filter(|&index| index < ranks * entries);
            match index.map(|index| params.shards[index / entries] as usize + index % entries * cols) {
                Some(row) => out.at::<u8>(item, 0).copy_from(with_exposed_provenance(row), cols),
                None => fill_rows(&out, item..item + 1, 0xff),
            }
            let Some(scales) = scales else { continue };
            for scale in 0..scales.cols {
                let column = (item % per_token * scales.cols + scale) * params.column_step as usize;
                *scales_out.at::<i32>(item / per_token, column) = index.map_or(-1, |index| *scales.at(index, scale));
            }
        }
    }
}

kernel!(EngramKernel for FetchParams => ("exchange/deep_ep/engram.cu", "fetch_rows", 32 * BLOCK_WARPS), pdl: false);
