//! Host memory whose size the user decides. It is checked before it is taken, since a failed allocation aborts.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::{Advice, MmapMut};
use rustix::process::{Resource, getrlimit};

use crate::Result;

/// What is kept free for the small allocations, which nothing checks, and so that the library starts all its threads.
static SPARE_BYTES: AtomicUsize = AtomicUsize::new(100 << 20);

/// Zeroed, page-aligned memory, which is never empty.
pub fn host_memory(bytes: usize) -> Result<MmapMut> {
    require_host_memory(bytes)?;
    let memory = MmapMut::map_anon(bytes.max(1)).map_err(|error| format!("cannot allocate {bytes} bytes: {error}"))?;
    // Only a hint: without it, page faults take most of the time that it takes to fill gigabytes.
    let _ = memory.advise(Advice::HugePage);
    Ok(memory)
}

/// An empty vector with room for `len` values. Fill it before asking for more: only then does the system count it.
pub fn host_vec<T>(len: usize) -> Result<Vec<T>> {
    require_host_memory(len * size_of::<T>())?;
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|error| format!("cannot allocate {len} values: {error}"))?;
    Ok(values)
}

/// Refuses an allocation that would fail, or that the system would grant and then kill the process for using.
pub fn require_host_memory(bytes: usize) -> Result<()> {
    require_mapping(bytes, bytes)
}

/// The same for `mapped` bytes, of which only `used` will be written.
pub fn require_mapping(mapped: usize, used: usize) -> Result<()> {
    let spare = SPARE_BYTES.load(Ordering::Relaxed);
    for (free, bytes, limit) in [
        (left_under(Resource::As, "VmSize"), mapped, " under `ulimit -v`"),
        (left_under(Resource::Data, "VmData"), used, " under `ulimit -d`"),
        (free_memory(Path::new("/")), used, ""),
    ] {
        if let Some(free) = free.map(|free| free.saturating_sub(spare)).filter(|&free| bytes > free) {
            let (needed, free) = (bytes.div_ceil(1_000_000), free / 1_000_000);
            let problem = format!("this needs {needed} MB more memory, but {free} MB is free{limit}");
            return Err(format!("{problem}; allow more, or try a smaller size").into());
        }
    }
    Ok(())
}

/// Keeps `bytes` free from now on, for what will be allocated with no check.
pub fn keep_spare(bytes: usize) -> Result<()> {
    require_host_memory(bytes)?;
    SPARE_BYTES.fetch_add(bytes, Ordering::Relaxed);
    Ok(())
}

/// The shared memory that this process has written or read.
pub fn resident_shared_bytes() -> usize {
    system_field("/proc/self/status", "RssShmem").and_then(kibibytes).unwrap_or(0)
}

/// glibc takes 64 MiB of addresses for each thread's own heap, which would leave none under a limit on them.
pub fn share_one_heap_if_limited() {
    #[cfg(target_env = "gnu")]
    if getrlimit(Resource::As).current.is_some() {
        // SAFETY: it only sets a parameter of the allocator.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

fn left_under(limit: Resource, usage: &str) -> Option<usize> {
    Some((getrlimit(limit).current? as usize).saturating_sub(kibibytes(system_field("/proc/self/status", usage)?)?))
}

/// The least that the machine, the process's control group and those above it have left.
fn free_memory(root: &Path) -> Option<usize> {
    let read = |file: &Path| fs::read_to_string(root.join(file)).unwrap_or_default();
    let [machine, status, groups] = ["proc/meminfo", "proc/self/status", "proc/self/cgroup"].map(Path::new).map(read);
    let resident: usize = ["RssAnon", "RssShmem"].iter().filter_map(|key| kibibytes(field(&status, key)?)).sum();
    let mut free = Vec::from_iter(field(&machine, "MemAvailable").and_then(kibibytes));
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        let (mount, file) = match controllers {
            "" => ("sys/fs/cgroup", "memory.max"),
            "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
            _ => continue,
        };
        let limits = Path::new(group).ancestors().map(|group| read(&Path::new(mount).join(group).join(file)));
        free.extend(limits.filter_map(|text| Some(number(&text)?.saturating_sub(resident))));
    }
    free.into_iter().min()
}

pub fn system_field(path: &str, key: &str) -> Option<String> {
    field(&fs::read_to_string(path).ok()?, key)
}

/// The value of the first `key: value` line.
fn field(text: &str, key: &str) -> Option<String> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
}

fn number(text: &str) -> Option<usize> {
    text.split_whitespace().next()?.parse().ok()
}

fn kibibytes(text: String) -> Option<usize> {
    Some(number(&text)? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_on_memory_counts() {
        let root = tempfile::tempdir().unwrap();
        let free_after = |file: &str, text: &str| {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            free_memory(root.path()).map(|bytes| bytes >> 10)
        };
        assert_eq!(free_after("proc/self/status", "RssAnon:\t 3 kB\nRssShmem:\t 1 kB\n"), None);
        assert_eq!(free_after("proc/self/cgroup", "4:memory:/old\n2:cpu:/other\n0::/job/step\n"), None);
        assert_eq!(free_after("proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 800 kB\n"), Some(800));
        assert_eq!(free_after("sys/fs/cgroup/job/step/memory.max", "max\n"), Some(800));
        assert_eq!(free_after("sys/fs/cgroup/other/memory.max", "0\n"), Some(800));
        assert_eq!(free_after("sys/fs/cgroup/memory.max", "102400\n"), Some(96));
        assert_eq!(free_after("sys/fs/cgroup/job/memory.max", "51200\n"), Some(46));
        assert_eq!(free_after("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "10240\n"), Some(6));
    }
}
