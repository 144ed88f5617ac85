//! A model on the Hugging Face hub, and its files in the cache that `huggingface_hub` keeps. The cache is only read.

use std::{env, fs, path::PathBuf};

use super::{refuse, source::File};
use crate::error::Result;

pub(super) struct Repository {
    id: String,
    /// The commit that every file comes from, once one is known.
    commit: Option<String>,
    #[cfg(feature = "hub")]
    client: std::sync::OnceLock<super::download::Client>,
}

impl Repository {
    /// The repository named `id`, if that has the form `owner/name`.
    pub fn new(id: &str) -> Option<Self> {
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        id.split_once('/').filter(|(owner, name)| is_word(owner) && is_word(name))?;
        let mut repository = Self {
            id: id.to_owned(),
            commit: None,
            #[cfg(feature = "hub")]
            client: std::sync::OnceLock::new(),
        };
        let cached = repository.cache_folder().and_then(|folder| fs::read_to_string(folder.join("refs/main")).ok());
        repository.pin(cached.as_deref());
        Some(repository)
    }

    /// Takes all further files from `commit`, unless one was chosen before.
    pub fn pin(&mut self, commit: Option<&str>) {
        let is_hash = |text: &&str| text.len() >= 40 && text.chars().all(|c| c.is_ascii_hexdigit());
        self.commit = self.commit.take().or_else(|| commit.map(str::trim).filter(is_hash).map(str::to_owned));
    }

    fn cache_folder(&self) -> Option<PathBuf> {
        let cache = path_setting("HF_HUB_CACHE").or_else(|| path_setting("HUGGINGFACE_HUB_CACHE"));
        Some(cache.or_else(|| Some(home()?.join("hub")))?.join(format!("models--{}", self.id.replace('/', "--"))))
    }

    pub fn cached_snapshot(&self) -> Option<PathBuf> {
        Some(self.cache_folder()?.join("snapshots").join(self.commit.as_ref()?))
    }

    /// Opens the first of `names` that the hub has.
    pub fn download_first(&self, names: &[&str]) -> Result<Option<File>> {
        let wanted = names.join(" or ");
        let absent = format!("there is no such folder, the Hugging Face cache has no {wanted} for it");
        if let Some(variable) = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| flag(name)) {
            refuse!("{absent}, and {variable} forbids downloads");
        }
        #[cfg(feature = "hub")]
        {
            let client = self.client.get_or_init(super::download::Client::new);
            for name in names {
                match client.open(&self.id, self.commit.as_deref().unwrap_or("main"), name) {
                    Ok(Some(file)) => return Ok(Some(file)),
                    Ok(None) => {}
                    Err(why) => refuse!("{absent}, and the download failed: {why}"),
                }
            }
            Ok(None)
        }
        #[cfg(not(feature = "hub"))]
        refuse!("{absent}, and downloads need the `hub` feature of the expertway crate")
    }
}

/// The value of an environment variable, unless it is empty.
pub(super) fn setting(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(super) fn flag(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

pub(super) fn path_setting(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match path.strip_prefix("~") {
        Ok(below_home) => Some(env::home_dir()?.join(below_home)),
        Err(_) => Some(path),
    }
}

/// The folder in which Hugging Face's tools keep their cache and token.
pub(super) fn home() -> Option<PathBuf> {
    let caches = || path_setting("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path_setting("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}
