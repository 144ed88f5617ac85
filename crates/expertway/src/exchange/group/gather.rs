//! The all-gather with which ranks share the outcome of each stage of forming a group.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::base::{Error, GroupError, Result};

/// Every message has this size, which suits all-gathers that take only equal parts.
const MESSAGE_BYTES: usize = 2048;
/// The most bytes of an error that fit in a message, if JSON escapes every one.
const ERROR_BYTES: usize = 1000;

pub(crate) type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Outcome<M> {
    Failed { error: String },
    Succeeded(M),
}

/// A long error loses its middle, since its remedy comes last.
fn shortened(error: &str) -> String {
    let error = error.replace(char::is_control, " ");
    if error.len() <= ERROR_BYTES {
        return error;
    }
    let [start, end] = [0, error.len() - ERROR_BYTES / 2].map(|at| &error.as_bytes()[at..at + ERROR_BYTES / 2]);
    format!("{} ... {}", String::from_utf8_lossy(start), String::from_utf8_lossy(end))
}

/// Shares an outcome, which has a value to keep and a message for all ranks. If every rank has succeeded, returns that
/// value and every rank's message.
pub(crate) fn share<T, M: Serialize + DeserializeOwned>(
    all_gather: AllGather<'_>,
    outcome: Result<(T, M)>,
) -> Result<(T, Vec<M>)> {
    let said = match &outcome {
        Ok((_, message)) => Outcome::Succeeded(message),
        Err(error) => Outcome::Failed { error: shortened(&error.to_string()) },
    };
    let mut sent = serde_json::to_vec(&said).map_err(|error| Error::Group(error.to_string().into()))?;
    sent.resize(MESSAGE_BYTES, b' ');
    let gathered = all_gather(&sent);
    let (own, gathered) = (outcome?.0, gathered?);
    let parts = gathered.chunks(MESSAGE_BYTES);
    let outcomes: Option<Vec<Outcome<M>>> = parts.clone().map(|part| serde_json::from_slice(part).ok()).collect();
    let Some(outcomes) = outcomes.filter(|_| parts.clone().any(|part| part == sent)) else {
        return Err(Error::Value("`all_gather` must return every rank's bytes, joined in the order of ranks".into()));
    };
    let messages = outcomes.into_iter().enumerate().map(|(rank, outcome)| match outcome {
        Outcome::Succeeded(message) => Ok(message),
        Outcome::Failed { error } => {
            Err(GroupError::new(rank, format!("rank {rank} could not join the group: {error}")))
        }
    });
    Ok((own, messages.collect::<std::result::Result<_, _>>().map_err(Error::Group)?))
}

/// Returns `outcome` if every rank has succeeded.
pub(crate) fn all_succeed<T>(all_gather: AllGather<'_>, outcome: Result<T>) -> Result<T> {
    Ok(share(all_gather, outcome.map(|value| (value, ())))?.0)
}
