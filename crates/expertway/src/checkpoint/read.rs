//! Fills the caller's memory from pieces, on all cores.

use std::sync::{Mutex, PoisonError};
use std::{ptr, slice, thread};

use expertway_jit::parallel_map;

use super::error::refuse;
use super::piece::Piece;
use super::prefetch::{Reading, fetch};
use super::source::progress_bar;
use crate::base::{Result, TensorMut, require};
use crate::numeric::DType;
use crate::runtime::{Argument, Device};

/// Checks that `out` is contiguous, and fits a tensor of shape `whole` from index `first` on. Returns its length and bytes.
pub fn host_slice<'a>(
    out: TensorMut<'a>,
    dtypes: &[DType],
    first: usize,
    whole: &[usize],
) -> Result<(usize, &'a mut [u8])> {
    let out = &out.0;
    Argument::new("out", out, &Device::cpu(), dtypes)?;
    let (shape, span) = (out.shape(), out.span());
    require!(
        shape.len() == whole.len() && shape[1..] == whole[1..] && first.saturating_add(shape[0]) <= whole[0],
        "`out` has shape {shape:?}, but must be a slice from {first} on of {whole:?}"
    );
    let row_major = |dim: usize| shape[dim] <= 1 || out.strides()[dim] == shape[dim + 1..].iter().product::<usize>();
    require!((0..shape.len()).all(row_major), "`out` has strides {:?}, but must be contiguous", out.strides());
    if span.is_empty() {
        return Ok((shape[0], &mut []));
    }
    // SAFETY: a contiguous host view covers exactly its span, and a `TensorMut` is the only user of its elements.
    Ok((shape[0], unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(span.start), span.len()) }))
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Bytes of a result, and the pieces that they are made from.
pub struct Job<'a, T> {
    pub pieces: &'a [Piece],
    pub what: T,
    pub out: Mutex<&'a mut [u8]>,
}

/// Fills each job's bytes, for `at_once` jobs at a time. What they need from the hub is fetched on the calling thread.
pub fn run_jobs<T: Sync>(
    reading: &Reading<'_>,
    mut jobs: Vec<Job<'_, T>>,
    at_once: usize,
    go_on: &mut dyn FnMut() -> bool,
    fill: impl Fn(&Job<'_, T>, &mut [u8]) -> Result<()> + Sync,
) -> Result<()> {
    let advance = progress_bar(reading.part.name(), reading.bytes);
    let run = |jobs: &[Job<'_, T>], go_on: &mut dyn FnMut() -> bool| {
        for batch in jobs.chunks(at_once) {
            if !go_on() {
                refuse!("reading `{}` was interrupted", reading.part.name());
            }
            // Not rayon's global pool: a forked child would wait for ever on its parent's threads.
            let outcomes = parallel_map(batch, |job| {
                let mut out = job.out.lock().unwrap_or_else(PoisonError::into_inner);
                fill(job, &mut out).map(|()| advance(out.len()))
            });
            outcomes.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    };
    let Some(download) = reading.download else { return run(&jobs, go_on) };
    // Only neighbours in a file share a request, and files are in alphabetical order, with expert 10 after expert 1.
    jobs.sort_by_key(|job| (&job.pieces[0].tensor.file.name, job.pieces[0].tensor.offset));
    let mut rest = &jobs[..];
    while !rest.is_empty() {
        let (count, spans) = fetch(download, reading, rest.iter().map(|job| job.pieces), go_on)?;
        let outcome = run(&rest[..count], go_on);
        download.release(spans);
        rest = outcome.map(|()| &rest[count..])?;
    }
    Ok(())
}
