//! Writes a commit to a bucket. Each key is written only if it still is what the gate saw.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use leasefs_schema::RelPath;
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{
    Attribute, Attributes, ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload, UpdateVersion,
};
use tokio::sync::Semaphore;

use super::client::Fault;
use super::version::{Details, EXECUTABLE, HASH, Object};
use super::view::Bucket;
use crate::progress::Progress;
use crate::store::remote::{Fence, Item, Stopped, Upload};
use crate::store::{Kind, StepError};

const PARALLEL_WRITES: usize = 64;
const PARALLEL_PARTS: usize = 8;
const MAX_SINGLE_BYTES: u64 = 16 << 20;
const PART_BYTES: u64 = 8 << 20;
/// Each one that the connection takes shows that the server is still there.
const FRAME_BYTES: usize = 64 << 10;
const MAX_PARTS: u64 = 10_000;
/// How many MiB may be in memory on their way to the server.
const BUFFERED_MIB: u32 = 128;

struct Publisher<'a> {
    bucket: &'a Bucket,
    progress: &'a Progress,
    memory: Semaphore,
    fence: Fence<'a>,
    /// When the signatures end of the fenced requests that got no sure answer.
    unanswered: RefCell<Vec<Instant>>,
}

impl Bucket {
    /// A server that ignored conditions would let a commit overwrite what others wrote.
    pub(super) async fn check_conditions(&self) -> io::Result<()> {
        let probe = async || -> io::Result<()> {
            let key = Key::parse(format!("{}.leasefs-commit-probe-{}", self.prefix, crate::disk::random_hex()))
                .map_err(io::Error::other)?;
            let put = async |mode: PutMode| {
                self.client
                    .retry(0, || async {
                        Ok(self.client.s3.put_opts(&key, "probe".into(), mode.clone().into()).await?)
                    })
                    .await
            };
            let answers = async {
                // A bucket may demand a condition on every write. A try whose answer was lost has made it.
                if let Err(fault @ (Fault::Lasting(_) | Fault::Passing(_))) = put(PutMode::Create).await {
                    return Err(fault);
                }
                let other = UpdateVersion { e_tag: Some("\"00000000000000000000000000000000\"".into()), version: None };
                for mode in [PutMode::Create, PutMode::Update(other)] {
                    match put(mode).await {
                        Err(Fault::Mismatch) => {}
                        Err(fault) => return Err(fault),
                        Ok(_) => return Err(Fault::Lasting(
                            "the server ignores conditions on writes, so a commit could overwrite what others wrote"
                                .into(),
                        )),
                    }
                }
                Ok(())
            };
            let outcome = answers.await;
            // No task sees it, so one that stays does no harm.
            self.client
                .within(self.client.timeout, self.client.send(Method::DELETE, key.as_ref(), &[], None, String::new()))
                .await
                .ok();
            Ok(outcome?)
        };
        self.client.enforces_conditions.get_or_try_init(probe).await.map(drop)
    }

    pub(super) async fn apply(
        &self,
        uploads: &[Upload<'_>],
        progress: &Progress,
        fence: Fence<'_>,
    ) -> Result<(), Stopped> {
        self.check_conditions().await.map_err(|error| StepError::Failed(RelPath::root(), error))?;
        let publisher = Publisher {
            bucket: self,
            progress,
            fence,
            unanswered: RefCell::default(),
            memory: Semaphore::new(BUFFERED_MIB as usize),
        };
        let is_file = |kind: Option<Kind>| kind == Some(Kind::File);
        let kinds = |upload: &Upload| (upload.old.map(|old| old.kind), upload.new.as_ref().map(|new| new.kind));
        let files: HashSet<_> =
            uploads.iter().filter(|upload| is_file(kinds(upload).1)).map(|upload| upload.path).collect();

        // Deletions come last, so that a moved file is never missing, unless they are in the way.
        let goes = |upload: &&Upload| upload.old.is_some() && kinds(upload).0 != kinds(upload).1;
        let is_in_the_way =
            |upload: &&Upload| upload.new.is_some() || upload.path.ancestors().any(|above| files.contains(&above));
        let (first, last): (Vec<_>, Vec<_>) = uploads.iter().filter(goes).partition(is_in_the_way);
        let occupied: HashSet<_> =
            uploads.iter().filter(|upload| upload.new.is_some()).filter_map(|upload| upload.path.parent()).collect();
        let writes = uploads.iter().filter(|upload| upload.new.is_some() && !occupied.contains(upload.path)).collect();

        let (landed, unsure, cause) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()), RefCell::new(None));
        for (phase, is_writing) in [(first, false), (writes, true), (last, false)] {
            let step = async |upload: &Upload| {
                if cause.borrow().is_some() {
                    return;
                }
                let outcome = match upload.new.as_ref().filter(|_| is_writing) {
                    Some(new) => publisher.write(upload, new).await,
                    None => publisher.delete(upload).await,
                };
                let path = upload.path.clone();
                match outcome {
                    Ok(()) => landed.borrow_mut().extend((!upload.implied).then_some(path)),
                    Err(Fault::Mismatch) => drop(cause.borrow_mut().get_or_insert(StepError::Changed(path))),
                    Err(fault) => {
                        unsure.borrow_mut().extend(matches!(fault, Fault::Passing(_)).then(|| path.clone()));
                        cause.borrow_mut().get_or_insert(StepError::Failed(path, fault.into()));
                    }
                }
            };
            stream::iter(phase).for_each_concurrent(PARALLEL_WRITES, &step).await;
        }
        // One of those could still arrive, so the turn must outlast them.
        if let Some(end) = publisher.unanswered.take().into_iter().max() {
            tokio::time::sleep_until(end.into()).await;
        }
        cause.take().map_or(Ok(()), |cause| Err(Stopped { cause, landed: landed.take(), unsure: unsure.take() }))
    }
}

impl Publisher<'_> {
    fn key(&self, upload: &Upload) -> Result<Key, Fault> {
        self.bucket.key(upload.path).map_err(|reason| Fault::Lasting(reason.into()))
    }

    /// The object that the gate saw at this path.
    async fn seen(&self, upload: &Upload<'_>) -> Result<Option<Arc<Object>>, Fault> {
        let Some(old) = upload.old.filter(|old| old.kind == Kind::File) else { return Ok(None) };
        let object =
            self.bucket.object(upload.path).await?.filter(|object| object.entry().version.ino == old.version.ino);
        object.map(Some).ok_or(Fault::Mismatch)
    }

    /// For a write whose condition not every server heeds. In a fleet its signature ends with the
    /// commit's turn, so the server refuses it if it was held up for longer.
    async fn send_fenced(
        &self,
        method: Method,
        key: &Key,
        query: &[(&str, &str)],
        condition: (&'static str, &str),
        body: String,
    ) -> Result<String, Fault> {
        let client = &self.bucket.client;
        let Some(left) = (self.fence)()?.filter(|_| client.is_signed) else {
            return client.send(method, key.as_ref(), query, Some(condition), body).await;
        };
        let lifetime = Duration::from_secs(left.as_secs());
        let url = client.presign(method.clone(), key, query, condition, lifetime).await?;
        if lifetime.is_zero() || (self.fence)()?.is_some_and(|left| left < lifetime) {
            return Err(Fault::Passing("the broker is losing touch with its fleet".into()));
        }
        let end = Instant::now() + lifetime;
        self.unanswered.borrow_mut().push(end);
        let answer = client.execute(method, url.as_str(), Some(condition), body, false).await;
        self.unanswered.borrow_mut().retain(|other| *other != end || matches!(answer, Err(Fault::Passing(_))));
        answer
    }

    /// Makes or removes the object that stands for an empty folder.
    async fn mark(&self, method: Method, marker: &str) -> Result<(), Fault> {
        let client = &self.bucket.client;
        let send = async || {
            (self.fence)()?;
            client
                .send(
                    method.clone(),
                    marker,
                    &[],
                    (method == Method::PUT).then_some(("if-none-match", "*")),
                    String::new(),
                )
                .await
        };
        match client.retry(0, &send).await {
            Ok(_) | Err(Fault::Mismatch) => Ok(()),
            Err(fault) => Err(fault),
        }
    }

    async fn delete(&self, upload: &Upload<'_>) -> Result<(), Fault> {
        let (client, key) = (&self.bucket.client, self.key(upload)?);
        let Some(seen) = self.seen(upload).await? else {
            let marker = format!("{key}/");
            if self.bucket.is_marked(upload.path).await? {
                self.mark(Method::DELETE, &marker).await?;
            }
            return Ok(());
        };
        // Not every server heeds the condition on a deletion, so it is also checked just before.
        let delete = async || match client.head(&key).await? {
            None => Ok(()),
            Some(now) if now.stamp.etag != seen.stamp.etag => Err(Fault::Mismatch),
            Some(_) => self
                .send_fenced(Method::DELETE, &key, &[], ("if-match", &seen.stamp.etag), String::new())
                .await
                .map(drop),
        };
        client.retry(0, &delete).await
    }

    async fn write(&self, upload: &Upload<'_>, new: &Item<'_>) -> Result<(), Fault> {
        let (client, key) = (&self.bucket.client, self.key(upload)?);
        if new.kind == Kind::Folder {
            let marker = format!("{key}/");
            return self.mark(Method::PUT, &marker).await;
        }
        let details = Details { is_executable: new.is_executable, hash: Some(new.hash.into()) };
        let etag = self.seen(upload).await?.map(|seen| seen.stamp.etag.clone());
        let mut attributes = if etag.is_some() { client.headers(&key).await? } else { Attributes::new() };
        attributes.insert(Attribute::Metadata(HASH.into()), blake3::Hash::from(new.hash).to_string().into());
        if new.is_executable {
            attributes.insert(Attribute::Metadata(EXECUTABLE.into()), "true".into());
        }
        if let Some(kind) = mime_guess::from_path(key.as_ref()).first_raw()
            && attributes.get(&Attribute::ContentType).is_none()
        {
            attributes.insert(Attribute::ContentType, kind.into());
        }
        let outcome = if new.size <= MAX_SINGLE_BYTES {
            let mode = etag
                .map_or(PutMode::Create, |etag| PutMode::Update(UpdateVersion { e_tag: Some(etag), version: None }));
            let options = PutOptions { mode, attributes, ..PutOptions::default() };
            self.send(new, 0, new.size, async |bytes| client.s3.put_opts(&key, bytes, options.clone()).await.map(drop))
                .await
        } else {
            self.write_in_parts(&key, new, attributes, etag).await
        };
        match outcome {
            Ok(()) => {}
            // A try whose answer was lost may have done it.
            Err(fault) => match client.head(&key).await {
                Ok(Some(now)) if now.details.get() == Some(&details) && now.stamp.size == new.size => {}
                _ => return Err(fault),
            },
        }
        self.progress.advance(1, 0);
        Ok(())
    }

    async fn send<T>(
        &self,
        new: &Item<'_>,
        offset: u64,
        len: u64,
        request: impl AsyncFn(PutPayload) -> object_store::Result<T>,
    ) -> Result<T, Fault> {
        let _room = self.memory.acquire_many((len >> 20).min(BUFFERED_MIB.into()) as u32).await;
        let whole = bytes::Bytes::from((new.read)(offset, len)?);
        let bytes: PutPayload = whole.chunks(FRAME_BYTES).map(|frame| whole.slice_ref(frame)).collect();
        let sent = self
            .bucket
            .client
            .retry(len, || async {
                (self.fence)()?;
                Ok(request(bytes.clone()).await?)
            })
            .await;
        sent.inspect(|_| self.progress.advance(0, len))
    }

    async fn write_in_parts(
        &self,
        key: &Key,
        new: &Item<'_>,
        attributes: Attributes,
        etag: Option<String>,
    ) -> Result<(), Fault> {
        let client = &self.bucket.client;
        let options = PutMultipartOptions { attributes, ..PutMultipartOptions::default() };
        let id =
            &client.retry(0, || async { Ok(client.s3.create_multipart_opts(key, options.clone()).await?) }).await?;
        let part_bytes = PART_BYTES.max(new.size.div_ceil(MAX_PARTS));
        let part = async |index: u64| -> Result<String, Fault> {
            let offset = index * part_bytes;
            let put = async |bytes| client.s3.put_part(key, id, index as usize, bytes).await;
            let etag = self.send(new, offset, part_bytes.min(new.size - offset), put).await?.content_id;
            Ok(format!(
                "<Part><ETag>{}</ETag><PartNumber>{}</PartNumber></Part>",
                quick_xml::escape::escape(etag),
                index + 1
            ))
        };
        let upload = async {
            let parts: String = stream::iter(0..new.size.div_ceil(part_bytes))
                .map(&part)
                .buffered(PARALLEL_PARTS)
                .try_collect()
                .await?;
            // Not every server heeds the condition here, so it is also checked just before.
            if client.head(key).await?.map(|now| now.stamp.etag.clone()) != etag {
                return Err(Fault::Mismatch);
            }
            let (query, body) =
                ([("uploadId", id.as_str())], format!("<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>"));
            let condition = etag.as_deref().map_or(("if-none-match", "*"), |etag| ("if-match", etag));
            client
                .retry(new.size / 1000, || self.send_fenced(Method::POST, key, &query, condition, body.clone()))
                .await
                .map(drop)
        };
        let outcome = upload.await;
        if outcome.is_err() {
            // Parts that stay are for the bucket's lifecycle rules.
            client.within(client.timeout, client.s3.abort_multipart(key, id)).await.ok();
        }
        outcome
    }
}
