//! Errors for bad checkpoints, among them sizes that would abort the process if they were simply allocated.

use crate::base::{Element, Result};

/// Returns `Error::Checkpoint` with the formatted message.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::Error::Checkpoint(format!($($message)+)))
    };
}
pub(super) use refuse;

/// `len` zeros, or an error if they do not fit in memory.
pub fn zeroed<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    if values.try_reserve_exact(len).is_err() {
        refuse!("{len} {} values do not fit in memory", T::DTYPE);
    }
    // SAFETY: every `Element` is a number, for which all-zero bits are valid.
    values.resize(len, unsafe { std::mem::zeroed() });
    Ok(values)
}
