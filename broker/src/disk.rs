//! The broker's own files: private to the user, and replaced whole or not at all.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Options that open for reading and writing, and create the file if it is missing.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options
}

/// After this, `path` holds `bytes` even if the power fails.
pub fn replace_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace(path, bytes).and_then(|_| sync_parent(path))
}

/// After a power failure, `path` holds either `bytes` or what it held before.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let draft = path.with_extension("draft");
    let mut file = private_file().truncate(true).open(&draft)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    fs::rename(&draft, path)?;
    Ok(file)
}

pub fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync_parent(to)
}

/// It may be gone already.
pub fn remove_durably(path: &Path) -> io::Result<()> {
    if_present(fs::remove_file(path))?.map_or(Ok(()), |()| sync_parent(path))
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), sync_folder)
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn sync_tree(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| sync_tree(&entry?.path()))?;
    }
    File::open(path)?.sync_all()
}

/// A copy of a tree whose files are never rewritten. Nothing, if `from` is missing.
pub fn link_tree(from: &Path, to: &Path) -> io::Result<()> {
    let Some(entries) = if_present(fs::read_dir(from))? else { return Ok(()) };
    fs::create_dir(to)?;
    entries.into_iter().try_for_each(|entry| {
        let (entry, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if entry.is_dir() { link_tree(&entry, &to.join(name)) } else { fs::hard_link(entry, to.join(name)) }
    })
}

/// Turns "not found" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub fn random_hex() -> String {
    format!("{:032x}", u128::from_le_bytes(random_bytes()))
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let filled =
        rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "the kernel fills requests of up to 256 bytes");
    bytes
}
