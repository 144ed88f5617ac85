use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, SystemTime};

use super::*;
use crate::{Header, Source, Usage};

const HOPPER: Variant = Variant { target: Target::Cubin(Arch(90)), nvrtc: Version(12, 4) };

fn source(name: &str) -> Source {
    Source {
        name: name.into(),
        text: "#include \"a.cuh\"".into(),
        headers: &[Header { name: "a.cuh", text: "int a;" }],
    }
}

fn store(cache: &Cache, key: &Key, variant: Variant, image: &[u8]) -> PathBuf {
    let compiled = Compiled { image: image.into(), log: "the log".into(), usage: Usage::default() };
    cache.write(key, variant, &compiled).unwrap();
    cache.kernels().unwrap().join(key.folder_name()).join(variant.file_name("bin"))
}

#[test]
fn the_key_covers_name_text_headers_and_source_path() {
    let base = source("k");
    let fingerprints = [
        base.fingerprint(Arch(90)),
        base.fingerprint(Arch(80)),
        source("j").fingerprint(Arch(90)),
        Source { text: String::new(), ..base.clone() }.fingerprint(Arch(90)),
        Source { headers: &[Header { name: "a.cuh", text: "int b;" }], ..base.clone() }.fingerprint(Arch(90)),
        Source { headers: &[Header { name: "a.cuhi", text: "nt a;" }], ..base.clone() }.fingerprint(Arch(90)),
    ];
    assert_eq!(std::collections::HashSet::from(fingerprints).len(), fingerprints.len());
}

#[test]
fn the_key_follows_nested_includes_and_ignores_other_headers() {
    let with = |nested, other| {
        let headers =
            [("a.cuh", "#if EW_ARCH >= 90\n#include \"x/b.cuh\"\n#endif"), ("x/b.cuh", nested), ("b.cuh", other)];
        let headers = Vec::leak(headers.map(|(name, text)| Header { name, text }).into());
        Source { headers, ..source("k") }.fingerprint(Arch(90))
    };
    assert_eq!(with("int b;", "int c;"), with("int b;", "int edited;"));
    assert_ne!(with("int b;", "int c;"), with("#include \"a.cuh\"", "int c;"));
}

#[test]
fn an_entry_is_private_and_keeps_its_source_and_log() {
    let (home, source) = (tempfile::tempdir().unwrap(), source("../k"));
    let cache = Cache::at(home.path().join("cache"));
    let entry = store(&cache, &Key::new(&source, Arch(90)), HOPPER, b"image");
    assert_eq!(entry.ancestors().nth(2), cache.kernels().as_deref());
    assert_eq!(fs::read_to_string(entry.with_extension("log")).unwrap(), "the log");
    let listing = fs::read_to_string(entry.with_file_name("source.cu")).unwrap();
    assert!(listing.starts_with(&source.text) && listing.contains("int a;"));
    for path in entry.ancestors().take(4) {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    assert_eq!((cache.state().entries, cache.state().problem), (1, None));
}

#[test]
fn any_damage_is_a_miss() {
    let (home, source) = (tempfile::tempdir().unwrap(), source("k"));
    let (cache, key) = (Cache::at(home.path()), Key::new(&source, Arch(90)));
    let entry = store(&cache, &key, HOPPER, b"image");
    assert_eq!(cache.read(&key, HOPPER).unwrap(), b"image");
    let sound = fs::read(&entry).unwrap();
    for at in 0..sound.len() {
        let mut flipped = sound.clone();
        flipped[at] ^= 1;
        for damaged in [&sound[..at], &flipped] {
            fs::write(&entry, damaged).unwrap();
            assert_eq!(cache.read(&key, HOPPER), None, "at byte {at}");
        }
    }
    let other_key = Key::new(&source, Arch(80));
    let other_variant = Variant { nvrtc: Version(13, 0), ..HOPPER };
    for misplaced in [store(&cache, &other_key, HOPPER, b"other"), store(&cache, &key, other_variant, b"other")] {
        fs::rename(misplaced, &entry).unwrap();
        assert_eq!(cache.read(&key, HOPPER), None);
    }
}

#[test]
fn what_others_may_write_is_neither_read_nor_added_to() {
    let (home, source) = (tempfile::tempdir().unwrap(), source("k"));
    let (cache, key) = (Cache::at(home.path()), Key::new(&source, Arch(90)));
    let entry = store(&cache, &key, HOPPER, b"image");
    fs::set_permissions(entry, fs::Permissions::from_mode(0o666)).unwrap();
    assert_eq!(cache.read(&key, HOPPER), None);
    fs::set_permissions(cache.kernels().unwrap(), fs::Permissions::from_mode(0o777)).unwrap();
    assert!(cache.state().problem.unwrap().contains("others may write"));
}

#[test]
fn the_best_image_that_the_gpu_and_driver_run_is_read() {
    let (home, source) = (tempfile::tempdir().unwrap(), source("k"));
    let (cache, key) = (Cache::at(home.path()), Key::new(&source, Arch(80)));
    for (target, nvrtc) in [
        (Target::Cubin(Arch(80)), Version(12, 4)),
        (Target::Cubin(Arch(86)), Version(13, 0)),
        (Target::Ptx(Arch(90)), Version(12, 6)),
        (Target::Cubin(Arch(90)), Version(12, 1)),
    ] {
        store(&cache, &key, Variant { target, nvrtc }, target.to_string().as_bytes());
    }
    for (gpu, driver, want) in [
        (86, Version(13, 0), Some("sm_86")),
        (86, Version(12, 0), Some("sm_80")),
        (80, Version(13, 0), Some("sm_80")),
        (90, Version(13, 0), Some("sm_90a")),
        (100, Version(12, 8), Some("compute_90")),
        (100, Version(12, 4), None),
        (75, Version(13, 0), None),
    ] {
        assert_eq!(cache.read_any(&key, Arch(gpu), driver).as_deref(), want.map(str::as_bytes), "sm_{gpu}, {driver}");
    }
}

#[test]
fn a_claim_is_exclusive_and_clears_what_a_killed_writer_left() {
    let (home, source) = (tempfile::tempdir().unwrap(), source("k"));
    let (cache, key) = (Cache::at(home.path()), Key::new(&source, Arch(90)));
    let leftover = store(&cache, &key, HOPPER, b"image").with_file_name("0.partial");
    fs::write(&leftover, "ima").unwrap();
    let claim = cache.claim(&key).unwrap();
    assert!(cache.claim(&key).is_none() && !leftover.exists());
    drop(claim);
    assert!(cache.claim(&key).is_some());
}

#[test]
fn trimming_drops_the_least_recently_used_and_nothing_foreign() {
    let home = tempfile::tempdir().unwrap();
    let cache = Cache { limit_bytes: 25_000, ..Cache::at(home.path()) };
    let sources = ["a", "b", "c"].map(source);
    let keys = sources.each_ref().map(|source| Key::new(source, Arch(90)));
    for (key, days_ago) in keys.iter().zip([3, 2, 1]) {
        let then = SystemTime::now() - Duration::from_secs(days_ago * 86_400);
        for file in children(store(&cache, key, HOPPER, &[0; 10_000]).parent().unwrap()) {
            File::open(file).unwrap().set_modified(then).unwrap();
        }
    }
    let foreign = home.path().join("kernels/my-notes/large");
    fs::create_dir(foreign.parent().unwrap()).unwrap();
    fs::write(&foreign, [0; 30_000]).unwrap();
    cache.read(&keys[0], HOPPER).unwrap();
    cache.trim();
    assert_eq!(keys.map(|key| cache.read(&key, HOPPER).is_some()), [true, false, true]);
    assert!(foreign.exists() && cache.state().bytes <= 25_000);
}
