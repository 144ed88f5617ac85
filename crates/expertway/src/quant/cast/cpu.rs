//! The casts on the CPU. A task widens one tile to FP32, and casts its rows and then those of its transpose.

use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{array, slice};

use super::desc::{Casting, TILE};
use super::format::{Blocking, Format};
use super::operands::{Orientation, Stack};
use crate::base::Result;
use crate::groups::read_counts;
use crate::numeric::{F8E4M3, mx_exponent, mx_value};
use crate::runtime::Team;

/// Below this many values, waking threads costs more than it saves.
const PARALLEL_VALUES: usize = 1 << 16;

type Values = [[f32; TILE]; TILE];

/// Where a tile lies in one orientation.
#[derive(Clone, Copy)]
struct Span {
    matrix: usize,
    first_line: usize,
    lines: usize,
    first_value: usize,
    values: usize,
}

/// The greatest magnitude, skipping NaN. Comparing bits lets the loop be vectorised.
fn magnitude(values: &[f32]) -> f32 {
    let bits = values.iter().map(|value| if value.is_nan() { 0 } else { value.abs().to_bits() as i32 });
    f32::from_bits(bits.fold(0, i32::max) as u32)
}

fn float_at(address: usize) -> *mut f32 {
    with_exposed_provenance_mut(address)
}

/// # Safety
/// The operands must be host memory that is valid for the call.
pub(super) unsafe fn run(casting: &Casting) -> Result<()> {
    let Casting { x, rows, counts, rule, blocking, copies, .. } = casting;
    // SAFETY: by this function's contract.
    let groups = counts.map_or_else(|| Ok(vec![*rows]), |counts| unsafe { read_counts(&counts, *rows, None) })?;
    let (mut row_tiles, mut start) = (Vec::new(), 0);
    for count in groups {
        let end = start + count;
        row_tiles.extend((start..end).step_by(TILE).map(|first| (first, TILE.min(end - first))));
        start = end;
    }
    let column_tiles = x.first.cols.div_ceil(TILE);
    let tasks = x.count * row_tiles.len() * column_tiles;
    let spans = |task: usize| {
        let (strip, first_column) = (task / column_tiles, task % column_tiles * TILE);
        let (matrix, row_tile) = (strip / row_tiles.len(), strip % row_tiles.len());
        let ((first_row, rows), columns) = (row_tiles[row_tile], TILE.min(x.first.cols - first_column));
        let padded_rows = if counts.is_some() { TILE } else { rows };
        [
            Span { matrix, first_line: first_row, lines: rows, first_value: first_column, values: columns },
            Span {
                matrix,
                first_line: first_column,
                lines: columns,
                first_value: row_tile * TILE,
                values: padded_rows,
            },
        ]
    };
    let team = Team::new(x.count * start * x.first.cols >= PARALLEL_VALUES);

    // Floats that are not negative are ordered as their bits are.
    let greatest = AtomicU32::new(0);
    let measure = |values: &Values, span: Span| magnitude(values[..span.lines].as_flattened());
    // One read of the tensor. It casts if there is `of_tensor`, the multiplier and the scale of the whole.
    let pass = |measures: bool, of_tensor: Option<(f32, f32)>| {
        team.run(&[(tasks, &|task| {
            let (mut values, [by_rows, by_columns]) = ([[0.0; TILE]; TILE], spans(task));
            // SAFETY: the span lies within the rows.
            unsafe { read_tile(casting, by_rows, &mut values) };
            if measures {
                greatest.fetch_max(measure(&values, by_rows).to_bits(), Relaxed);
            }
            let Some(of_tensor) = of_tensor else { return };
            let shared =
                if *blocking == Blocking::Square { rule.scaling(measure(&values, by_rows)) } else { of_tensor };
            if let Some(copy) = &copies[0] {
                // SAFETY: the span lies within the copy, and is this task's alone.
                unsafe { write_tile(casting, copy, by_rows, &values, shared) };
            }
            if let Some(copy) = &copies[1] {
                transpose(&mut values);
                // SAFETY: as above.
                unsafe { write_tile(casting, copy, by_columns, &values, shared) };
            }
        })]);
    };
    // SAFETY: by this function's contract.
    let history = casting.history.map(|history| unsafe { history.on_host() });
    let predicted = history.and_then(|history| history.predict(rule));
    if casting.measures() {
        pass(true, predicted.map(|x| (x, 1.0 / x)));
    }
    let measured = f32::from_bits(greatest.load(Relaxed));
    // SAFETY: by this function's contract.
    let delayed = casting.multiplier.map(|address| unsafe { *float_at(address) });
    let of_tensor = delayed.map_or_else(|| rule.scaling(measured), |x| (x, 1.0 / x));
    if predicted != Some(of_tensor.0) {
        pass(casting.amax.is_some(), Some(of_tensor));
    }
    if let Some(history) = history {
        history.record(rule, measured);
    }

    for address in copies.iter().flatten().filter_map(|copy| copy.tensor_scale) {
        // SAFETY: by this function's contract.
        unsafe { *float_at(address) = of_tensor.1 };
    }
    if let Some(amax) = casting.amax.map(float_at) {
        // SAFETY: by this function's contract.
        unsafe { *amax = f32::from_bits((*amax).to_bits().max(greatest.into_inner())) };
    }
    Ok(())
}

/// Goes in squares of 8, because a whole column falls into too few sets of the cache.
fn transpose(values: &mut Values) {
    for (top, left) in (0..TILE).step_by(8).flat_map(|top| (0..=top).step_by(8).map(move |left| (top, left))) {
        let turned = |top: usize, left: usize| -> [[f32; 8]; 8] {
            array::from_fn(|row| array::from_fn(|column| values[top + column][left + row]))
        };
        let (lower, upper) = (turned(top, left), turned(left, top));
        for row in 0..8 {
            values[left + row][top..top + 8].copy_from_slice(&lower[row]);
            values[top + row][left..left + 8].copy_from_slice(&upper[row]);
        }
    }
}

/// Leaves alone the values that do not exist.
///
/// # Safety
/// The span must lie within the rows that are cast.
unsafe fn read_tile(casting: &Casting, span: Span, values: &mut Values) {
    let x = casting.x.matrix(span.matrix);
    for (row, values) in (span.first_line..).zip(&mut values[..span.lines]) {
        // SAFETY: by this function's contract. A negative row wraps to a huge one, and is not read.
        unsafe {
            let source = casting.gather.map_or(row, |gather| gather.index(0, row) as usize);
            if source < x.rows {
                x.read_floats(source, span.first_value, &mut values[..span.values]);
            }
        }
    }
}

/// `shared` is the multiplier and the scale of the whole tensor, or for square blocks of the tile.
///
/// # Safety
/// The span must lie within `copy`, where nothing else is using it.
unsafe fn write_tile(casting: &Casting, copy: &Orientation, span: Span, values: &Values, shared: (f32, f32)) {
    let Casting { element, blocking, rule, .. } = *casting;
    let (data, width, per_byte) = (copy.data.matrix(span.matrix), blocking.shape()[1].min(TILE), element.per_byte());
    let mut codes = [0; TILE];
    for (line, values) in (span.first_line..).zip(&values[..span.lines]) {
        let blocks = values[..span.values].chunks(width).zip(codes.chunks_mut(width));
        for (block, (values, codes)) in (span.first_value / width..).zip(blocks) {
            // SAFETY: by this function's contract, and the format has scales of this type.
            let set_float = |scale: f32| unsafe { *copy.scale(span.matrix, line, block) = scale };
            // SAFETY: as above.
            let set_byte = |scale: u8| unsafe { *copy.scale(span.matrix, line, block) = scale };
            let multiplier = match blocking {
                Blocking::Whole => shared.0,
                Blocking::Line | Blocking::Square => {
                    let (multiplier, scale) =
                        if blocking == Blocking::Line { rule.scaling(magnitude(values)) } else { shared };
                    set_float(scale);
                    multiplier
                }
                Blocking::Mx => {
                    let exponent = mx_exponent(magnitude(values), element.largest);
                    set_byte(exponent);
                    mx_value(0xfe - exponent)
                }
                Blocking::Nv => {
                    let scale = F8E4M3::from_f32(magnitude(values) * (shared.0 * (1.0 / element.largest)));
                    set_byte(scale.0);
                    (1.0 / (scale.to_f32() * shared.1)).min(f32::MAX)
                }
            };
            codes.iter_mut().zip(values).for_each(|(code, value)| *code = element.round(value * multiplier));
        }
        // SAFETY: by this function's contract.
        let out =
            unsafe { slice::from_raw_parts_mut(data.at(line, span.first_value / per_byte), span.values / per_byte) };
        if per_byte == 1 {
            out.copy_from_slice(&codes[..span.values]);
        } else {
            out.iter_mut().zip(codes.as_chunks::<2>().0).for_each(|(out, [low, high])| *out = low | high << 4);
        }
    }
}

/// # Safety
/// The operands must be host memory of matching shapes that is valid for the call, and not empty.
pub(super) unsafe fn restore(copy: &Orientation, format: Format, out: &Stack) {
    let (element, blocking, rows, columns) = (format.element(), format.blocking(), out.first.rows, out.first.cols);
    let (width, per_byte) = (blocking.shape()[1].min(TILE), element.per_byte());
    let table: [f32; 256] = array::from_fn(|code| element.value(code as u8));
    // SAFETY: by this function's contract.
    let tensor_scale = copy.tensor_scale.map_or(1.0, |address| unsafe { *float_at(address) });
    let restore_row = |matrix: usize, row: usize| {
        let mut values = [0.0; TILE];
        for (block, first) in (0..columns).step_by(width).enumerate() {
            let values = &mut values[..width.min(columns - first)];
            // SAFETY: the block lies within the operands, the format has scales of these types, and a row is one task's.
            unsafe {
                let scale = match blocking {
                    Blocking::Whole => 1.0,
                    Blocking::Line | Blocking::Square => *copy.scale(matrix, row, block),
                    Blocking::Mx => mx_value(*copy.scale(matrix, row, block)),
                    Blocking::Nv => F8E4M3(*copy.scale(matrix, row, block)).to_f32(),
                };
                let start = copy.data.matrix(matrix).at::<u8>(row, first / per_byte);
                let codes = slice::from_raw_parts(start, values.len() / per_byte);
                for (i, value) in values.iter_mut().enumerate() {
                    let code = if per_byte == 1 { codes[i] } else { codes[i / 2] >> (i % 2 * 4) };
                    *value = table[usize::from(code)] * scale * tensor_scale;
                }
                out.matrix(matrix).write_floats(row, first, values);
            }
        }
    };
    let (lines, task_lines) = (out.count * rows, (TILE * TILE).div_ceil(columns));
    Team::new(lines * columns >= PARALLEL_VALUES).run_ranges(lines, task_lines, |lines| {
        lines.for_each(|line| restore_row(line / rows, line % rows));
    });
}
