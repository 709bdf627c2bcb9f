//! `approve`, `deny` and `verify-receipt`.

use std::path::Path;

use leasefs_proto::v1::{AnswerRequest, ListAsksRequest, ListAsksResponse};
use leasefs_schema::receipt;
use leasefs_schema::text::quote_path;
use serde_json::Value;

use crate::args::AnswerSubject;
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::input::{read_public_key, read_text};
use crate::output::style::{note, print};
use crate::output::{json, tasks};
use crate::selection;

pub fn list(client: &mut Client, only_held: bool, as_json: bool) -> Result<()> {
    let ListAsksResponse { asks, held } = client.call(async |broker| broker.list_asks(ListAsksRequest {}).await)?;
    if as_json {
        let list = if only_held { held.iter().map(json::held).collect() } else { asks.iter().map(json::ask).collect() };
        return Ok(json::print(&list)?);
    }
    let opens = asks.iter().filter(|_| !only_held).map(|ask| {
        format!("{}  {}  (pid {}, {})\n", ask.task, quote_path(&ask.path), ask.pid, tasks::relative(ask.asked_ms))
    });
    let commits = held.iter().map(|held| {
        let (reason, asked) = (tasks::one_line(&held.reason), tasks::relative(held.asked_ms));
        format!("{}  --digest {}  ({reason}, {asked})\n", held.task, held.digest)
    });
    let lines: String = opens.chain(commits).collect();
    if lines.is_empty() {
        note("No task is waiting for an answer.\n");
    }
    Ok(print(&lines)?)
}

pub fn answer(client: &mut Client, subject: AnswerSubject, approve: bool, for_task: bool) -> Result<()> {
    let task = subject.task.map(|task| task.to_string()).unwrap_or_default();
    let selection = Some(selection::paths_of(client, &task, &subject.paths)?);
    let request = AnswerRequest { selection, digest: subject.digest.unwrap_or_default(), approve, for_task };
    client.call(async |broker| broker.answer(request).await).map(drop)
}

pub fn verify_receipt(file: &Path, key_file: &Path) -> Result<()> {
    let (shown, shown_key, key) = (file.display(), key_file.display(), read_public_key(key_file)?);
    let json: Value = serde_json::from_str(read_text("receipt", file, 1 << 30)?.trim_start_matches('\u{feff}'))
        .map_err(|error| Failure::new(format!("{shown} is not JSON: {error}")))?;
    let statement = receipt::open(json.pointer("/receipt/envelope").unwrap_or(&json), &key);
    Ok(json::print(
        &statement
            .ok_or_else(|| Failure::new(format!("{shown} holds no receipt that the key in {shown_key} signed")))?,
    )?)
}
