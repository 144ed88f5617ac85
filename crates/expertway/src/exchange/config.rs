//! What every rank of a group must agree on.

use std::{env, str::FromStr, time::Duration};

use expertway_jit::Source;

use crate::base::{Error, Result, require, setters};
use crate::runtime::{MAX_EXPERTS, MAX_FEATURES, MAX_ROWS, MAX_TOP_K};

/// Far longer than any real wait, and short enough to count in nanoseconds.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const MAX_BYTES: usize = 1 << 44;

/// How many rows a dispatch's results have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sizes {
    /// On a GPU, `Worst` in a graph capture or where that takes little memory. Otherwise as many as arrive.
    #[default]
    Auto,
    /// As many as arrive, which the host waits to learn. Only with this may a batch exceed `max_tokens`.
    Exact,
    /// As many as could arrive. The host never waits for a GPU.
    Worst,
}

impl FromStr for Sizes {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "exact" => Ok(Self::Exact),
            "worst" => Ok(Self::Worst),
            _ => Err(Error::Value(format!("`sizes` is {name:?}, but must be \"auto\", \"exact\" or \"worst\""))),
        }
    }
}

/// What carries rows between the GPUs of different nodes. CPU ranks use Gloo with either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// NCCL's sends and receives. Unless the host waits for the sizes, they include padding.
    Nccl,
    /// Puts that kernels start through NVSHMEM, of real rows only.
    Nvshmem,
    /// For tests on CPU ranks of one machine: NVSHMEM's protocol, over a simulated network.
    #[doc(hidden)]
    Simulated,
}

impl Transport {
    fn named(argument: &str, name: &str) -> Result<Self> {
        match name {
            "nccl" => Ok(Self::Nccl),
            "nvshmem" => Ok(Self::Nvshmem),
            "simulated" => Ok(Self::Simulated),
            _ => Err(Error::Value(format!("`{argument}` is {name:?}, but must be \"nccl\" or \"nvshmem\""))),
        }
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::named("transport", name)
    }
}

/// The settings of an [`ExpertGroup`](super::ExpertGroup). All but the timeout must be the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct GroupConfig {
    pub(crate) experts: usize,
    pub(crate) max_tokens: usize,
    pub(crate) hidden: usize,
    pub(crate) top_k: usize,
    pub(crate) sizes: Sizes,
    pub(crate) timeout: Duration,
    pub(crate) mask_failed: bool,
    pub(crate) transport: Option<Transport>,
    /// Ranks with the same number try to form a node, whatever their machines.
    pub(crate) node: Option<u64>,
    /// As in `Comm`.
    pub(crate) link_mb_per_s: u32,
    /// The size of both buffers, in a group whose calls each bring their own shape.
    pub(crate) bytes: Option<usize>,
    /// Whether each node forms a group of its own.
    pub(crate) within_node: bool,
    /// Kernels to load when the group forms, besides those of dispatch and combine.
    pub(crate) more_kernels: Option<fn() -> Vec<Source>>,
}

impl GroupConfig {
    /// `num_experts` counts those of all ranks, and `max_tokens` those of one. `hidden` and `top_k` size the window; a
    /// call may have others.
    pub fn new(num_experts: usize, max_tokens: usize, hidden: usize, top_k: usize) -> Self {
        let (sizes, timeout) = (Sizes::Auto, Duration::from_secs(600));
        Self {
            experts: num_experts,
            max_tokens,
            hidden,
            top_k,
            sizes,
            timeout,
            mask_failed: false,
            transport: None,
            node: None,
            link_mb_per_s: 0,
            bytes: None,
            within_node: false,
            more_kernels: None,
        }
    }

    setters! {
        /// Replaces [`Sizes::Auto`].
        pub fn sizes(sizes: Sizes);
        /// How long to wait for another rank. The default is ten minutes.
        pub fn timeout(timeout: Duration);
        /// Goes on without a rank that is late or has left, in place of failing. Its experts then contribute nothing.
        /// The ranks must form one node.
        pub fn mask_failed(mask_failed: bool);
        /// Replaces the one that `EXPERTWAY_TRANSPORT` names, or else [`Transport::Nccl`].
        pub fn transport(transport: impl Into<Option<Transport>>);
        #[doc(hidden)]
        pub fn node(node: impl Into<Option<u64>>);
    }

    /// The same, with what environment variables add.
    pub(crate) fn with_variables(self) -> Result<Self> {
        let read =
            |name| env::var_os(name).map(|text| text.to_string_lossy().into_owned()).filter(|text| !text.is_empty());
        let default =
            || Transport::named("EXPERTWAY_TRANSPORT", read("EXPERTWAY_TRANSPORT").as_deref().unwrap_or("nccl"));
        let rate = read("EXPERTWAY_LINK_MB_PER_S").unwrap_or("0".into());
        let wrong = |_| Error::Value(format!("`EXPERTWAY_LINK_MB_PER_S` is {rate:?}, but must be a whole number"));
        let transport = Some(self.transport.map_or_else(default, Ok)?);
        Ok(Self { transport, link_mb_per_s: rate.parse().map_err(wrong)?, ..self })
    }

    pub(crate) fn check(&self, rank: usize, ranks: usize) -> Result<()> {
        let Self { experts, max_tokens, hidden, top_k, timeout, .. } = *self;
        require!((1..=MAX_EXPERTS).contains(&ranks), "the group has {ranks} ranks, but must have 1 to {MAX_EXPERTS}");
        require!(rank < ranks, "`rank` is {rank}, but must be below the number of ranks, {ranks}");
        check_experts(experts, ranks)?;
        let bytes = self.bytes.unwrap_or(0);
        require!(bytes <= MAX_BYTES, "the buffer has {bytes} bytes, but may have at most {MAX_BYTES}");
        require!((1..=MAX_TOP_K).contains(&top_k), "`top_k` is {top_k}, but must be 1 to {MAX_TOP_K}");
        require!(
            (8..=MAX_FEATURES).contains(&hidden) && hidden.is_multiple_of(8),
            "`hidden` is {hidden}, but must be a multiple of 8, from 8 to {MAX_FEATURES}"
        );
        let most = MAX_ROWS / ranks / top_k;
        require!(
            (1..=most).contains(&max_tokens),
            "`max_tokens` is {max_tokens}, but must be 1 to {most} with {ranks} ranks and {top_k} slots a token"
        );
        check_timeout(timeout)
    }

    /// The settings that ranks compare, by name.
    pub(crate) fn agreed(&self) -> [(&'static str, String); 8] {
        [
            ("num_bytes", self.bytes.map_or("not given".into(), |bytes| bytes.to_string())),
            ("num_experts", self.experts.to_string()),
            ("max_tokens", self.max_tokens.to_string()),
            ("hidden", self.hidden.to_string()),
            ("top_k", self.top_k.to_string()),
            ("sizes", format!("{:?}", self.sizes).to_lowercase()),
            ("mask_failed", self.mask_failed.to_string()),
            ("transport", format!("{:?}", self.transport.unwrap_or(Transport::Nccl)).to_lowercase()),
        ]
    }
}

pub(crate) fn check_experts(experts: usize, ranks: usize) -> Result<()> {
    require!(
        (ranks..=MAX_EXPERTS).contains(&experts),
        "`num_experts` is {experts}, but must be from the number of ranks, {ranks}, to {MAX_EXPERTS}"
    );
    Ok(())
}

pub(crate) fn check_timeout(timeout: Duration) -> Result<()> {
    require!(
        !timeout.is_zero() && timeout <= MAX_TIMEOUT,
        "`timeout` is {timeout:?}, but must be above 0 and at most a year"
    );
    Ok(())
}
