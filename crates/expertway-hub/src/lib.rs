//! Blocking reads of byte ranges from the Hugging Face hub. `hf-hub` and its Tokio runtime stay inside this crate.
//!
//! Errors are sentences for the user. They quote no URL and nothing that a server sent, since either may hold a secret.

use std::{env, error::Error, io, iter, ops::Range, panic, thread, time::Duration};

use futures::{StreamExt, future::try_join_all};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel, repository::RepoTreeEntry, split_id};
use tokio::{runtime::Runtime, time};

// These are as in `huggingface_hub`.
const RETRIES: u32 = 5;
const MAX_PAUSE_SECONDS: u64 = 8;
const DEFAULT_TIMEOUT_SECONDS: u64 = 10;

/// One model's repository, on the hub that `HF_ENDPOINT` names.
pub struct Client {
    repository: HFRepository<RepoTypeModel>,
    timeout: Duration,
    /// Present until the client is dropped.
    runtime: Option<Runtime>,
}

impl Client {
    /// Without `token`, `hf-hub` finds one as `huggingface_hub` does.
    pub fn new(id: &str, token: Option<&str>) -> Result<Self, String> {
        // Its own retries would ignore `Retry-After`.
        let mut builder = HFClient::builder().retry_max_attempts(0);
        if let Some(token) = token {
            builder = builder.token(token);
        }
        let (owner, name) = split_id(id);
        let repository = builder.build().map_err(explain)?.model(owner, name);
        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.trim().parse().ok());
        let timeout = Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self { repository, timeout, runtime: Some(runtime.map_err(|error| explain(error.into()))?) })
    }

    /// The commit that `revision` stands for, if it has the small file called `name`.
    pub fn commit(&self, revision: &str, name: &str) -> Result<Option<String>, String> {
        let request = || self.repository.get_file_metadata().filepath(name).revision(revision).send();
        match self.wait(self.retried(request))? {
            Ok(found) => Ok(Some(found.commit_hash)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => Err(explain(error)),
        }
    }

    /// The size of the file called `name`, if there is one.
    pub fn size(&self, commit: &str, name: &str) -> Result<Option<u64>, String> {
        // `get_file_metadata` fails on large files: it looks for the hub's headers in the answer of their storage.
        let request = || self.repository.get_paths_info().paths(vec![name.to_owned()]).revision(commit).send();
        Ok(self.wait(self.retried(request))?.map_err(explain)?.into_iter().find_map(|entry| match entry {
            RepoTreeEntry::File { path, size, .. } if path == name => Some(size),
            _ => None,
        }))
    }

    /// Fetches ranges of named files, all at once. Where a download breaks off, gives the bytes that came.
    pub fn read(&self, commit: &str, ranges: &[(&str, Range<u64>)]) -> Result<Vec<Vec<u8>>, String> {
        self.wait(try_join_all(ranges.iter().map(|(name, range)| self.read_range(commit, name, range))))?
    }

    async fn read_range(&self, commit: &str, name: &str, range: &Range<u64>) -> Result<Vec<u8>, String> {
        let request =
            || self.repository.download_file_stream().filename(name).revision(commit).range(range.clone()).send();
        let (announced, mut body) = self.retried(request).await.map_err(explain)?;
        let wanted = range.end - range.start;
        let mut bytes = Vec::with_capacity(wanted as usize);
        while bytes.len() as u64 <= wanted {
            match time::timeout(self.timeout, body.next()).await {
                Ok(Some(Ok(chunk))) => bytes.extend_from_slice(&chunk),
                Ok(None) if bytes.len() as u64 == wanted => return Ok(bytes),
                // `hf-hub` hides the status, so only the length shows that these bytes are not the file's first.
                _ if announced == Some(wanted) => return Ok(bytes),
                _ => return Ok(Vec::new()),
            }
        }
        Err("the hub does not serve parts of files; fetch the model with `hf download` first".to_owned())
    }

    /// Repeats a request that may succeed later, after the pause that the hub asks for.
    async fn retried<T, F: Future<Output = Result<T, HFError>>>(&self, request: impl Fn() -> F) -> Result<T, HFError> {
        let mut failures = 0;
        loop {
            let late = |_| Err(io::Error::from(io::ErrorKind::TimedOut).into());
            let outcome = time::timeout(self.timeout, request()).await.unwrap_or_else(late);
            let backoff = Duration::from_secs(MAX_PAUSE_SECONDS.min(1 << failures));
            let pause = match &outcome {
                _ if failures == RETRIES => return outcome,
                Err(HFError::RateLimited { retry_after, .. }) => retry_after.unwrap_or(backoff),
                Err(HFError::Http { context }) if matches!(context.status.as_u16(), 408 | 500 | 502..=504) => backoff,
                Err(HFError::Request { .. } | HFError::Io(_)) => backoff,
                _ => return outcome,
            };
            time::sleep(pause).await;
            failures += 1;
        }
    }

    /// Blocks on a thread of its own, since Tokio would panic on one that belongs to the caller's runtime.
    fn wait<T: Send>(&self, work: impl Future<Output = T> + Send) -> Result<T, String> {
        let runtime = self.runtime.as_ref().expect("the client has not been dropped");
        thread::scope(|scope| {
            let worker = thread::Builder::new().spawn_scoped(scope, || runtime.block_on(work));
            Ok(worker.map_err(|error| explain(error.into()))?.join().unwrap_or_else(|why| panic::resume_unwind(why)))
        })
    }
}

impl Drop for Client {
    /// A runtime that is simply dropped panics inside another.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

fn explain(error: HFError) -> String {
    match error {
        HFError::AuthRequired { context } | HFError::Forbidden { context } => format!(
            "the hub refused access (HTTP {}); check the name, and for a private or gated model set HF_TOKEN",
            context.status.as_u16()
        ),
        HFError::Http { context } | HFError::RateLimited { context, .. } | HFError::Conflict { context } => {
            format!("the hub answered HTTP {}", context.status.as_u16())
        }
        HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } => "the hub answered HTTP 404".to_owned(),
        HFError::MalformedResponse { what, .. } => format!("HF_ENDPOINT does not answer as a hub does: {what}"),
        HFError::Url(why) => format!("HF_ENDPOINT is not a URL: {why}"),
        HFError::Request { source, .. } => cannot_reach(&source.without_url()),
        other => cannot_reach(&other),
    }
}

fn cannot_reach(error: &dyn Error) -> String {
    let root = iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    format!("cannot reach the hub: {root}")
}
