//! `labels`.

use std::path::PathBuf;

use leasefs_proto::v1::{Label, ListLabelsRequest};
use leasefs_schema::text::quote_path;
use serde_json::json;

use crate::client::Client;
use crate::failure::Result;
use crate::output::json;
use crate::output::style::{self, count, note, print};
use crate::selection::host_path;

pub fn labels(client: &mut Client, path: Option<PathBuf>, clear: bool, as_json: bool) -> Result<()> {
    let path = path.as_deref().map(host_path).transpose()?.unwrap_or_default();
    let request = ListLabelsRequest { path: path.into_os_string().into_encoded_bytes() };
    let labels = client
        .call(
            async |broker| if clear { broker.clear_labels(request).await } else { broker.list_labels(request).await },
        )?
        .labels;
    let object = |Label { path, label, task }: &Label| json!({ "path": String::from_utf8_lossy(path), "label": label, "task": task });
    let row = |Label { path, label, task }: &Label| [quote_path(path), label.clone(), task.clone()];
    match (as_json, clear) {
        (true, _) => json::print(&labels.iter().map(object).collect())?,
        (false, true) => {
            note(&format!("Cleared {}. Those in the broker's config stay.\n", count(labels.len(), "label")))
        }
        (false, false) if labels.is_empty() => note("No commit has labelled a file there.\n"),
        (false, false) => print(&style::table(["PATH", "LABEL", "FROM TASK"], labels.iter().map(row)))?,
    }
    Ok(())
}
