//! A journal's frames. Their checksums are put right, so that the records behind them are reached.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut journal, mut at) = (input.to_vec(), "leasefs journal 1\n".len());
    while let Some(len) =
        journal.get(at..).and_then(|rest| rest.first_chunk()).map(|len| u32::from_le_bytes(*len) as usize)
        && let Some(checksum) = journal.get(at + 8..at + 8 + len).map(crc32fast::hash)
    {
        journal[at + 4..at + 8].copy_from_slice(&checksum.to_le_bytes());
        at += 8 + len;
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("journal"), journal).unwrap();
    std::fs::write(folder.path().join("0.data"), [1; 4096]).unwrap();
    leasefs_broker::fuzzing::open_overlay(folder.path());
});
