//! Byte ranges of the hub's files: fetches many in few requests, and holds them until they have been read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::client::{Answer, Client};
use crate::checkpoint::error::zeroed;

/// The most that one request asks for.
const REQUEST_BYTES: u64 = 64 << 20;
const REQUESTS_AT_ONCE: usize = 4;
/// The bytes that are fetched together, enough to fill all of those requests.
pub const BATCH_BYTES: u64 = REQUEST_BYTES * REQUESTS_AT_ONCE as u64;
/// A gap between two spans is fetched too, to save a request, if the second span is this many times as long.
const WASTE_RATIO: u64 = 16;
/// Spans up to this size stay after they have been read, since the scales of FP8 weights are read more than once.
const KEPT_BYTES: u64 = 64 << 10;
/// Downloads in a row that may break off before their first byte.
const ATTEMPTS: u32 = 3;

/// Bytes of a file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub file: String,
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub fn bytes(&self) -> u64 {
        self.end - self.start
    }

    fn at(file: &str, offset: u64) -> Self {
        Self { file: file.to_owned(), start: offset, end: offset }
    }
}

/// Spans in the order of their files, none of which overlaps another.
pub type Spans = BTreeSet<Span>;

/// Reads the files of one commit.
pub struct Download {
    client: Box<dyn Client>,
    commit: String,
    /// The tensors that are to be read, by name, each with the size of its first dimension.
    pub tensors: OnceLock<BTreeMap<String, (Span, usize)>>,
    /// Every span that has been fetched, with its bytes until they are released.
    fetched: Mutex<BTreeMap<Span, Option<Arc<Vec<u8>>>>>,
}

impl Download {
    pub fn new(client: Box<dyn Client>, commit: String) -> Self {
        Self { client, commit, tensors: OnceLock::new(), fetched: Mutex::default() }
    }

    pub fn size(&self, file: &str) -> Answer<Option<u64>> {
        self.client.size(&self.commit, file)
    }

    /// Copies from a span that is held, or else makes a request.
    pub fn read_at(&self, file: &str, offset: u64, out: &mut [u8]) -> Answer<()> {
        let wanted = Span { end: offset + out.len() as u64, ..Span::at(file, offset) };
        let held = self.fetched().range(..Span::at(file, offset + 1)).next_back().and_then(|(span, bytes)| {
            Some((span.start, bytes.clone().filter(|_| span.file == file && span.end >= wanted.end)?))
        });
        match held {
            Some((start, bytes)) => out.copy_from_slice(&bytes[(offset - start) as usize..][..out.len()]),
            None => self.request(&[wanted], &mut || true, |part, bytes| {
                out[(part.start - offset) as usize..][..bytes.len()].copy_from_slice(bytes);
            })?,
        }
        Ok(())
    }

    /// Fetches the spans that are needed `now`, and holds them until they are released.
    ///
    /// A span that is needed `later` is fetched too if that joins two requests into one. Such spans take at most
    /// `room` bytes in all.
    pub fn fetch(
        &self,
        now: &Spans,
        later: impl FnOnce() -> Spans,
        room: u64,
        go_on: &mut dyn FnMut() -> bool,
    ) -> Answer<()> {
        let (spans, runs) = {
            let fetched = self.fetched();
            let missing: Spans =
                now.iter().filter(|span| !matches!(fetched.get(span), Some(Some(_)))).cloned().collect();
            if missing.is_empty() {
                return Ok(());
            }
            let held = fetched.iter().filter(|(span, bytes)| bytes.is_some() && !now.contains(span));
            let room = room.saturating_sub(held.map(|(span, _)| span.bytes()).sum());
            join(missing, &later().into_iter().filter(|span| !fetched.contains_key(span)).collect(), room)
        };
        let mut filled = BTreeMap::new();
        for span in spans {
            let bytes = zeroed::<u8>(span.bytes() as usize).map_err(|error| error.to_string())?;
            filled.insert(span, bytes);
        }
        self.request(&runs, go_on, |part, bytes| {
            let touched = filled.range_mut(..Span::at(&part.file, part.end)).rev();
            for (span, out) in touched.take_while(|(span, _)| span.file == part.file && span.end > part.start) {
                let (start, end) = (span.start.max(part.start), span.end.min(part.end));
                let within = |outer: &Span| (start - outer.start) as usize..(end - outer.start) as usize;
                out[within(span)].copy_from_slice(&bytes[within(part)]);
            }
        })?;
        self.fetched().extend(filled.into_iter().map(|(span, bytes)| (span, Some(Arc::new(bytes)))));
        Ok(())
    }

    /// Frees the memory of spans that have been read.
    pub fn release(&self, spans: Spans) {
        self.fetched().extend(spans.into_iter().filter(|span| span.bytes() > KEPT_BYTES).map(|span| (span, None)));
    }

    fn fetched(&self) -> MutexGuard<'_, BTreeMap<Span, Option<Arc<Vec<u8>>>>> {
        self.fetched.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Hands all bytes of `runs` to `receive`, in parts. A download that breaks off goes on from there.
    fn request(
        &self,
        runs: &[Span],
        go_on: &mut dyn FnMut() -> bool,
        mut receive: impl FnMut(&Span, &[u8]),
    ) -> Answer<()> {
        let mut waiting: Vec<(&str, Range<u64>)> = Vec::new();
        for Span { file, start, end } in runs {
            let starts = (*start..*end).step_by(REQUEST_BYTES as usize);
            waiting.extend(starts.map(|start| (file.as_str(), start..(start + REQUEST_BYTES).min(*end))));
        }
        let mut failures = 0;
        while !waiting.is_empty() {
            if !go_on() {
                return Err("it was interrupted".to_owned());
            }
            let asked = waiting.len().min(REQUESTS_AT_ONCE);
            let answers = self.client.read(&self.commit, &waiting[..asked])?;
            failures = if answers.iter().all(Vec::is_empty) { failures + 1 } else { 0 };
            if failures == ATTEMPTS {
                return Err(format!("the download broke off {ATTEMPTS} times in a row"));
            }
            for ((file, range), bytes) in waiting.iter_mut().zip(answers) {
                let part = Span { end: range.start + bytes.len() as u64, ..Span::at(file, range.start) };
                receive(&part, &bytes);
                range.start = part.end;
            }
            waiting.retain(|(_, range)| !range.is_empty());
        }
        Ok(())
    }
}

/// The spans to hold, which are `needed` and up to `room` bytes of `later`, and the runs of bytes that cover them.
fn join(needed: Spans, later: &Spans, mut room: u64) -> (Vec<Span>, Vec<Span>) {
    let (mut spans, mut runs) = (Vec::new(), Vec::<Span>::new());
    for span in needed {
        let near = runs.last_mut().filter(|run| run.file == span.file && span.start - run.end <= REQUEST_BYTES);
        let joined = near.is_some_and(|run| {
            let between = later.range(Span::at(&run.file, run.end)..Span::at(&run.file, span.start));
            let useful: u64 = between.clone().map(Span::bytes).sum();
            let joins = useful <= room && span.start - run.end - useful <= span.bytes() / WASTE_RATIO;
            if joins {
                spans.extend(between.cloned());
                (run.end, room) = (span.end, room - useful);
            }
            joins
        });
        if !joined {
            runs.push(span.clone());
        }
        spans.push(span);
    }
    (spans, runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn spans(ranges: &[[u64; 2]]) -> Spans {
        ranges.iter().map(|&[start, end]| Span { file: "a".to_owned(), start, end }).collect()
    }

    fn runs(needed: &[[u64; 2]], later: &[[u64; 2]], room: u64) -> Vec<[u64; 2]> {
        join(spans(needed), &spans(later), room).1.iter().map(|run| [run.start, run.end]).collect()
    }

    #[test]
    fn what_is_needed_later_joins_requests_only_while_there_is_room() {
        let (needed, later) = ([[10, 30], [40, 60], [70, 90]], [[0, 10], [30, 40], [60, 70], [90, 100]]);
        assert_eq!(runs(&needed, &later, 20), [[10, 90]]);
        assert_eq!(runs(&needed, &later, 19), [[10, 60], [70, 90]]);
        assert_eq!(runs(&needed, &later, 0), needed);
        let apart = [[0, MIB], [66 * MIB, 67 * MIB]];
        assert_eq!(runs(&apart, &[[MIB, 66 * MIB]], u64::MAX), apart);
    }

    /// Each MiB of its file holds its own number. A download of more than 40 MiB breaks off there.
    struct Numbered;

    impl Client for Numbered {
        fn commit(&self, _: &str, _: &str) -> Answer<Option<String>> {
            unreachable!()
        }

        fn size(&self, _: &str, _: &str) -> Answer<Option<u64>> {
            unreachable!()
        }

        fn read(&self, _: &str, ranges: &[(&str, Range<u64>)]) -> Answer<Vec<Vec<u8>>> {
            assert!(ranges.iter().all(|(_, range)| range.end - range.start <= REQUEST_BYTES));
            let blocks = |range: &Range<u64>| (range.start / MIB..range.end / MIB).take(40);
            let bytes =
                |range| blocks(range).map(|number| vec![number as u8; MIB as usize]).collect::<Vec<_>>().concat();
            Ok(ranges.iter().map(|(_, range)| bytes(range)).collect())
        }
    }

    #[test]
    fn a_span_is_put_together_from_several_requests_and_then_freed() {
        let (download, now) =
            (Download::new(Box::new(Numbered), String::new()), spans(&[[MIB, 3 * MIB], [4 * MIB, 70 * MIB]]));
        download.fetch(&now, Spans::new, 0, &mut || true).unwrap();
        for number in [2, 5, 41, 65, 69] {
            let mut pair = [0; 2];
            download.read_at("a", number * MIB - 1, &mut pair).unwrap();
            assert_eq!(pair, [number as u8 - 1, number as u8]);
        }
        download.release(now);
        assert!(download.fetched().values().all(Option::is_none));
    }

    #[test]
    fn at_most_a_sixteenth_is_wasted() {
        assert_eq!(runs(&[[0, 8], [10, 42], [45, 77]], &[], u64::MAX), [[0, 42], [45, 77]]);
    }
}
