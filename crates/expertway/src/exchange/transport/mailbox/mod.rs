//! Delivers chunks by one-sided puts. The simulated transport runs this code, and `mailbox.cu` follows it.
//!
//! Each rank has a *region* of symmetric memory, with several *mailboxes* for each peer, one in each *lane*. A mailbox
//! has an outbox, an inbox and two signals. Chunks are cut into *pieces*. Piece `n` from one rank to another goes
//! through lane `n % lanes`, in that mailbox's *turn* `n / lanes`:
//!
//! - The sender waits until `emptied` has reached the turn, fills its outbox, and puts that into the receiver's inbox,
//!   with a signal that raises `filled`.
//! - The receiver waits for that signal, copies its inbox, fences, and raises the sender's `emptied`.
//!
//! So no signal has two updates under way, and operations may arrive in any order. Only a put's own signal must follow
//! its data. `emptied` also proves that the put has read the outbox.

#[cfg(test)]
pub(super) mod flaws;
#[cfg(test)]
mod model;

use std::time::Duration;

use super::chunk::Chunk;
pub(crate) use crate::params::{MailboxLayout, MailboxPeer, MailboxTask};

/// How long a rank that closes waits for its peers to empty their inboxes.
pub(super) const DRAIN_TIME: Duration = Duration::from_secs(1);
const WORD: u64 = size_of::<u64>() as u64;

/// What readies a region for a new group. Each step ends on every rank before the next starts on any.
pub(crate) fn first_steps(was_used: bool) -> impl Iterator<Item = MailboxTask> {
    // A group that failed may have left puts under way, whose signals would undo the clearing.
    was_used.then_some(MailboxTask::Quiet).into_iter().chain([MailboxTask::Clear])
}

impl MailboxLayout {
    /// The same on every rank, so `peers` is the most that any has.
    pub fn new(peers: usize, lanes: usize, piece_bytes: usize) -> Self {
        let (mailboxes, lanes, piece_bytes) = ((peers * lanes) as u64, lanes as u32, piece_bytes as u32);
        let inboxes = (4 * mailboxes * WORD).next_multiple_of(256);
        let outboxes = inboxes + mailboxes * u64::from(piece_bytes);
        Self { emptied: mailboxes * WORD, counts: 2 * mailboxes * WORD, inboxes, outboxes, lanes, piece_bytes }
    }

    pub fn region_bytes(&self) -> usize {
        (2 * self.outboxes - self.inboxes) as usize
    }
}

/// The calls of NVSHMEM that the protocol makes, and its accesses to its own region. Addresses are offsets in a region.
pub(super) trait Shmem {
    fn write(&mut self, target: u64, bytes: &[u8]);
    fn read(&mut self, source: u64, bytes: &mut [u8]);
    /// Starts a put that is followed by `signal = value`.
    fn put_signal(&mut self, target: u64, source: u64, bytes: usize, signal: (u64, u64), pe: u32);
    /// Starts to set a signal.
    fn signal(&mut self, signal: (u64, u64), pe: u32);
    /// Whether one of this rank's signals has reached a value. If so, the put that it follows is visible.
    fn test(&mut self, signal: (u64, u64)) -> bool;
    /// Orders this rank's earlier accesses before its later signals.
    fn fence(&mut self);
    /// Waits until all that this rank has started has arrived.
    fn quiet(&mut self);
    /// Lets others run, while this rank waits for one of its peers. Returns whether to go on waiting.
    fn pause(&mut self, peer: usize) -> bool;
}

/// One rank's side of the protocol.
pub(super) struct Mailboxes<S> {
    pub shmem: S,
    layout: MailboxLayout,
    peers: Vec<MailboxPeer>,
    /// For each peer: the pieces that have been received from it, and sent to it.
    counts: Vec<[u64; 2]>,
}

#[derive(Clone, Copy)]
struct Piece {
    chunk: Chunk,
    mailbox: u64,
    turn: u64,
}

impl<S: Shmem> Mailboxes<S> {
    /// The region's signals must be 0.
    pub fn new(shmem: S, layout: MailboxLayout, peers: Vec<MailboxPeer>) -> Self {
        Self { shmem, layout, counts: vec![[0; 2]; peers.len()], peers }
    }

    /// Returns false if a pause has ended the wait. A chunk's `peer` is an index into this rank's peers.
    ///
    /// # Safety
    /// The chunks' memory is valid, and nothing else is using it.
    pub unsafe fn deliver(&mut self, chunks: &[Chunk]) -> bool {
        let (lanes, piece_bytes) = (u64::from(self.layout.lanes), self.layout.piece_bytes as usize);
        // Each direction of each mailbox has a cursor: its pieces, with the next one last.
        let mut cursors = vec![Vec::new(); 2 * self.peers.len() * lanes as usize];
        for whole in chunks {
            let count = &mut self.counts[whole.peer][usize::from(whole.sends)];
            for offset in (0..whole.bytes).step_by(piece_bytes) {
                let chunk =
                    Chunk { address: whole.address + offset, bytes: piece_bytes.min(whole.bytes - offset), ..*whole };
                let piece = Piece { chunk, mailbox: whole.peer as u64 * lanes + *count % lanes, turn: *count / lanes };
                cursors[2 * piece.mailbox as usize + usize::from(whole.sends)].push(piece);
                *count += 1;
            }
        }
        cursors.iter_mut().for_each(|pieces| pieces.reverse());
        while let Some(awaited) = cursors.iter().find_map(|pieces| Some(pieces.last()?.chunk.peer)) {
            let mut has_moved = false;
            for pieces in &mut cursors {
                if let Some(piece) = pieces.pop_if(|piece| self.is_ready(piece)) {
                    // SAFETY: the caller's promise.
                    unsafe { self.move_piece(piece) };
                    has_moved = true;
                }
            }
            if !has_moved && !self.shmem.pause(awaited) {
                return false;
            }
        }
        true
    }

    fn is_ready(&mut self, &Piece { chunk, mailbox, turn }: &Piece) -> bool {
        self.shmem.test(if chunk.sends {
            (self.layout.emptied + mailbox * WORD, turn)
        } else {
            (mailbox * WORD, turn + 1)
        })
    }

    /// # Safety
    /// As for [`Self::deliver`].
    unsafe fn move_piece(&mut self, Piece { chunk, mailbox, turn }: Piece) {
        let MailboxLayout { emptied, inboxes, outboxes, lanes, piece_bytes, .. } = self.layout;
        let (MailboxPeer { pe, index }, lanes) = (self.peers[chunk.peer], u64::from(lanes));
        let (theirs, pitch) = (u64::from(index) * lanes + mailbox % lanes, u64::from(piece_bytes));
        let start = std::ptr::with_exposed_provenance_mut(chunk.address);
        if chunk.sends {
            let outbox = outboxes + mailbox * pitch;
            // SAFETY: the caller's promise.
            self.shmem.write(outbox, unsafe { std::slice::from_raw_parts(start, chunk.bytes) });
            self.shmem.put_signal(inboxes + theirs * pitch, outbox, chunk.bytes, (theirs * WORD, turn + 1), pe);
        } else {
            // SAFETY: likewise.
            self.shmem.read(inboxes + mailbox * pitch, unsafe { std::slice::from_raw_parts_mut(start, chunk.bytes) });
            self.shmem.fence();
            self.shmem.signal((emptied + theirs * WORD, turn + 1), pe);
        }
    }

    /// Waits until nothing is under way to this rank or from it, so that its process may end.
    pub fn drain(&mut self) -> bool {
        let lanes = u64::from(self.layout.lanes);
        for mailbox in 0..self.peers.len() as u64 * lanes {
            let peer = (mailbox / lanes) as usize;
            let turns = (self.counts[peer][1] + lanes - 1 - mailbox % lanes) / lanes;
            while !self.shmem.test((self.layout.emptied + mailbox * WORD, turns)) {
                if !self.shmem.pause(peer) {
                    return false;
                }
            }
        }
        self.shmem.quiet();
        true
    }
}
