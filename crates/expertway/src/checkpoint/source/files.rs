//! The files of a model, on disk or on the hub.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::download::Download;
use super::hub::{CONFIG, HubOptions, Repository, absent, is_id};
use crate::base::{Error, Result, require};
use crate::checkpoint::error::{refuse, zeroed};

/// The largest JSON file or safetensors header. The index of a quantised trillion-parameter model has about 20 MB.
pub const MAX_JSON_BYTES: u64 = 100_000_000;

pub enum Source {
    Folder(PathBuf),
    Hub(Arc<Repository>),
}

impl Source {
    pub fn new(model: &Path, options: &HubOptions) -> Result<Self> {
        match fs::metadata(model) {
            Ok(found) if found.is_dir() => {
                require!(
                    options.revision.is_none(),
                    "`revision` is {:?}, but {} is a folder, which has no revisions; leave it out",
                    options.revision.as_deref().unwrap_or_default(),
                    model.display()
                );
                Ok(Self::Folder(model.to_owned()))
            }
            Ok(_) => refuse!("it is a file; pass the folder that holds config.json and the safetensors files"),
            Err(error) if error.kind() != ErrorKind::NotFound => refuse!("{error}"),
            Err(_) => match model.to_str().filter(|text| is_id(text)) {
                Some(id) => Ok(Self::Hub(Arc::new(Repository::open(id, options)?))),
                None => refuse!("there is no such folder, and a hub id has the form owner/name"),
            },
        }
    }

    pub fn config(&self) -> Result<Map<String, Value>> {
        self.open_first(&[CONFIG])?.json()
    }

    pub fn repository(&self) -> Option<&Arc<Repository>> {
        match self {
            Self::Folder(_) => None,
            Self::Hub(repository) => Some(repository),
        }
    }

    /// Opens the file called `name`, if there is one that needs no download.
    pub fn on_disk(&self, name: &str) -> Result<Option<File>> {
        let folder = match self {
            Self::Folder(folder) => Some(folder.clone()),
            Self::Hub(repository) => repository.cached_snapshot(),
        };
        let file = folder.map_or(Ok(None), |folder| File::local(&folder, name))?;
        Ok(file.map(|file| File { repository: self.repository().cloned(), ..file }))
    }

    /// Opens the first of `names` that exists, preferring any that needs no download.
    pub fn find_first(&self, names: &[&str]) -> Result<Option<File>> {
        for name in names {
            if let Some(file) = self.on_disk(name)? {
                return Ok(Some(file));
            }
        }
        let Some(repository) = self.repository() else { return Ok(None) };
        let found = repository.find_first(names)?;
        Ok(found.map(|(name, bytes, download)| File {
            name: name.to_owned(),
            bytes,
            repository: Some(repository.clone()),
            content: Content::Remote(download),
        }))
    }

    /// As [`find_first`](Self::find_first), for files of which there must be one.
    pub fn open_first(&self, names: &[&str]) -> Result<File> {
        let wanted = names.join(" or ");
        match (self.find_first(names)?, self) {
            (Some(file), _) => Ok(file),
            (None, Self::Folder(_)) => refuse!("the folder has no {wanted}"),
            (None, Self::Hub(_)) => refuse!("{}, and neither has the hub", absent(&wanted)),
        }
    }
}

/// A file that can be read at any offset, from many threads.
pub struct File {
    pub name: String,
    pub bytes: u64,
    /// Present if the file belongs to a model on the hub, even if it is in the cache.
    pub repository: Option<Arc<Repository>>,
    content: Content,
}

enum Content {
    Local(fs::File),
    Remote(Arc<Download>),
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
            Ok((bytes, file)) => {
                Ok(Some(Self { name: name.to_owned(), bytes, repository: None, content: Content::Local(file) }))
            }
            Err(error) => refuse!("cannot open {name}: {error}"),
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.content, Content::Remote(_))
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let outcome = match &self.content {
            Content::Local(file) => file.read_exact_at(out, offset).map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof => "it was cut short after it was opened".to_owned(),
                _ => error.to_string(),
            }),
            Content::Remote(download) => download.read_at(&self.name, offset, out),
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
