//! A bucket as a tree. Folders are listed a page at a time, as far as they are asked about.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use leasefs_schema::text::quote_path;
use leasefs_schema::{Name, RelPath};
use object_store::path::Path as Key;
use parking_lot::Mutex;

use super::client::Client;
use super::object::Reader;
use super::version::Object;
use crate::progress::Progress;
use crate::store::cache::Cache;
use crate::store::remote::{Fence, RUNTIME, Remote, Stopped, Upload, Wanted, wait};
use crate::store::{Entry, Kind, Opened, SharedStore, Store};
use crate::time::Time;

const MAX_KEY_BYTES: usize = 1024;
const MAX_SKIPPED: usize = 100;
const SMALL_BYTES: u64 = 256 << 10;
/// How often to chase an object that others keep replacing.
const OPEN_TRIES: usize = 3;

pub struct Bucket {
    this: Weak<Self>,
    pub(super) client: Arc<Client>,
    cache: Arc<Cache>,
    url: PathBuf,
    /// Empty, or ends with a slash.
    pub(super) prefix: String,
    made: Time,
    folders: Mutex<HashMap<RelPath, Arc<tokio::sync::Mutex<Listing>>>>,
    skipped: Mutex<BTreeSet<String>>,
}

#[derive(Default)]
struct Listing {
    /// `None` for a name that is known to be absent.
    items: BTreeMap<Name, Option<Item>>,
    /// The last key that the pages have come to. Keys come in order.
    reached: Option<String>,
    next_page: Option<String>,
    is_complete: bool,
    /// It has the empty object that some tools make for a folder.
    is_marked: bool,
}

#[derive(Clone)]
enum Item {
    Folder,
    Object(Arc<Object>),
}

impl Bucket {
    pub fn view(client: Arc<Client>, cache: Arc<Cache>, url: &str) -> SharedStore {
        let prefix = url.splitn(4, '/').nth(3).map_or(String::new(), |prefix| format!("{prefix}/"));
        let (folders, skipped) = Default::default();
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            client,
            cache,
            url: url.into(),
            prefix,
            made: Time::now(),
            folders,
            skipped,
        })
    }

    pub(super) fn key(&self, path: &RelPath) -> Result<Key, &'static str> {
        let key = self.prefix.clone() + str::from_utf8(path.as_bytes()).map_err(|_| "a key must be UTF-8")?;
        if key.len() > MAX_KEY_BYTES {
            return Err("a key is limited to 1,024 bytes");
        }
        Key::parse(key).map_err(|_| "a key cannot hold control characters")
    }

    fn skip(&self, key: &str, reason: &str) {
        let mut skipped = self.skipped.lock();
        if skipped.len() < MAX_SKIPPED {
            let line =
                format!("the key {} in {} is not shown: {reason}", quote_path(key.as_bytes()), self.url.display());
            skipped.insert(line.clone()).then(|| tracing::warn!("{line}"));
        }
    }

    fn listing(&self, folder: &RelPath) -> Arc<tokio::sync::Mutex<Listing>> {
        self.folders.lock().entry(folder.clone()).or_default().clone()
    }

    async fn read_page(&self, folder: &RelPath, listing: &mut Listing) -> io::Result<()> {
        let prefix = if folder.is_root() {
            self.prefix.clone()
        } else {
            format!("{}/", self.key(folder).map_err(io::Error::other)?)
        };
        let page = self.client.list(&prefix, "1000", listing.next_page.as_deref()).await?;
        let objects = page.objects.into_iter().map(|(name, stamp)| (name, Some(stamp)));
        for (text, stamp) in objects.chain(page.folders.into_iter().map(|name| (name, None))) {
            listing.reached = listing.reached.take().max(Some(text.clone()));
            if text.is_empty() && stamp.as_ref().is_none_or(|stamp| stamp.size == 0) {
                listing.is_marked = true;
                continue;
            }
            let name = Name::new(text.trim_suffix('/').as_bytes()).ok();
            let Some((key, name)) = name.and_then(|name| Some((self.key(&folder.join(&name).ok()?).ok()?, name)))
            else {
                self.skip(&format!("{prefix}{text}"), "it is no valid path");
                continue;
            };
            let item = stamp
                .filter(|_| !text.ends_with('/'))
                .map_or(Item::Folder, |stamp| Item::Object(self.client.object(key.clone(), stamp)));
            // A folder sorts after the object of its name, and wins.
            match (listing.items.entry(name).or_insert(Some(item.clone())), item) {
                (known @ Some(Item::Object(_)), Item::Folder) => {
                    *known = Some(Item::Folder);
                    self.skip(key.as_ref(), "a folder has the same name");
                }
                (Some(Item::Folder), Item::Object(_)) => self.skip(key.as_ref(), "a folder has the same name"),
                _ => {}
            }
        }
        (listing.is_complete, listing.next_page) = (page.next.is_none(), page.next);
        Ok(())
    }

    async fn whole_listing(&self, folder: &RelPath) -> io::Result<tokio::sync::OwnedMutexGuard<Listing>> {
        let mut listing = self.listing(folder).lock_owned().await;
        while !listing.is_complete {
            self.read_page(folder, &mut listing).await?;
        }
        Ok(listing)
    }

    pub(super) async fn is_marked(&self, folder: &RelPath) -> io::Result<bool> {
        Ok(self.whole_listing(folder).await?.is_marked)
    }

    /// A name that the pages have not come to costs one more page, and a question about it alone.
    async fn child(&self, path: &RelPath, name: &Name) -> io::Result<Option<Item>> {
        let (folder, Ok(key)) = (path.parent().unwrap_or_default(), self.key(path)) else { return Ok(None) };
        let mut listing = self.listing(&folder).lock_owned().await;
        let as_folder = format!("{}/", String::from_utf8_lossy(name.as_bytes()));
        let is_known = |listing: &Listing| {
            listing.is_complete
                || listing.items.contains_key(name)
                || listing.reached.as_ref().is_some_and(|reached| *reached >= as_folder)
        };
        if !is_known(&listing) {
            self.read_page(&folder, &mut listing).await?;
        }
        if !is_known(&listing) {
            let prefix = format!("{key}/");
            let (object, under) = tokio::try_join!(self.client.head(&key), self.client.list(&prefix, "1", None))?;
            let is_folder = !under.objects.is_empty() || !under.folders.is_empty();
            listing.items.insert(name.clone(), if is_folder { Some(Item::Folder) } else { object.map(Item::Object) });
        }
        match listing.items.get(name).cloned().flatten() {
            Some(Item::Object(object)) if object.is_gone.load(Ordering::Relaxed) => {
                let now = self.client.head(&key).await?.map(Item::Object);
                listing.items.insert(name.clone(), now.clone());
                Ok(now)
            }
            item => Ok(item),
        }
    }

    async fn find(&self, path: &RelPath) -> io::Result<Option<Item>> {
        let (mut at, mut item) = (RelPath::root(), Some(Item::Folder));
        for name in path.components() {
            let (Some(Item::Folder), Ok(name)) = (item, Name::new(name)) else { return Ok(None) };
            at = at.join(&name).map_err(io::Error::other)?;
            item = self.child(&at, &name).await?;
        }
        Ok(item)
    }

    pub(super) async fn object(&self, path: &RelPath) -> io::Result<Option<Arc<Object>>> {
        Ok(if let Some(Item::Object(object)) = self.find(path).await? { Some(object) } else { None })
    }

    /// An object that was replaced before the view got to it is taken as it is now.
    async fn fetch(&self, path: &RelPath, is_opened: impl Fn(&Object) -> bool) -> io::Result<Option<Reader>> {
        let mut tries = 0;
        loop {
            tries += 1;
            let Some(object) = self.object(path).await? else { return Ok(None) };
            let reader = Reader { client: self.client.clone(), cache: self.cache.clone(), object };
            match if is_opened(&reader.object) { reader.open().await } else { reader.describe().await } {
                Err(_) if reader.object.is_gone.load(Ordering::Relaxed) && tries < OPEN_TRIES => {}
                outcome => return outcome.map(|()| Some(reader)),
            }
        }
    }

    fn entry(&self, item: &Item) -> Entry {
        match item {
            Item::Folder => Entry::plain_folder(self.made),
            Item::Object(object) => object.entry(),
        }
    }
}

impl Store for Bucket {
    fn path(&self) -> &Path {
        &self.url
    }

    fn remote(&self) -> Option<&dyn Remote> {
        Some(self)
    }

    fn stat(&self, path: &RelPath) -> io::Result<Option<Entry>> {
        Ok(wait(self.find(path))?.map(|item| self.entry(&item)))
    }

    fn describe(&self, path: &RelPath) -> io::Result<Option<Entry>> {
        wait(self.fetch(path, |_| false))?.map_or_else(|| self.stat(path), |reader| Ok(Some(reader.object.entry())))
    }

    fn list(&self, path: &RelPath) -> io::Result<Vec<(Name, Entry)>> {
        wait(async {
            let Some(Item::Folder) = self.find(path).await? else { return Ok(Vec::new()) };
            let listing = self.whole_listing(path).await?;
            Ok(listing
                .items
                .iter()
                .filter_map(|(name, item)| Some((name.clone(), self.entry(item.as_ref()?))))
                .collect())
        })
    }

    fn open_file(&self, path: &RelPath) -> io::Result<Option<(Opened, Entry)>> {
        Ok(wait(self.fetch(path, |_| true))?.map(|reader| {
            let entry = reader.object.entry();
            (Opened::Pinned(Arc::new(reader), entry), entry)
        }))
    }

    fn read_link(&self, _: &RelPath) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

impl Remote for Bucket {
    fn latest(&self) -> io::Result<SharedStore> {
        Ok(Self::view(self.client.clone(), self.cache.clone(), &self.url.to_string_lossy()))
    }

    fn objection(&self, path: &RelPath, kind: Kind) -> Option<&'static str> {
        self.key(path).err().or((kind == Kind::Symlink).then_some("a bucket holds no symlinks"))
    }

    fn check_writing(&self) -> io::Result<()> {
        wait(self.check_conditions())
    }

    fn skipped(&self) -> Vec<String> {
        self.skipped.lock().iter().cloned().collect()
    }

    fn read_ahead(&self, paths: Vec<RelPath>, wanted: Wanted) {
        for path in paths {
            let (this, client) = (self.this.clone(), self.client.clone());
            // Whoever needs it tries again, and reports.
            RUNTIME.spawn(async move {
                let _turn = client.reading_ahead.acquire().await;
                let this = this.upgrade()?;
                match wanted {
                    Wanted::Listing => {
                        let mut listing = this.listing(&path).lock_owned().await;
                        let is_unread = listing.reached.is_none() && !listing.is_complete;
                        if is_unread { this.read_page(&path, &mut listing).await.ok() } else { None }
                    }
                    _ => this
                        .fetch(&path, |object| wanted == Wanted::Content && object.stamp.size <= SMALL_BYTES)
                        .await
                        .map(drop)
                        .ok(),
                }
            });
        }
    }

    fn publish(&self, uploads: &[Upload], _: &str, progress: &Progress, fence: Fence) -> Result<SharedStore, Stopped> {
        RUNTIME.block_on(self.apply(uploads, progress, fence))?;
        Ok(Self::view(self.client.clone(), self.cache.clone(), &self.url.to_string_lossy()))
    }
}
