//! Says which bytes of the hub's files a read needs, so that they are fetched together and not tensor by tensor.
//!
//! Bytes that this leaves out are still read correctly, with a request of their own.

use std::{collections::BTreeMap, ops::Range};

use super::error::refuse;
use super::part::{Part, Stored};
use super::piece::{Content, Piece};
use super::schemes::CODES;
use super::source::{BATCH_BYTES, Block, Download, Span, Spans};
use crate::base::Result;

/// The parts of which a rank reads only its own experts. Their scales come with them.
const ROUTED: [Part; 2] = [Part::GateUp, Part::Down];

/// A read of some experts, or rows, of one part.
pub struct Reading<'a> {
    /// Present if any of the layer's files is on the hub.
    pub download: Option<&'a Download>,
    pub parts: &'a BTreeMap<Part, Stored>,
    pub part: Part,
    pub experts: Range<usize>,
    /// The size of the result.
    pub bytes: usize,
}

/// Tells `download` where the tensors of `block` lie that are not on disk.
pub fn list_tensors(download: &Download, block: &Block) {
    let tensors = block.values().filter(|tensor| tensor.file.is_remote()).map(|tensor| {
        let span =
            Span { file: tensor.file.name.clone(), start: tensor.offset, end: tensor.offset + tensor.bytes as u64 };
        (tensor.name.clone(), (span, tensor.shape.first().copied().unwrap_or(1)))
    });
    download.tensors.get_or_init(|| tensors.collect());
}

/// Fetches what the first few of `jobs` read. Returns how many those are, and the spans to release after them.
pub fn fetch<'p>(
    download: &Download,
    reading: &Reading<'_>,
    jobs: impl Iterator<Item = &'p [Piece]>,
    go_on: &mut dyn FnMut() -> bool,
) -> Result<(usize, Spans)> {
    let (mut now, mut bytes, mut count) = (Spans::new(), 0, 0);
    for pieces in jobs {
        for span in pieces.iter().flat_map(|piece| spans(download, piece)) {
            bytes += if now.contains(&span) { 0 } else { span.bytes() };
            now.insert(span);
        }
        count += 1;
        if bytes >= BATCH_BYTES {
            break;
        }
    }
    // In a file, each expert's down lies between gates and ups, so reading those may fetch half as much again.
    let room = BATCH_BYTES + reading.bytes as u64 / 2;
    if let Err(why) = download.fetch(&now, || later(download, reading), room, go_on) {
        refuse!("cannot download `{}`: {why}", reading.part.name());
    }
    Ok((count, now))
}

/// The spans that loading the whole layer will need, with only those routed experts that `reading` covers.
fn later(download: &Download, reading: &Reading<'_>) -> Spans {
    let pieces = reading.parts.iter().flat_map(|(part, stored)| match ROUTED.contains(part) {
        true if ROUTED.contains(&reading.part) => stored.pieces_of(reading.experts.clone()),
        true => &[],
        false => &stored.pieces,
    });
    let weights = pieces.filter(|piece| !matches!(piece.content, Content::ScalesOnly { .. }));
    weights.flat_map(|piece| spans(download, piece)).collect()
}

/// The piece's share of its own tensor, and of those that go with it.
fn spans(download: &Download, piece: &Piece) -> Vec<Span> {
    let (own, Some(tensors)) = (&piece.tensor, download.tensors.get()) else { return Vec::new() };
    // The names of a weight's scales, zero points and groups start as its own does.
    let mut suffixes = CODES.into_iter().chain([".weight", "_qdata"]);
    let stem = suffixes.find_map(|end| own.name.strip_suffix(end.trim_start_matches('.'))).unwrap_or(&own.name);
    let siblings = tensors.range(stem.to_owned()..).take_while(|(name, _)| name.starts_with(stem));
    let read = siblings.filter(|(name, _)| match **name == own.name {
        true => !matches!(piece.content, Content::ScalesOnly { .. }),
        // The bias of stacked experts is a part of its own.
        false => !name.ends_with("_proj_bias"),
    });
    let shares = read.map(|(_, (whole, count))| {
        if own.shape.len() < 3 || *count != own.shape[0] {
            return whole.clone();
        }
        let bytes = whole.bytes() / *count as u64;
        let start = whole.start + piece.index as u64 * bytes;
        Span { file: whole.file.clone(), start, end: start + bytes }
    });
    shares.filter(|span| span.bytes() > 0).collect()
}
