//! The files of a model, on disk or on the hub.

use std::{
    fs,
    io::ErrorKind,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};

#[cfg(feature = "hub")]
use super::download::RemoteFile;
use super::{hub::Repository, refuse, zeroed};
use crate::error::{Error, Result};

/// The largest JSON file or safetensors header. The index of a quantised trillion-parameter model has about 20 MB.
pub(super) const MAX_JSON_BYTES: u64 = 100_000_000;
pub(super) const CONFIG: &str = "config.json";

pub(super) enum Source {
    Folder(PathBuf),
    Hub(Repository),
}

impl Source {
    pub fn new(model: &Path) -> Result<Self> {
        match fs::metadata(model) {
            Ok(found) if found.is_dir() => Ok(Self::Folder(model.to_owned())),
            Ok(_) => refuse!("it is a file; pass the folder that holds config.json and the safetensors files"),
            Err(error) if error.kind() != ErrorKind::NotFound => refuse!("{error}"),
            Err(_) => match model.to_str().and_then(Repository::new) {
                Some(repository) => Ok(Self::Hub(repository)),
                None => refuse!("there is no such folder, and a hub id has the form owner/name"),
            },
        }
    }

    /// Reads `config.json`. On the hub, later files then come from the same commit.
    pub fn config(&mut self) -> Result<Map<String, Value>> {
        let file = self.open_first(&[CONFIG])?;
        #[cfg(feature = "hub")]
        if let (Self::Hub(repository), Content::Remote(remote)) = (self, &file.content) {
            repository.pin(remote.commit());
        }
        file.json()
    }

    /// Opens the file called `name`, if there is one that needs no download.
    pub fn on_disk(&self, name: &str) -> Result<Option<File>> {
        let folder = match self {
            Self::Folder(folder) => Some(folder.clone()),
            Self::Hub(repository) => repository.cached_snapshot(),
        };
        folder.map_or(Ok(None), |folder| File::local(&folder, name))
    }

    /// Opens the first of `names` that exists, preferring any that needs no download.
    pub fn find_first(&self, names: &[&str]) -> Result<Option<File>> {
        for name in names {
            if let Some(file) = self.on_disk(name)? {
                return Ok(Some(file));
            }
        }
        match self {
            Self::Folder(_) => Ok(None),
            Self::Hub(repository) => repository.download_first(names),
        }
    }

    /// As [`find_first`](Self::find_first), for files of which there must be one.
    pub fn open_first(&self, names: &[&str]) -> Result<File> {
        let wanted = names.join(" or ");
        match (self.find_first(names)?, self) {
            (Some(file), _) => Ok(file),
            (None, Self::Folder(_)) => refuse!("the folder has no {wanted}"),
            (None, Self::Hub(_)) => {
                refuse!(
                    "there is no such folder, the Hugging Face cache has no {wanted} for it, and neither has the hub"
                )
            }
        }
    }
}

/// A file that can be read at any offset, from many threads.
pub(super) struct File {
    pub name: String,
    pub bytes: u64,
    pub content: Content,
}

pub(super) enum Content {
    Local(fs::File),
    #[cfg(feature = "hub")]
    Remote(RemoteFile),
}

impl File {
    fn local(folder: &Path, name: &str) -> Result<Option<Self>> {
        let path = folder.join(name);
        // Opening a pipe would block, so look first.
        let opened = match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Ok(found) if !found.is_file() => refuse!("{name} is not a regular file"),
            found => found.and_then(|found| Ok((found.len(), fs::File::open(&path)?))),
        };
        match opened {
            Ok((bytes, file)) => Ok(Some(Self { name: name.to_owned(), bytes, content: Content::Local(file) })),
            Err(error) => refuse!("cannot open {name}: {error}"),
        }
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let outcome = match &self.content {
            Content::Local(file) => file.read_exact_at(out, offset).map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof => "it was cut short after it was opened".to_owned(),
                _ => error.to_string(),
            }),
            #[cfg(feature = "hub")]
            Content::Remote(file) => file.read_at(offset, out),
        };
        outcome.map_err(|why| Error::Checkpoint(format!("cannot read {}: {why}", self.name)))
    }

    /// The whole file as a JSON object.
    pub fn json(&self) -> Result<Map<String, Value>> {
        let Self { name, bytes, .. } = self;
        if *bytes > MAX_JSON_BYTES {
            refuse!("{name} has {bytes} bytes, but may have at most {MAX_JSON_BYTES}");
        }
        let mut text = zeroed(*bytes as usize)?;
        self.read_at(0, &mut text)?;
        if text.iter().take(4).any(|&byte| byte == 0) {
            refuse!("{name} is not UTF-8 text; if it is UTF-16, save it again as UTF-8");
        }
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        serde_json::from_slice(text)
            .or_else(|error| serde_json::from_slice(&quote_non_finite(text)).map_err(|_| error))
            .map_err(|error| Error::Checkpoint(format!("{name} is not a JSON object: {:.200}", error.to_string())))
    }
}

/// Python writes infinities and NaN as bare words, which JSON lacks. As strings, they are refused only if they are used.
fn quote_non_finite(mut rest: &[u8]) -> Vec<u8> {
    let (mut text, mut in_string) = (Vec::with_capacity(rest.len()), false);
    while let Some(&byte) = rest.first() {
        let word =
            ["Infinity", "-Infinity", "NaN"].into_iter().find(|word| !in_string && rest.starts_with(word.as_bytes()));
        let (taken, after) = rest.split_at(word.map_or(if byte == b'\\' { 2 } else { 1 }, str::len).min(rest.len()));
        let quote: &[u8] = if word.is_some() { b"\"" } else { b"" };
        text.extend([quote, taken, quote].into_iter().flatten());
        in_string ^= byte == b'"';
        rest = after;
    }
    text
}
