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
    Group(GroupError),
}

/// Why an expert group has ended. It prints as its message, and can be made from one with `into`.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct GroupError {
    /// What went wrong.
    pub message: String,
    /// The rank that was late, has left or has refused a call; the lowest, if there are several. It is `None` if no
    /// one rank is known to be at fault, as when ranks disagree.
    pub failed_rank: Option<usize>,
}

impl GroupError {
    /// An error that blames `failed_rank`.
    pub fn new(failed_rank: impl Into<Option<usize>>, message: impl Into<String>) -> Self {
        Self { message: message.into(), failed_rank: failed_rank.into() }
    }
}

impl<T: Into<String>> From<T> for GroupError {
    fn from(message: T) -> Self {
        Self::new(None, message)
    }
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
