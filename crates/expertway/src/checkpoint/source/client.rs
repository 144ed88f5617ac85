//! The requests that are made of the hub, by `hf-hub` or by `huggingface_hub`.

use std::ops::Range;

/// What the hub answered, or why it did not, in words for the user.
pub type Answer<T> = std::result::Result<T, String>;

/// Makes the requests for one repository, with their token, proxy, redirects and retries.
pub trait Client: Send + Sync {
    /// The commit that `revision` stands for, if it has the small file called `name`.
    fn commit(&self, revision: &str, name: &str) -> Answer<Option<String>>;
    /// The size of the file called `name`, if there is one.
    fn size(&self, commit: &str, name: &str) -> Answer<Option<u64>>;
    /// Fetches a few ranges of named files at once. Where a download breaks off, gives the bytes that came.
    fn read(&self, commit: &str, ranges: &[(&str, Range<u64>)]) -> Answer<Vec<Vec<u8>>>;
}

#[cfg(feature = "hub")]
impl Client for expertway_hub::Client {
    fn commit(&self, revision: &str, name: &str) -> Answer<Option<String>> {
        self.commit(revision, name)
    }

    fn size(&self, commit: &str, name: &str) -> Answer<Option<u64>> {
        self.size(commit, name)
    }

    fn read(&self, commit: &str, ranges: &[(&str, Range<u64>)]) -> Answer<Vec<Vec<u8>>> {
        self.read(commit, ranges)
    }
}
