//! LoRA's steps on the CPU, where they are ordinary GEMMs. They trust the types and shapes of their arguments.

use super::rows::Rows;
use crate::base::{Matrix, Result, Strided, Tensor, TensorMut, require};
use crate::gemm::{GemmCall, Operand};
use crate::runtime::Team;

/// Below this many elements, waking threads costs more than it saves.
const PARALLEL_ELEMENTS: usize = 1 << 15;

fn matrix(tensor: Tensor<'_>) -> Matrix {
    let ([_, rows, cols], [_, row_stride, _]) = tensor.in_three_dimensions();
    Matrix { address: tensor.address, dtype: tensor.dtype(), rows, cols, row_stride }
}

/// Copies `from` to the dense `out`, padded with zeros or cut to its shape.
pub(super) fn pack(from: Tensor<'_>, TensorMut(out): TensorMut<'_>) {
    let (([experts, lines, columns], _), from) = (out.in_three_dimensions(), Strided::from(from));
    let out = Matrix::dense(out.address, out.dtype(), experts * lines, columns);
    let copy_expert = |expert: usize| {
        let mut values = vec![0.0; columns];
        for line in 0..lines {
            values.fill(0.0);
            if let Some(first) = from.element([expert as i64, line as i64, 0]) {
                let elements = Matrix { row_stride: from.strides[2] as usize, ..first };
                for (column, value) in values.chunks_mut(1).take(from.shape[2] as usize).enumerate() {
                    // SAFETY: the element lies within a view that is borrowed for this call.
                    unsafe { elements.read_floats(column, 0, value) };
                }
            }
            // SAFETY: the line is in range, and this task's alone.
            unsafe { out.write_floats(expert * lines + line, 0, &values) };
        }
    };
    Team::new(out.rows * columns >= PARALLEL_ELEMENTS).run(&[(experts, &copy_expert)]);
}

/// Calls `change` with the token of each used row, and that row of `from`. Stores what it leaves in `to`.
fn map_rows(
    rows: &Rows<'_>,
    [from, to]: [Tensor<'_>; 2],
    change: impl Fn(usize, usize, &mut [f32]) -> Result<()>,
) -> Result<()> {
    let [from, to, tokens] = [from, to, rows.token_of_row].map(matrix);
    let mut values = vec![0.0; from.cols];
    for row in 0..tokens.cols {
        // SAFETY: all three have this row, and the last may be written.
        unsafe {
            let Ok(token) = usize::try_from(tokens.index(0, row)) else { break };
            from.read_floats(row, 0, &mut values);
            change(row, token, &mut values)?;
            to.write_floats(row, 0, &values);
        }
    }
    Ok(())
}

/// `factor` has been packed, and has `adapter_rank` ranks for each adapter.
pub(super) fn shrink(
    rows: &Rows<'_>,
    (x, factor): (Operand<'_>, Tensor<'_>),
    (scale, adapter_rank): (f32, usize),
    TensorMut(out): TensorMut<'_>,
) -> Result<()> {
    let call = GemmCall { counts: Some(rows.counts), invariance: rows.invariance, ..GemmCall::new(x, factor.into()) };
    // SAFETY: `rows` vouches for the gather, and nothing but the result is written.
    unsafe { rows.pass.gemm_into(call, TensorMut(out)) }?;
    map_rows(rows, [out, out], |_, token, values| {
        // SAFETY: there is an id for each token.
        let (id, adapters) = (rows.adapter_ids.map_or(0, |ids| unsafe { matrix(ids).index(0, token) }), rows.adapters);
        require!(
            id < adapters as i64,
            "`adapter_ids` has {id} for token {token}, but an id must be below the number of adapters, {adapters}; \
             give a token without one -1"
        );
        for (adapter, own) in (0..).zip(values.chunks_mut(adapter_rank)) {
            own.iter_mut().for_each(|value| *value = if adapter == id { scale * *value } else { 0.0 });
        }
        Ok(())
    })
}

pub(super) fn wgrad(
    rows: &Rows<'_>,
    (shrunk, row_weights): (Tensor<'_>, Option<Tensor<'_>>),
    x: Operand<'_>,
    TensorMut(out): TensorMut<'_>,
) -> Result<()> {
    let (pass, ([experts, _, columns], _)) = (rows.pass, out.in_three_dimensions());
    let weighted = pass.empty(rows.dtype, shrunk.shape())?;
    map_rows(rows, [shrunk, weighted.tensor()], |row, _, values| {
        let mut weight = [1.0];
        // SAFETY: there is a weight for each row.
        row_weights.inspect(|&weights| unsafe { matrix(weights).read_floats(0, row, &mut weight) });
        values.iter_mut().for_each(|value| *value *= weight[0]);
        Ok(())
    })?;
    let mut sums = pass.empty(rows.dtype, &[experts, columns, shrunk.shape()[1]])?;
    // SAFETY: `rows` vouches for the gather.
    unsafe { pass.wgrad(x, weighted.tensor().into(), Some(rows.counts), sums.tensor_mut(), false) }?;
    match out.is_contiguous() {
        true => pack(sums.tensor().transposed(), TensorMut(out)),
        false => pack(sums.tensor(), TensorMut(out.transposed())),
    }
    Ok(())
}
