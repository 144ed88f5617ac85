//! The all-gather with which ranks share the outcome of each stage of forming a group.

use serde_json::{Value, json};

use crate::base::error::{Error, Result};

/// Every message has this size, which suits all-gathers that take only equal parts.
const MESSAGE_BYTES: usize = 2048;
/// The most characters of an error that fit in a message, however JSON escapes them.
const ERROR_CHARS: usize = 320;

pub(crate) type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

/// Shares an outcome. If every rank succeeded, returns this one's, and what each had to say.
pub(crate) fn share<T>(all_gather: AllGather<'_>, outcome: Result<(T, Value)>) -> Result<(T, Vec<Value>)> {
    let said = match &outcome {
        Ok((_, said)) => said.clone(),
        Err(error) => json!({ "error": error.to_string().chars().take(ERROR_CHARS).collect::<String>() }),
    };
    let mut message = said.to_string().into_bytes();
    message.resize(MESSAGE_BYTES, b' ');
    let gathered = all_gather(&message);
    let (own, gathered) = (outcome?.0, gathered?);
    let heard = gathered.chunks(MESSAGE_BYTES).map(|message| serde_json::from_slice(message).ok());
    let Some(heard) = heard.collect::<Option<Vec<Value>>>().filter(|heard| heard.contains(&said)) else {
        return Err(Error::Value("`all_gather` must return every rank's bytes, joined in the order of ranks".into()));
    };
    match heard.iter().enumerate().find_map(|(rank, said)| Some((rank, said["error"].as_str()?))) {
        Some((rank, error)) => Err(Error::Group(format!("rank {rank} could not join the group: {error}"))),
        None => Ok((own, heard)),
    }
}
