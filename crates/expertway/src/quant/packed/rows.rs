//! Reads and writes a packed matrix in host memory, an output at a time and on every thread.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::slice;
use std::sync::{Mutex, PoisonError};

use super::Packing;
use super::codes::Moves;
use super::layout::{Layout, PACKED_K, STRIP_OUTPUTS};
use crate::base::{Result, require};
use crate::numeric::widen;
use crate::quant::codec::{Scaling, Zeros};
use crate::runtime::Team;

/// About how many weights make a task.
const TASK_WEIGHTS: usize = 1 << 17;
/// Tasks start on a multiple of this many outputs, whose scales fill a cache line.
const TASK_OUTPUT_STEP: usize = 32;

/// Bytes of which several threads write different parts.
pub(super) struct Shared<'a>(usize, usize, PhantomData<&'a mut [u8]>);

impl<'a> Shared<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self(bytes.as_mut_ptr().expose_provenance(), bytes.len(), PhantomData)
    }

    /// # Safety
    /// Nothing else may use these bytes while the result lives.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [u8] {
        assert!(start + len <= self.1);
        // SAFETY: they lie within the slice that is borrowed, and are the caller's alone.
        unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(self.0 + start), len) }
    }
}

/// Calls `work` on runs of outputs that cover `outputs`, and returns the error of the first run that has one.
pub(crate) fn in_parallel(
    outputs: usize,
    inputs: usize,
    work: impl Fn(Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let task_outputs = TASK_WEIGHTS.div_ceil(inputs).next_multiple_of(TASK_OUTPUT_STEP);
    let first_failure = Mutex::new((usize::MAX, Ok(())));
    let lock = || first_failure.lock().unwrap_or_else(PoisonError::into_inner);
    Team::new(outputs > task_outputs).run_ranges(outputs, task_outputs, |run| {
        if lock().0 > run.start
            && let Err(error) = work(run.clone())
        {
            let mut first = lock();
            if run.start < first.0 {
                *first = (run.start, Err(error));
            }
        }
    });
    first_failure.into_inner().unwrap_or_else(PoisonError::into_inner).1
}

/// A little-endian number of 1, 2 or 4 bytes.
#[inline(always)]
pub(crate) fn read_bits(bytes: &[u8]) -> u32 {
    bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte))
}

#[inline(always)]
pub(super) fn write_bits(bits: u32, bytes: &mut [u8]) {
    match bytes {
        [only] => *only = bits as u8,
        [low, high] => [*low, *high] = (bits as u16).to_le_bytes(),
        _ => bytes.copy_from_slice(&bits.to_le_bytes()),
    }
}

/// One output of a packed matrix.
pub(crate) struct Row {
    packing: Packing,
    layout: Layout,
    moves: Moves,
    /// A byte each, in the order that they are stored, with room for whole k-blocks.
    pub codes: Vec<u8>,
    /// The bits of each group's scale and zero, both in the scales' type.
    pub groups: Vec<[u32; 2]>,
    /// The bits of NVFP4's global scale.
    pub global_scale: u32,
}

impl Row {
    pub fn new(packing: Packing) -> Self {
        let (layout, moves) = (packing.layout(), Moves::of(packing.element().bits));
        let (codes, groups) = (vec![0; layout.k_blocks * PACKED_K], vec![[0; 2]; packing.groups()]);
        Self { packing, layout, moves, codes, groups, global_scale: 0 }
    }

    /// The offsets of a group's scale and, if it has one, of its zero.
    #[inline(always)]
    fn offsets(&self, output: usize, group: usize) -> impl Iterator<Item = usize> + use<> {
        let Layout { scales, zeros, scale_bytes, scale_row_bytes, .. } = self.layout;
        let (row, within) = if self.packing.has_float_scales() {
            (group, 0)
        } else {
            (group >> scale_bytes.ilog2(), group & (scale_bytes - 1))
        };
        let offset = row * scale_row_bytes + output * scale_bytes + within;
        [scales + offset, zeros + offset].into_iter().take(if self.packing.zeros == Zeros::Symmetric { 1 } else { 2 })
    }

    /// Reads at least the codes that are stored at `positions`, and their groups.
    pub fn read(&mut self, data: &[u8], output: usize, positions: Range<usize>) {
        let Packing { group_size, scale_dtype, .. } = self.packing;
        if self.packing.scaling() == Scaling::Nv {
            self.global_scale = read_bits(&data[self.layout.global_scales + 4 * output..][..4]);
        }
        for k_block in positions.start / PACKED_K..positions.end.div_ceil(PACKED_K) {
            (self.moves.from_line)(
                &data[self.layout.line(output, k_block)..],
                &mut self.codes.as_chunks_mut().0[k_block],
            );
        }
        for group in positions.start / group_size..positions.end.div_ceil(group_size) {
            for (index, offset) in self.offsets(output, group).enumerate() {
                self.groups[group][index] = read_bits(&data[offset..][..scale_dtype.bytes()]);
            }
        }
    }

    /// # Safety
    /// No other thread may use this output of `data`.
    pub(super) unsafe fn write(&mut self, data: &Shared<'_>, output: usize) {
        let Packing { inputs, scale_dtype, zeros, .. } = self.packing;
        let element = self.packing.element();
        // The code nearest to zero cannot overflow a 16-bit float, which would make a NaN of a row's padding.
        self.codes[inputs..].fill(match (zeros, self.groups.last()) {
            (Zeros::Integer, Some(&[_, zero])) => (widen(zero, scale_dtype) as u8).min(u8::MAX >> (8 - element.bits)),
            _ if element.is_integer() => element.middle(),
            _ => 0,
        });
        if self.packing.scaling() == Scaling::Nv {
            // SAFETY: the global scale is this output's.
            write_bits(self.global_scale, unsafe { data.part(self.layout.global_scales + 4 * output, 4) });
        }
        for (k_block, codes) in self.codes.as_chunks().0.iter().enumerate() {
            // SAFETY: the line is this output's.
            (self.moves.to_line)(codes, unsafe {
                data.part(self.layout.line(output, k_block), self.layout.line_bytes)
            });
        }
        for (group, bits) in self.groups.iter().enumerate() {
            for (offset, &bits) in self.offsets(output, group).zip(bits) {
                // SAFETY: so are the scale and the zero.
                write_bits(bits, unsafe { data.part(offset, scale_dtype.bytes()) });
            }
        }
    }
}

impl Packing {
    pub(crate) fn check_bytes(&self, name: &str, found: usize) -> Result<()> {
        let (bytes, shape) = (self.bytes(), [self.outputs, self.inputs]);
        require!(found == bytes, "`{name}` holds {found} bytes, but this matrix of {shape:?} packs to {bytes}");
        Ok(())
    }

    /// Checks the size of `out`, and clears the padding that no [`Row`] writes.
    pub(super) fn start_writing<'a>(&self, out: &'a mut [u8]) -> Result<Shared<'a>> {
        self.check_bytes("out", out.len())?;
        let layout = self.layout();
        out[layout.line(self.outputs - self.outputs % STRIP_OUTPUTS, 0)..layout.positions].fill(0);
        Ok(Shared::new(out))
    }

    /// Where each input of a reordered matrix is stored. `data` may hold anything.
    pub(crate) fn positions(&self, data: &[u8]) -> Result<Vec<u32>> {
        let positions: Vec<u32> = data[self.layout().positions..].chunks(4).map(read_bits).collect();
        let mut free = vec![true; self.inputs];
        for (input, &position) in positions.iter().enumerate() {
            require!(
                free.get_mut(position as usize).is_some_and(std::mem::take),
                "`data` stores input {input} at {position}, which is taken or out of range; it must come from `pack`"
            );
        }
        Ok(positions)
    }

    /// The inverse of [`positions`](Self::positions): the input that is stored at each.
    pub(crate) fn input_order(&self, data: &[u8]) -> Result<Vec<u32>> {
        let mut order = vec![0; self.inputs];
        self.positions(data)?.into_iter().zip(0..).for_each(|(position, input)| order[position as usize] = input);
        Ok(order)
    }
}
