//! `approve`, `deny` and `verify-receipt`.

use std::path::Path;

use leasefs_proto::v1::{AnswerRequest, Ask, ListAsksRequest};
use leasefs_schema::text::quote_path;
use leasefs_schema::{receipt, token};
use serde_json::Value;

use super::review;
use crate::args::AnswerSubject;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::style::{note, print};
use crate::output::{json, tasks};

pub fn list(client: &mut Client, as_json: bool) -> Result<()> {
    let asks = client.call(async |broker| broker.list_asks(ListAsksRequest {}).await)?.asks;
    let line = |ask: &Ask| {
        format!("{}  {}  (pid {}, {})\n", ask.task, quote_path(&ask.path), ask.pid, tasks::relative(ask.asked_ms))
    };
    match (as_json, asks.is_empty()) {
        (true, _) => json::print(&asks.iter().map(json::ask).collect())?,
        (false, true) => note("No task is waiting to open a file.\n"),
        (false, false) => print(&asks.iter().map(line).collect::<String>())?,
    }
    Ok(())
}

pub fn answer(client: &mut Client, subject: AnswerSubject, approve: bool, for_task: bool) -> Result<()> {
    let task = subject.task.map(|task| task.to_string()).unwrap_or_default();
    let selection = Some(review::paths_of(client, &task, &subject.paths)?);
    let request = AnswerRequest { selection, digest: subject.digest.unwrap_or_default(), approve, for_task };
    client.call(async |broker| broker.answer(request).await).map(drop)
}

pub fn verify_receipt(file: &Path, key_file: &Path) -> Result<()> {
    let read = |path: &Path| {
        std::fs::read_to_string(path).map_err(|error| Failure::new(format!("cannot read {}: {error}", path.display())))
    };
    let (shown, shown_key) = (file.display(), key_file.display());
    let key = token::parse_key_id(&read(key_file)?)
        .ok_or_else(|| Failure::new(format!("{shown_key} is not a broker's public key")))?;
    let json: Value =
        serde_json::from_str(&read(file)?).map_err(|error| Failure::new(format!("{shown} is not JSON: {error}")))?;
    let statement = receipt::open(json.pointer("/receipt/envelope").unwrap_or(&json), &key);
    Ok(json::print(
        &statement
            .ok_or_else(|| Failure::new(format!("{shown} holds no receipt that the key in {shown_key} signed")))?,
    )?)
}
