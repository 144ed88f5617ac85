//! The sort and the sum as steps of training.

use std::slice;

use crate::base::{Buffer, Matrix, Result, Scratch, Tensor, require};
use crate::numeric::DType;
use crate::permute::cpu;
use crate::permute::cpu::Sum;
use crate::permute::cuda::sort::Sort;
use crate::permute::cuda::sum;
use crate::runtime::{
    Argument, FLOATS, INDICES, MAX_EXPERTS, MAX_FEATURES, MAX_ROWS, Pass, Target, Team, check_top_k, compute_dtypes,
};

/// The used slots in the order of their experts, and within an expert in their own order. All is int32.
#[derive(Debug)]
pub struct Sorted {
    /// `[experts]`: each one's number of rows.
    pub counts: Buffer,
    /// `[rows]`, with -1 past the used ones.
    pub token_of_row: Buffer,
    /// `[tokens, top_k]`.
    pub row_of_slot: Buffer,
}

impl Sorted {
    /// The address of each row's token, and each slot's row.
    pub(crate) fn order(&self) -> (u64, Matrix) {
        (self.token_of_row.matrix().address as u64, self.row_of_slot.matrix())
    }
}

impl Pass<'_> {
    /// Sorts the slots of `ids`, `[tokens, top_k]`, into `rows` rows. Ids are as for [`Experts`](crate::Experts).
    ///
    /// With too few rows the CPU fails. A GPU leaves the last slots unused but counts them, so that a GEMM finds the
    /// counts invalid.
    pub fn sort(self, ids: Tensor<'_>, experts: usize, rows: usize) -> Result<Sorted> {
        let ids = Argument::new("ids", &ids, self.device, INDICES)?;
        let (shape, ids) = (slot_shape(ids)?, ids.dense()?);
        require!((1..=MAX_EXPERTS).contains(&experts), "`experts` is {experts}, but must be 1 to {MAX_EXPERTS}");
        require!(rows <= MAX_ROWS, "`most_rows` is {rows}, but at most {MAX_ROWS} fit in one call");
        let empty = |shape: &[usize]| self.empty(DType::I32, shape);
        let sorted = Sorted { counts: empty(&[experts])?, token_of_row: empty(&[rows])?, row_of_slot: empty(&shape)? };
        let outputs = [&sorted.counts, &sorted.token_of_row, &sorted.row_of_slot].map(Buffer::matrix);
        match &self.device.0 {
            // SAFETY: the ids were checked against a view that is borrowed for this call, and the outputs are new.
            Target::Cpu => unsafe { sort_on_cpu(&ids, outputs.each_ref()) }?,
            Target::Cuda(gpu) => {
                let lay_out = |scratch: &mut Scratch| Sort::alone(gpu, &ids, outputs.each_ref(), scratch);
                // SAFETY: GPU memory that was given or allocated stays valid until the stream is done with it.
                self.with_scratch(Scratch::measure(lay_out), |scratch| unsafe {
                    lay_out(&mut Scratch::at(scratch.0.address)).launch(gpu)
                })?;
            }
        }
        Ok(sorted)
    }

    /// The sum of each token's `rows` times their weights, in slot order and in FP32. Without weights, each is 1.
    pub fn sum(self, rows: Tensor<'_>, row_of_slot: Tensor<'_>, topk_weights: Option<Tensor<'_>>) -> Result<Buffer> {
        let rows = Argument::new("rows", &rows, self.device, compute_dtypes(self.device))?;
        let row_of_slot = Argument::new("row_of_slot", &row_of_slot, self.device, &[DType::I32])?;
        let weights = Argument::optional("topk_weights", &topk_weights, self.device, FLOATS)?;
        let ([_, hidden], [tokens, top_k]) = (rows.dims(["rows", "hidden"])?, slot_shape(row_of_slot)?);
        let weights = weights.map(|weights| weights.shaped(&[tokens, top_k], "the shape of `row_of_slot`")?.dense());
        let (weights, row_of_slot, rows) = (weights.transpose()?, row_of_slot.dense()?, dense_rows(rows)?);
        let result = self.empty(rows.dtype, &[tokens, hidden])?;
        let out = result.matrix();
        match &self.device.0 {
            _ if tokens == 0 => {}
            Target::Cpu => {
                // SAFETY: the operands were checked against views that are borrowed for this call.
                let row_of_slot = unsafe { read_rows(&row_of_slot, rows.rows) }?;
                let sum = Sum { rows, row_of_slot, top_k, weights, scale: 1.0, out };
                // SAFETY: likewise, every used slot's row exists, and the team gives each task to one thread.
                Team::new(sum.tasks() > 1).run(&[(sum.tasks(), &|task| unsafe { sum.run(task) })]);
            }
            Target::Cuda(gpu) => {
                // SAFETY: GPU memory that was given or allocated stays valid until the stream is done with it.
                unsafe { sum::launch(gpu, &rows, &row_of_slot, (weights.as_ref(), 1.0), &out, false) }?
            }
        }
        Ok(result)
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
    let found = unsafe { cpu::sort(ids, None, counts.len(), token_of_row, row_of_slot) }?;
    token_of_row[found.iter().sum()..].fill(cpu::UNUSED);
    counts.iter_mut().zip(found).for_each(|(count, found)| *count = found as u32);
    Ok(())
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
pub(crate) fn dense_rows(rows: Argument<'_>) -> Result<Matrix> {
    let (name, cols) = (rows.name, rows.matrix()?.cols);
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
