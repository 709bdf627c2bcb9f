//! The keys, labels and checkpoints that a fleet shares.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::etcd::MAX_STEPS;
use super::{Fleet, Order, decode, encode};
use crate::database::{Key, Origin};
use crate::error::Result;
use crate::time::now_ms;

#[derive(Serialize, Deserialize)]
struct Touch {
    workflow: String,
    by: Origin,
    time_ms: u64,
}

fn bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// A NUL ends the path, since no path holds one.
fn key(table: &str, path: &Path, name: &str) -> Vec<u8> {
    [table.as_bytes(), b"/", bytes(path), b"\0", name.as_bytes()].concat()
}

impl Fleet {
    /// A remote store's paths are URLs. A folder's mean something else on each host.
    pub fn shares(path: &Path) -> bool {
        !path.is_absolute()
    }

    /// Trust only ever falls, whoever writes last.
    pub fn share_key(&self, key: &Key) -> Result<()> {
        let fact = self.etcd.put(format!("keys/{}/{}", key.id, key.trust as u8), encode(key), 0);
        self.collect(&self.give(Order::Key(key.clone()), vec![fact])?).map(drop)
    }

    pub fn keys(&self) -> Result<Vec<Key>> {
        self.etcd.list("keys/")?.iter().map(decode).collect()
    }

    /// When it returns, no broker serves these paths without the label.
    pub fn share_label(&self, paths: &[PathBuf], label: &str, from: &Origin) -> Result<()> {
        let (shared, mut last): (Vec<_>, _) = (paths.iter().filter(|path| Self::shares(path)).collect(), None);
        for paths in shared.chunks(MAX_STEPS) {
            let facts = paths.iter().map(|path| self.etcd.put(key("labels", path, label), encode(from), 0)).collect();
            let paths = paths.iter().map(|path| bytes(path).into()).collect();
            last = Some(self.give(Order::Label { paths, label: label.into(), from: from.clone() }, facts)?);
        }
        last.map_or(Ok(()), |order| self.collect(&order).map(drop))
    }

    pub fn labels(&self) -> Result<Vec<(PathBuf, String, Origin)>> {
        let label = |pair: &leasefs_proto::etcd::Pair| {
            let mut parts = pair.key["labels/".len()..].split(|&byte| byte == 0);
            let (path, label) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
            Ok((OsStr::from_bytes(path).into(), String::from_utf8_lossy(label).into(), decode(pair)?))
        };
        self.etcd.list("labels/")?.iter().map(label).collect()
    }

    /// Of `path` and what is under it, with who has touched those.
    pub fn clear_labels(&self, path: &Path) -> Result<()> {
        let whole = bytes(path).trim_suffix(b"/");
        let spans = |table: &str| [b"\0", b"/"].map(|end| self.etcd.delete([table.as_bytes(), whole, end].concat()));
        let facts = ["labels/", "touches/"].into_iter().flat_map(spans).collect();
        self.collect(&self.give(Order::ClearLabels(whole.into()), facts)?).map(drop)
    }

    pub fn add_touches(&self, paths: &[PathBuf], workflow: &str, by: &Origin) -> Result<()> {
        let touch = encode(&Touch { workflow: workflow.into(), by: by.clone(), time_ms: now_ms() });
        // A workflow's name may end in anything.
        let name = blake3::hash(workflow.as_bytes()).to_hex();
        let put = |path: &PathBuf| self.etcd.put(key("touches", path, &name), &*touch, 0);
        paths.chunks(MAX_STEPS).try_for_each(|paths| self.etcd.run(paths.iter().map(put).collect()).map(drop))
    }

    pub fn touches(&self, path: &Path, other_than: &str, since_ms: u64) -> Result<Vec<Origin>> {
        let all = self.etcd.list(key("touches", path, ""))?.iter().map(decode).collect::<Result<Vec<Touch>>>()?;
        Ok(all
            .into_iter()
            .filter(|touch| touch.workflow != other_than && touch.time_ms >= since_ms)
            .map(|touch| touch.by)
            .collect())
    }

    pub fn checkpoint(&self) -> Result<Option<String>> {
        let saved = self.etcd.list(format!("checkpoints/{}", self.id))?;
        Ok(saved.first().map(|pair| String::from_utf8_lossy(&pair.value).into()))
    }

    pub fn save_checkpoint(&self, line: &str) -> Result<()> {
        self.etcd.run(vec![self.etcd.put(format!("checkpoints/{}", self.id), line, 0)]).map(drop)
    }
}
