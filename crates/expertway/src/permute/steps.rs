//! The layer's first and last steps by themselves: from slots to sorted rows, and back.

use std::slice;

use crate::{
    base::{
        error::{Result, require},
        matrix::Matrix,
        scratch::Scratch,
        tensor::{Tensor, TensorMut},
    },
    numeric::dtype::DType,
    permute::{
        cpu::{self, Sum},
        cuda::{sort::Sort, sum},
    },
    runtime::{
        argument::{Argument, FLOATS, INDICES, MAX_EXPERTS, MAX_FEATURES, MAX_ROWS, check_top_k, compute_dtypes},
        device::{Device, Target},
        threads::Team,
    },
};

/// A stable sort of the used slots by expert. Its outputs are int32.
#[derive(Debug)]
pub struct SlotSort<'a> {
    /// `[tokens, top_k]`. Ids are as for [`Experts`](crate::Experts).
    pub ids: Tensor<'a>,
    /// `[experts]`.
    pub counts: TensorMut<'a>,
    /// `[rows]`, with -1 past the used ones. With too few rows the CPU fails. A GPU leaves the last slots unused but
    /// counts them, so that a product finds the counts invalid.
    pub token_of_row: TensorMut<'a>,
    /// `[tokens, top_k]`.
    pub row_of_slot: TensorMut<'a>,
}

impl SlotSort<'_> {
    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        let ([ids, counts, token_of_row, row_of_slot], _) = self.check(device)?;
        Ok(match &device.0 {
            Target::Cpu => 0,
            Target::Cuda(gpu) => {
                Scratch::measure(|scratch| Sort::alone(gpu, &ids, [&counts, &token_of_row, &row_of_slot], scratch))
            }
        })
    }

    /// Writes the outputs. `scratch` is bytes whose contents do not matter.
    pub fn run(self, device: &Device, scratch: TensorMut<'_>) -> Result<()> {
        let ([ids, counts, token_of_row, row_of_slot], arguments) = self.check(device)?;
        let scratch = Argument::new("scratch", &scratch.0, device, &[DType::U8])?
            .apart_from(arguments)?
            .scratch(self.scratch_bytes(device)?)?;
        let outputs = [&counts, &token_of_row, &row_of_slot];
        match &device.0 {
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { sort_on_cpu(&ids, outputs) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { Sort::alone(gpu, &ids, outputs, &mut Scratch::at(scratch)).launch(gpu) },
        }
    }

    fn check(&self, device: &Device) -> Result<([Matrix; 4], [Argument<'_>; 4])> {
        let output = |name, tensor| Argument::new(name, tensor, device, &[DType::I32]);
        let ids = Argument::new("ids", &self.ids, device, INDICES)?;
        let shape = slot_shape(ids)?;
        let counts = output("counts", &self.counts.0)?.apart_from([ids])?;
        let token_of_row = output("token_of_row", &self.token_of_row.0)?.apart_from([ids, counts])?;
        let row_of_slot = output("row_of_slot", &self.row_of_slot.0)?
            .shaped(&shape, "the shape of `ids`")?
            .apart_from([ids, counts, token_of_row])?;
        let ([experts], [rows]) = (counts.dims(["experts"])?, token_of_row.dims(["rows"])?);
        require!((1..=MAX_EXPERTS).contains(&experts), "`experts` is {experts}, but must be 1 to {MAX_EXPERTS}");
        require!(rows <= MAX_ROWS, "`token_of_row` has {rows} rows, but at most {MAX_ROWS} fit in one call");
        let matrices = [ids.dense()?, counts.dense()?, token_of_row.dense()?, row_of_slot.dense()?];
        Ok((matrices, [ids, counts, token_of_row, row_of_slot]))
    }
}

/// # Safety
/// The matrices must be valid host memory, dense and apart.
unsafe fn sort_on_cpu(ids: &Matrix, outputs: [&Matrix; 3]) -> Result<()> {
    let [counts, token_of_row, row_of_slot] = outputs.map(|matrix| match matrix.rows * matrix.cols {
        0 => &mut [],
        // SAFETY: by this function's contract.
        len => unsafe { slice::from_raw_parts_mut(matrix.at::<u32>(0, 0), len) },
    });
    // SAFETY: likewise.
    let found = unsafe { cpu::sort(ids, counts.len(), token_of_row, row_of_slot) }?;
    token_of_row[found.iter().sum()..].fill(cpu::UNUSED);
    counts.iter_mut().zip(found).for_each(|(count, found)| *count = found as u32);
    Ok(())
}

/// The weighted sum of each token's rows, in slot order and in FP32.
#[derive(Clone, Copy, Debug)]
pub struct SlotSum<'a> {
    /// `[rows, hidden]`, contiguous.
    pub rows: Tensor<'a>,
    /// `[tokens, top_k]`.
    pub row_of_slot: Tensor<'a>,
    /// `[tokens, top_k]`. Without it, every weight is 1.
    pub topk_weights: Option<Tensor<'a>>,
}

impl SlotSum<'_> {
    /// Writes `out`, `[tokens, hidden]`, of the rows' type.
    pub fn run(&self, device: &Device, out: TensorMut<'_>) -> Result<()> {
        let rows = Argument::new("rows", &self.rows, device, compute_dtypes(device))?;
        let row_of_slot = Argument::new("row_of_slot", &self.row_of_slot, device, &[DType::I32])?;
        let weights = Argument::optional("topk_weights", &self.topk_weights, device, FLOATS)?;
        let ([_, hidden], [tokens, top_k]) = (rows.dims(["rows", "hidden"])?, slot_shape(row_of_slot)?);
        let out = Argument::new("out", &out.0, device, &[self.rows.dtype()])?
            .shaped(&[tokens, hidden], "[tokens of `row_of_slot`, hidden]")?
            .apart_from([rows, row_of_slot].into_iter().chain(weights))?;
        let weights = weights.map(|weights| weights.shaped(&[tokens, top_k], "the shape of `row_of_slot`")?.dense());
        let (weights, row_of_slot) = (weights.transpose()?, row_of_slot.dense()?);
        let (rows, out) = (dense_rows(rows, "rows")?, out.vector_rows()?);
        match &device.0 {
            _ if tokens == 0 => Ok(()),
            Target::Cpu => {
                // SAFETY: the operands were checked against views that are borrowed for this call.
                let row_of_slot = unsafe { read_rows(&row_of_slot, rows.rows) }?;
                let sum = Sum { rows, row_of_slot, top_k, weights, out };
                // SAFETY: likewise, every used slot's row exists, and the team gives each task to one thread.
                Team::new(sum.tasks() > 1).run(&[(sum.tasks(), &|task| unsafe { sum.run(task) })]);
                Ok(())
            }
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { sum::launch(gpu, &rows, &row_of_slot, weights.as_ref(), &out, false) },
        }
    }
}

/// The tokens and top-k of a tensor with an element for each slot.
pub(crate) fn slot_shape(slots: Argument<'_>) -> Result<[usize; 2]> {
    let [tokens, top_k] = slots.dims(["tokens", "top_k"])?;
    check_top_k(top_k)?;
    let most = MAX_ROWS / top_k;
    require!(tokens <= most, "there are {tokens} tokens, but at most {most} fit in one call with {top_k} slots each");
    Ok([tokens, top_k])
}

/// Contiguous rows that are whole 16-byte pieces on a GPU.
pub(crate) fn dense_rows(rows: Argument<'_>, name: &str) -> Result<Matrix> {
    let cols = rows.matrix()?.cols;
    require!(
        (1..=MAX_FEATURES).contains(&cols) && cols.is_multiple_of(8),
        "`{name}` has {cols} columns, but must have a multiple of 8, from 8 to {MAX_FEATURES}"
    );
    rows.dense()?;
    rows.vector_rows()
}

/// Each slot's row, checked to be negative or one of `rows`.
///
/// # Safety
/// The matrix must be dense int32 that is not empty, and stay readable and unchanged while the result is in use.
pub(crate) unsafe fn read_rows(row_of_slot: &Matrix, rows: usize) -> Result<&[u32]> {
    // SAFETY: by this function's contract.
    let slots = unsafe { slice::from_raw_parts(row_of_slot.at(0, 0), row_of_slot.rows * row_of_slot.cols) };
    for (slot, &row) in slots.iter().enumerate() {
        require!(
            cpu::used_row(row).is_none_or(|row| row < rows),
            "`row_of_slot` is {row} for token {}, but must be below the number of rows, {rows}",
            slot / row_of_slot.cols
        );
    }
    Ok(slots)
}
