//! One commit of a model on the Hugging Face hub, and its files in the cache that `huggingface_hub` keeps.
//!
//! The cache is only read. Requests are made by one of the hub's own libraries, behind [`Client`].

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::{env, fmt, fs};

use super::client::{Answer, Client};
use super::download::Download;
use crate::base::{Result, require};
use crate::checkpoint::error::refuse;

/// The one file that every model has.
pub const CONFIG: &str = "config.json";

/// How [`StoredLayer::open_with`](crate::StoredLayer::open_with) reaches a model on the hub.
#[derive(Clone, Default)]
#[must_use]
pub struct HubOptions {
    pub(super) revision: Option<String>,
    token: Option<String>,
    connect: Option<Connect>,
}

impl HubOptions {
    /// The branch `main`, and the token that `HF_TOKEN` or `hf auth login` gives.
    pub fn new() -> Self {
        Self::default()
    }

    /// A branch, tag or commit.
    pub fn revision(self, revision: impl Into<String>) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// The token for a private or gated model.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Downloads with another library than `hf-hub`. That library finds its own token.
    #[doc(hidden)]
    pub fn client(self, connect: impl Fn(&str) -> Answer<Box<dyn Client>> + Send + Sync + 'static) -> Self {
        Self { connect: Some(Arc::new(connect)), ..self }
    }

    fn connect(&self, id: &str) -> Answer<Box<dyn Client>> {
        if let Some(connect) = &self.connect {
            return connect(id);
        }
        #[cfg(feature = "hub")]
        return Ok(Box::new(expertway_hub::Client::new(id, self.token.as_deref())?));
        #[cfg(not(feature = "hub"))]
        Err("downloads need the `hub` feature of the expertway crate".to_owned())
    }
}

impl fmt::Debug for HubOptions {
    /// Leaves the token out.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("HubOptions").field("revision", &self.revision).finish_non_exhaustive()
    }
}

/// Makes the client for a hub id, when the first download is needed.
type Connect = Arc<dyn Fn(&str) -> Answer<Box<dyn Client>> + Send + Sync>;

pub struct Repository {
    id: String,
    options: HubOptions,
    /// The commit that every file comes from.
    pub commit: String,
    download: OnceLock<Arc<Download>>,
}

impl Repository {
    /// Chooses the commit: the one that the cache has for the revision, or else the hub's.
    pub fn open(id: &str, options: &HubOptions) -> Result<Self> {
        let revision = options.revision.as_deref().unwrap_or("main");
        require!(
            revision.split('/').all(|word| !word.is_empty() && !word.starts_with('.')),
            "`revision` is {revision:?}, but must be a branch, tag or commit"
        );
        require!(
            options.token.as_ref().is_none_or(|token| !token.is_empty() && token.chars().all(|c| c.is_ascii_graphic())),
            "`token` is empty or has a space or a character that is not printable ASCII; copy it again"
        );
        let cached = cache_folder(id).and_then(|folder| fs::read_to_string(folder.join("refs").join(revision)).ok());
        let known = [Some(revision), cached.as_deref().map(str::trim)].into_iter().flatten().find(|text| is_hash(text));
        let (commit, download) = match known {
            Some(commit) => (commit.to_owned(), OnceLock::new()),
            None => {
                let client = online(CONFIG, || options.connect(id))?;
                let commit = match online(CONFIG, || client.commit(revision, CONFIG))? {
                    Some(commit) if is_hash(&commit) => commit,
                    Some(_) => refuse!("HF_ENDPOINT does not answer as a hub does: it names no commit"),
                    None => refuse!("{}, and neither has the hub at revision {revision:?}", absent(CONFIG)),
                };
                (commit.clone(), Arc::new(Download::new(client, commit)).into())
            }
        };
        Ok(Self { id: id.to_owned(), options: options.clone(), commit, download })
    }

    pub fn cached_snapshot(&self) -> Option<PathBuf> {
        Some(cache_folder(&self.id)?.join("snapshots").join(&self.commit))
    }

    /// What reads this commit's files, if any is not in the cache.
    pub fn download(&self) -> Option<&Download> {
        self.download.get().map(Arc::as_ref)
    }

    /// The first of `names` that the hub has, its size, and what reads it.
    pub fn find_first<'a>(&self, names: &[&'a str]) -> Result<Option<(&'a str, u64, Arc<Download>)>> {
        online(&names.join(" or "), || {
            let download = match self.download.get() {
                Some(download) => download,
                None => {
                    let client = self.options.connect(&self.id)?;
                    self.download.get_or_init(|| Arc::new(Download::new(client, self.commit.clone())))
                }
            };
            for name in names {
                if let Some(bytes) = download.size(name)? {
                    return Ok(Some((*name, bytes, download.clone())));
                }
            }
            Ok(None)
        })
    }
}

/// Whether `text` has the form `owner/name`.
pub fn is_id(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
}

fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.chars().all(|c| c.is_ascii_hexdigit())
}

/// How every error about a file that is not on disk starts.
pub fn absent(wanted: &str) -> String {
    format!("there is no such folder, the Hugging Face cache has no {wanted} for it")
}

/// Asks the hub about the file `wanted`, unless that is forbidden.
fn online<T>(wanted: &str, ask: impl FnOnce() -> Answer<T>) -> Result<T> {
    if let Some(variable) = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| flag(name)) {
        refuse!("{}, and {variable} forbids downloads", absent(wanted));
    }
    ask().or_else(|why| refuse!("{}, and the download failed: {why}", absent(wanted)))
}

fn cache_folder(id: &str) -> Option<PathBuf> {
    let caches = || path_setting("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = || path_setting("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    let cache = path_setting("HF_HUB_CACHE").or_else(|| path_setting("HUGGINGFACE_HUB_CACHE"));
    Some(cache.or_else(|| Some(home()?.join("hub")))?.join(format!("models--{}", id.replace('/', "--"))))
}

pub fn flag(name: &str) -> bool {
    env::var(name).is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.trim().to_lowercase().as_str()))
}

fn path_setting(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(below_home) => Some(env::home_dir()?.join(below_home)),
        Err(_) => Some(path),
    }
}
