//! Describes objects, and reads them in blocks, each by a request that names its version.

use std::io::{self, Write};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use futures_util::StreamExt;
use object_store::path::Path as Key;
use object_store::{Attribute, Attributes, GetOptions, GetResult, ObjectStore};
use tokio::sync::OnceCell;

use super::client::{Client, Fault};
use super::version::{Details, Object, Stamp};
use crate::store::cache::{Cache, Piece};
use crate::store::opened::Pinned;
use crate::store::remote::{RUNTIME, wait};

const BLOCK_BYTES: u64 = 4 << 20;
const BLOCKS_AHEAD: u64 = 8;
/// A reader that has come this far into a file will most likely go on.
const EARNEST_BYTES: u64 = 1 << 20;

impl Client {
    pub fn object(&self, key: Key, stamp: Stamp) -> Arc<Object> {
        let (id, mut objects) =
            (format!("{key} {} {} {}", stamp.etag, stamp.size, stamp.modified_secs), self.objects.lock());
        if let Some(known) = objects.get(&id).filter(|known| !known.is_gone.load(Ordering::Relaxed)) {
            return known.clone();
        }
        let object = Arc::new(Object {
            key,
            stamp,
            details: OnceLock::new(),
            described: OnceCell::new(),
            opened: OnceCell::new(),
            is_gone: false.into(),
        });
        objects.insert(id, object.clone());
        object
    }

    async fn ask_about(&self, key: &Key) -> Result<GetResult, Fault> {
        let ask = || async { Ok(self.s3.get_opts(key, GetOptions { head: true, ..GetOptions::default() }).await?) };
        self.retry(0, ask).await
    }

    /// What an object is served with. Its other metadata may describe its content, as rclone's does.
    pub async fn headers(&self, key: &Key) -> Result<Attributes, Fault> {
        let all = self.ask_about(key).await?.attributes;
        let headers = all.iter().filter(|(name, _)| !matches!(name, Attribute::Metadata(_)));
        Ok(headers.map(|(name, value)| (name.clone(), value.clone())).collect())
    }

    /// The present version, with its details.
    pub async fn head(&self, key: &Key) -> Result<Option<Arc<Object>>, Fault> {
        let GetResult { meta, attributes, .. } = match self.ask_about(key).await {
            Err(Fault::Mismatch) => return Ok(None),
            answer => answer?,
        };
        let etag = meta.e_tag.ok_or_else(|| Fault::Lasting("the server gives no ETag".into()))?;
        let (stamp, details) = (Stamp::new(&etag, meta.size, meta.last_modified.timestamp()), Details::of(&attributes));
        let mut object = self.object(key.clone(), stamp.clone());
        if *object.details.get_or_init(|| details) != details {
            // Only its metadata was replaced, and within the same second.
            object.is_gone.store(true, Ordering::Relaxed);
            object = self.object(key.clone(), stamp);
            object.details.get_or_init(|| details);
        }
        Ok(Some(object))
    }
}

#[derive(Clone)]
pub struct Reader {
    pub client: Arc<Client>,
    pub cache: Arc<Cache>,
    pub object: Arc<Object>,
}

impl Reader {
    fn piece_key(&self, block: u64) -> String {
        let Object { key, stamp, .. } = &*self.object;
        format!("{} {key} {} {} {block}", self.client.url, stamp.etag, stamp.modified_secs)
    }

    fn blocks(&self) -> u64 {
        self.object.stamp.size.div_ceil(BLOCK_BYTES)
    }

    fn block_len(&self, block: u64) -> u64 {
        (self.object.stamp.size - block * BLOCK_BYTES).min(BLOCK_BYTES)
    }

    async fn block(&self, block: u64) -> io::Result<Arc<Piece>> {
        let piece = self.cache.piece(&self.piece_key(block), self.block_len(block));
        piece
            .fill(|mut file| async move {
                let chunks = self.client.retry(self.block_len(block), || self.fetch(block)).await;
                self.object.is_gone.fetch_or(matches!(chunks, Err(Fault::Mismatch)), Ordering::Relaxed);
                chunks?.iter().try_for_each(|chunk| file.write_all(chunk.as_ref()))
            })
            .await?;
        Ok(piece)
    }

    async fn fetch(&self, block: u64) -> Result<Vec<impl AsRef<[u8]> + use<>>, Fault> {
        let (Self { client, object, .. }, start) = (self, block * BLOCK_BYTES);
        let range = (self.blocks() > 1).then(|| (start..start + self.block_len(block)).into());
        let options = GetOptions { if_match: Some(object.stamp.etag.clone()), range, ..GetOptions::default() };
        let answer = client.within(client.timeout, client.s3.get_opts(&object.key, options)).await??;
        // A server that ignores the condition still says which version it sent.
        if answer.meta.e_tag.as_ref().is_none_or(|etag| etag.trim_matches('"') != object.stamp.etag.trim_matches('"')) {
            return Err(Fault::Mismatch);
        }
        object.details.get_or_init(|| Details::of(&answer.attributes));
        let (mut stream, mut chunks) = (answer.into_stream(), Vec::new());
        while let Some(chunk) = client.within(client.timeout, stream.next()).await? {
            chunks.push(chunk?);
        }
        Ok(chunks)
    }

    fn fetch_after(&self, block: u64) {
        for next in (block + 1..self.blocks()).take(BLOCKS_AHEAD as usize) {
            if !self.cache.piece(&self.piece_key(next), self.block_len(next)).is_filled() {
                let reader = self.clone();
                // The read that needs it tries again, and reports.
                RUNTIME.spawn(async move { reader.block(next).await.is_ok() });
            }
        }
    }

    /// Gets the object's details.
    pub async fn describe(&self) -> io::Result<()> {
        let object = &self.object;
        let ask = async || {
            if object.details.get().is_none() {
                let now = self.client.head(&object.key).await?.filter(|now| now.stamp.etag == object.stamp.etag);
                let Some(&details) = now.as_ref().and_then(|now| now.details.get()) else {
                    object.is_gone.store(true, Ordering::Relaxed);
                    return Err(Fault::Mismatch.into());
                };
                object.details.get_or_init(|| details);
            }
            Ok(())
        };
        object.described.get_or_try_init(ask).await.map(drop)
    }

    /// No byte of an object with a hash is served before all of them have been checked.
    pub async fn open(&self) -> io::Result<()> {
        let check = async || {
            if self.blocks() > 0 {
                self.block(0).await?;
            }
            self.describe().await?;
            let Some(expected) = self.object.details.get().and_then(|details| details.hash) else { return Ok(()) };
            let (mut hasher, mut bytes) = (blake3::Hasher::new(), Vec::new());
            for block in 0..self.blocks() {
                self.fetch_after(block);
                bytes.resize(self.block_len(block) as usize, 0);
                self.block(block).await?.read_exact_at(&mut bytes, 0)?;
                hasher.update(&bytes);
            }
            if hasher.finalize() == expected {
                return Ok(());
            }
            (0..self.blocks()).for_each(|block| self.cache.forget(&self.piece_key(block)));
            Err(io::Error::other(format!("{} does not have the hash that its metadata gives", self.object.key)))
        };
        self.object.opened.get_or_try_init(check).await.map(drop)
    }
}

impl Pinned for Reader {
    fn read_exact_at(&self, mut bytes: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !bytes.is_empty() {
            let (block, within) = (offset / BLOCK_BYTES, offset % BLOCK_BYTES);
            let part = bytes.split_off_mut(..bytes.len().min((BLOCK_BYTES - within) as usize)).unwrap_or_default();
            if (within..within + part.len() as u64).contains(&EARNEST_BYTES) {
                self.fetch_after(block);
            }
            wait(self.block(block))?.read_exact_at(part, within)?;
            offset += part.len() as u64;
        }
        Ok(())
    }
}
