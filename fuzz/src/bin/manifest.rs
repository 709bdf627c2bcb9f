//! A manifest, then after a NUL a path to put to its patterns.
#![no_main]

use leasefs_schema::{Manifest, ManifestFile, Operation, Policy, RelPath};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (text, path) = input.split_once('\0').unwrap_or((input, "a/b"));
    let parsed = ManifestFile { name: "fuzzed", text }.parse().map_err(|error| error.to_string());
    let (Ok(manifest), Ok(path)) = (parsed, RelPath::new(path.as_bytes())) else { return };
    let stored = serde_json::to_string(&manifest).expect("a manifest is JSON");
    assert!(serde_json::from_str::<Manifest>(&stored).expect("what is stored reads back") == manifest);
    for mount in &manifest.mounts {
        let policy = Policy::new(mount).expect("a manifest that parses can be enforced");
        let place = policy.place(&path);
        let (read, modify) = (Operation::Read { folder: false }, Operation::Modify);
        assert!(place.decide(read).is_ok() || place.decide(modify).is_err(), "what is not visible is not writable");
        policy.cite(&place, read);
        policy.cite_landing(&place, modify);
    }
});
