//! Pieces of remote files on the local disk, shared by all tasks and bounded in size.
//!
//! A key names exact content in one store. Only a store asks, for a path that the rules have
//! allowed, so sharing shows no task anything more. It starts empty with each broker.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::disk;

/// What a piece costs on the disk at least.
const LEAST_BYTES: u64 = 4096;

pub struct Cache {
    folder: PathBuf,
    limit: u64,
    state: Mutex<State>,
}

struct State {
    pieces: LruCache<[u8; 32], Arc<Piece>>,
    bytes: u64,
    made: u64,
}

/// It stays readable for whoever holds it, also once the cache has let go of it.
pub struct Piece {
    path: PathBuf,
    len: u64,
    filled: OnceCell<()>,
}

impl Cache {
    pub fn new(folder: PathBuf, limit: u64) -> Self {
        // What cannot be removed is overwritten, or stays unused.
        fs::remove_dir_all(&folder).ok();
        Self { folder, limit, state: Mutex::new(State { pieces: LruCache::new_unbounded(), bytes: 0, made: 0 }) }
    }

    pub fn piece(&self, key: &str, len: u64) -> Arc<Piece> {
        let (key, mut evicted) = (blake3::hash(key.as_bytes()).into(), Vec::new());
        let mut state = self.state.lock();
        if let Some(piece) = state.pieces.get(&key) {
            return piece.clone();
        }
        state.made += 1;
        state.bytes += len.max(LEAST_BYTES);
        while state.bytes > self.limit
            && let Some((_, oldest)) = state.pieces.remove_lru()
        {
            state.bytes -= oldest.len.max(LEAST_BYTES);
            evicted.push(oldest);
        }
        let piece = Arc::new(Piece { path: self.folder.join(state.made.to_string()), len, filled: OnceCell::new() });
        state.pieces.insert(key, piece.clone());
        piece
    }

    pub fn forget(&self, key: &str) {
        let mut state = self.state.lock();
        let piece = state.pieces.remove(blake3::hash(key.as_bytes()).as_bytes());
        state.bytes -= piece.map_or(0, |piece| piece.len.max(LEAST_BYTES));
    }
}

impl Piece {
    pub fn is_filled(&self) -> bool {
        self.filled.initialized()
    }

    /// Of several callers one writes the content, and the others wait for that.
    pub async fn fill<F: Future<Output = io::Result<()>>>(&self, write: impl FnOnce(File) -> F) -> io::Result<()> {
        let fill =
            async || {
                let create = || disk::private_file().truncate(true).open(&self.path);
                write(create().or_else(|_| {
                    self.path.parent().map_or(Ok(()), disk::create_private_folder).and_then(|()| create())
                })?)
                .await?;
                if fs::metadata(&self.path)?.len() == self.len {
                    Ok(())
                } else {
                    Err(io::Error::other("the store sent another length than it listed"))
                }
            };
        self.filled.get_or_try_init(fill).await.map(drop)
    }
}

impl super::opened::Pinned for Piece {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        File::open(&self.path)?.read_exact_at(bytes, offset)
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        // One that was never filled has no file.
        fs::remove_file(&self.path).ok();
    }
}
