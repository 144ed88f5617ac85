//! The library's one error type.

/// Why an operation was refused or failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument has a wrong value, shape, layout or location.
    #[error("{0}")]
    Value(String),
    /// An argument has a wrong element type.
    #[error("{0}")]
    Type(String),
    /// The GPU, its driver or the run-time compiler is missing or failed.
    #[error("{0}")]
    Gpu(String),
    /// A checkpoint cannot be fetched or read, or holds something unsupported.
    #[error("{0}")]
    Checkpoint(String),
    /// A rank of an expert group is late, has left or disagrees. The group cannot be used again.
    #[error("{0}")]
    Group(String),
}

/// The result of every fallible call.
pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Value`] with the formatted message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Value(format!($($message)+)));
        }
    }};
}
pub(crate) use require;
