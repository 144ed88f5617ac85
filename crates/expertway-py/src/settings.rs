//! A group's settings, as the front passes them.

use std::time::Duration;

use expertway::GroupConfig;
use expertway::internal::deep_ep::config_in_bytes;
use pyo3::prelude::*;

pub fn seconds(timeout: f64) -> expertway::Result<Duration> {
    Duration::try_from_secs_f64(timeout)
        .map_err(|_| expertway::Error::Value(format!("`timeout` is {timeout}, but must be above 0 and at most a year")))
}

/// `(num_experts, max_tokens, hidden, top_k, sizes, timeout, mask_failed, transport)`, or `(bytes, timeout, mask_failed, within_node)`, or why
/// the front has refused them.
#[derive(FromPyObject)]
pub enum Settings {
    Given(usize, usize, usize, usize, String, f64, bool, Option<String>),
    Bytes(usize, f64, bool, bool),
    Refused(String),
}

impl Settings {
    pub fn parse(self) -> expertway::Result<GroupConfig> {
        match self {
            Self::Given(experts, max_tokens, hidden, top_k, sizes, timeout, mask_failed, transport) => {
                let config = GroupConfig::new(experts, max_tokens, hidden, top_k)
                    .transport(transport.map(|name| name.parse()).transpose()?);
                Ok(config.sizes(sizes.parse()?).timeout(seconds(timeout)?).mask_failed(mask_failed))
            }
            Self::Bytes(bytes, timeout, masks, within_node) => {
                Ok(config_in_bytes(bytes, within_node).timeout(seconds(timeout)?).mask_failed(masks))
            }
            Self::Refused(reason) => Err(expertway::Error::Value(reason)),
        }
    }
}
