//! The protocol with one of its orderings left out, which shows that the simulation and the model check can fail.

use super::{MailboxLayout, Shmem};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    None,
    /// A put and then a signal, with no fence between them, in place of a put with a signal.
    NoFenceAfterPut,
    NoFenceAfterRead,
    NoQuiet,
    NoWaitForEmptied,
}

pub struct Flawed<S>(pub S, pub Flaw, pub MailboxLayout);

impl<S: Shmem> Shmem for Flawed<S> {
    fn write(&mut self, target: u64, bytes: &[u8]) {
        self.0.write(target, bytes);
    }

    fn read(&mut self, source: u64, bytes: &mut [u8]) {
        self.0.read(source, bytes);
    }

    fn put_signal(&mut self, target: u64, source: u64, bytes: usize, signal: (u64, u64), pe: u32) {
        if self.1 != Flaw::NoFenceAfterPut {
            return self.0.put_signal(target, source, bytes, signal, pe);
        }
        // Only a GPU uses the counts in a region.
        self.0.put_signal(target, source, bytes, (self.2.counts, 0), pe);
        self.0.signal(signal, pe);
    }

    fn signal(&mut self, signal: (u64, u64), pe: u32) {
        self.0.signal(signal, pe);
    }

    fn test(&mut self, signal: (u64, u64)) -> bool {
        (self.1 == Flaw::NoWaitForEmptied && signal.0 >= self.2.emptied) || self.0.test(signal)
    }

    fn fence(&mut self) {
        if self.1 != Flaw::NoFenceAfterRead {
            self.0.fence();
        }
    }

    fn quiet(&mut self) {
        if self.1 != Flaw::NoQuiet {
            self.0.quiet();
        }
    }

    fn pause(&mut self, peer: usize) -> bool {
        self.0.pause(peer)
    }
}
