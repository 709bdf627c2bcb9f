//! One page of a folder's keys, exactly as the bucket has them.

use http::Method;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use super::client::{Client, Fault};
use super::version::Stamp;
use crate::time::Time;

pub struct Page {
    /// Keys without the folder's prefix. A folder's ends with a slash.
    pub objects: Vec<(String, Stamp)>,
    pub folders: Vec<String>,
    pub next: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    #[serde(default)]
    contents: Vec<Listed>,
    #[serde(default)]
    common_prefixes: Vec<Folder>,
    is_truncated: bool,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    key: String,
    size: u64,
    last_modified: String,
    e_tag: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Folder {
    prefix: String,
}

impl Client {
    pub async fn list(&self, prefix: &str, most: &str, after: Option<&str>) -> Result<Page, Fault> {
        let mut query = vec![
            ("delimiter", "/"),
            ("encoding-type", "url"),
            ("list-type", "2"),
            ("max-keys", most),
            ("prefix", prefix),
        ];
        query.extend(after.map(|token| ("continuation-token", token)));
        let text = self.retry(0, || self.send(Method::GET, "", &query, None, String::new())).await?;
        let unreadable = || Fault::Lasting("the server's answer is no listing; check the store's `endpoint`".into());
        let answer: Answer = quick_xml::de::from_str(&text).map_err(|_| unreadable())?;
        let inside = |key: &str| {
            let key = match answer.encoding_type {
                Some(_) => percent_decode_str(&key.replace('+', " ")).decode_utf8().ok()?.into_owned(),
                None => key.to_owned(),
            };
            key.strip_prefix(prefix).map(str::to_owned)
        };
        let object = |listed: &Listed| {
            let modified =
                Time::from(humantime::parse_rfc3339_weak(listed.last_modified.trim_end_matches("+00:00")).ok()?);
            Some((inside(&listed.key)?, Stamp::new(&listed.e_tag, listed.size, modified.secs)))
        };
        let next = answer.next_continuation_token.clone().filter(|_| answer.is_truncated);
        if answer.is_truncated && (next.is_none() || next.as_deref() == after) {
            return Err(unreadable());
        }
        Ok(Page {
            objects: answer.contents.iter().map(object).collect::<Option<_>>().ok_or_else(unreadable)?,
            folders: answer
                .common_prefixes
                .iter()
                .map(|folder| inside(&folder.prefix))
                .collect::<Option<_>>()
                .ok_or_else(unreadable)?,
            next,
        })
    }
}
