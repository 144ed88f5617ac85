//! Reading and writing files that hold code, in folders that other processes share.

use std::fs::{DirBuilder, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use crate::system::{children, user_id};

const OTHERS_MAY_WRITE: u32 = 0o022;
const UNPUBLISHED: &str = "partial";
/// How stale an entry's record of its last use may get. Most hits then write nothing.
const USE_RESOLUTION: Duration = Duration::from_secs(3600);

/// Options to write a file that only this user can open.
pub(super) fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}

/// Creates the folder if need be, and refuses one that another user could change.
pub(super) fn make_private_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let metadata = fs::metadata(folder)?;
    if metadata.uid() != user_id() || metadata.mode() & OTHERS_MAY_WRITE != 0 {
        return Err(io::Error::other(format!(
            "{} belongs to another user, or others may write to it",
            folder.display()
        )));
    }
    Ok(())
}

/// Reads a file that only this user or root can have written, and records the use.
pub(super) fn read_trusted(path: &Path, max_bytes: u64) -> Option<Vec<u8>> {
    // Without the flag, opening a named pipe would wait for ever.
    let mut file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let metadata = file.metadata().ok()?;
    let trusted = [0, user_id()].contains(&metadata.uid()) && metadata.mode() & OTHERS_MAY_WRITE == 0;
    if !(trusted && metadata.is_file() && metadata.len() <= max_bytes) {
        return None;
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).ok()?;
    if metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > USE_RESOLUTION)) {
        let _ = file.set_modified(SystemTime::now());
    }
    Some(bytes)
}

/// A name that no other writer uses. A process id would not do, since hosts and containers repeat them.
fn unpublished_in(folder: &Path) -> PathBuf {
    folder.join(format!("{:016x}.{UNPUBLISHED}", RandomState::new().hash_one(std::process::id())))
}

/// Writes aside and renames, so that readers see all of the file or none.
pub(super) fn publish(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let aside = unpublished_in(path.parent().unwrap_or(path));
    let written = private().create_new(true).open(&aside).and_then(|mut file| file.write_all(bytes));
    let published = written.and_then(|()| fs::rename(&aside, path));
    // A shared file system can lose a rename that it reported as done.
    let _ = fs::remove_file(aside);
    published
}

/// Removes what killed writers left. A live writer that loses its file loses only that write.
pub(super) fn remove_unpublished(folder: &Path) {
    for file in children(folder).iter().filter(|file| file.extension().is_some_and(|kind| kind == UNPUBLISHED)) {
        let _ = fs::remove_file(file);
    }
}

/// Whether a file can be written in the folder.
pub(super) fn probe(folder: &Path) -> io::Result<()> {
    let path = unpublished_in(folder);
    let written = private().create_new(true).open(&path)?.write_all(b"probe");
    fs::remove_file(path).and(written)
}
