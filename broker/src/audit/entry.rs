//! One line of the record. This is a stored format, and what `leasefs audit --json` prints.

use std::borrow::Cow;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Grant,
    Read,
    Change,
    Refusal,
    Approval,
    Commit,
    Revocation,
    Discard,
    Network,
    Label,
    Report,
    Alert,
    #[default]
    Checkpoint,
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        [
            "grant",
            "read",
            "change",
            "refusal",
            "approval",
            "commit",
            "revocation",
            "discard",
            "network",
            "label",
            "report",
            "alert",
            "checkpoint",
        ][self as usize]
    }
}

type Text<'a> = Cow<'a, str>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Entry<'a> {
    /// These three are set when it is appended.
    pub seq: u64,
    pub time_ms: u64,
    #[serde(borrow)]
    pub prev: Text<'a>,
    pub kind: Kind,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub task: Text<'a>,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub agent: Text<'a>,
    /// As the sandbox numbers its processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub action: Text<'a>,
    /// Host paths. Those that are not UTF-8 are given in `exact` too, as bytes.
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub path: Text<'a>,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub to: Text<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exact: Vec<Vec<u8>>,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub rule: Text<'a>,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub detail: Text<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// In a checkpoint: the oldest record that is kept, and the signature.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first: Option<u64>,
    #[serde(borrow, skip_serializing_if = "str::is_empty")]
    pub signature: Text<'a>,
}

impl<'a> Entry<'a> {
    pub fn new(kind: Kind, action: &'a str) -> Self {
        Self { kind, action: action.into(), ..Self::default() }
    }

    pub fn of(self, task: &'a str, agent: &'a str) -> Self {
        Self { task: task.into(), agent: agent.into(), ..self }
    }

    pub fn at(self, path: &'a Path, to: Option<&'a Path>) -> Self {
        let paths = [path].into_iter().chain(to);
        let is_exact = paths.clone().all(|path| path.to_str().is_some());
        let exact = paths.filter(|_| !is_exact).map(|path| path.as_os_str().as_bytes().into()).collect();
        Self { path: path.to_string_lossy(), to: to.map(Path::to_string_lossy).unwrap_or_default(), exact, ..self }
    }

    pub fn because(self, rule: &'a str) -> Self {
        Self { rule: rule.into(), ..self }
    }

    pub fn with_detail(self, detail: impl Into<Text<'a>>) -> Self {
        Self { detail: detail.into(), ..self }
    }

    fn signed_text(&self) -> String {
        format!("leasefs checkpoint v1 {} {} {} {}", self.seq, self.time_ms, self.prev, self.first.unwrap_or(0))
    }

    pub(super) fn sign(&mut self, key: &SigningKey) {
        self.signature = BASE64.encode(key.sign(self.signed_text().as_bytes()).to_bytes()).into();
    }

    pub(super) fn is_signed_by(&self, key: &VerifyingKey) -> bool {
        let signature = BASE64.decode(&*self.signature).ok().and_then(|bytes| Signature::from_slice(&bytes).ok());
        signature.is_some_and(|signature| key.verify_strict(self.signed_text().as_bytes(), &signature).is_ok())
    }
}
