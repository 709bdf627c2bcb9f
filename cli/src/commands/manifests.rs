//! `why`, `init`, `check` and `propose`.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use leasefs_proto::v1::get_task_request::By;
use leasefs_proto::v1::{Decision, ExplainRequest, GrantRequest, ReadAuditRequest};
use leasefs_schema::TaskName;
use leasefs_schema::text::{escape_text, quote_path};
use serde_json::json;

use super::tasks;
use crate::client::Client;
use crate::drafts;
use crate::failure::{Failure, Result};
use crate::input::read_manifest;
use crate::output::json;
use crate::output::style::{self, Stream, note, print};
use crate::output::tasks::one_line;
use crate::selection;

pub fn why(client: &mut Client, task: Option<TaskName>, path: OsString, as_json: bool) -> Result<()> {
    let task = selection::named_or_latest(client, task)?;
    let path = selection::paths_of(client, &task, &[path])?.paths.remove(0);
    let response = client.call(async |broker| broker.explain(ExplainRequest { task, path }).await)?;
    if as_json {
        let object = |Decision { operation, verdict, rule, file, line, fix }| {
            let (file, fix) = (json::text_or_null(&file), json::text_or_null(&fix));
            json!({ "operation": operation, "verdict": verdict, "rule": rule, "file": file, "line": file.map(|_| line), "fix": fix })
        };
        return Ok(json::print(&response.decisions.into_iter().map(object).collect())?);
    }
    let mut text = Stream::Stdout.paint(style::STRONG, &quote_path(&response.path)) + "\n";
    for Decision { operation, verdict, rule, file, line, fix } in response.decisions {
        let colour = match verdict.as_str() {
            "allowed" => style::ADDED,
            "refused" | "hidden" => style::REMOVED,
            _ => style::WARNING,
        };
        text +=
            &format!("  {operation:7} {} {}", Stream::Stdout.paint(colour, &format!("{verdict:9}")), one_line(&rule));
        text.extend((line > 0).then(|| format!(" ({}:{line})", one_line(&file))));
        text.extend((!fix.is_empty()).then(|| Stream::Stdout.paint(style::FAINT, &format!("; {}", one_line(&fix)))));
        text += "\n";
    }
    Ok(print(&text)?)
}

pub fn init(file: &Path) -> Result<()> {
    let is_printed = file == Path::new("-");
    let place = selection::host_path(if is_printed { Path::new("leasefs.toml") } else { file })?;
    let text = drafts::for_project(&std::env::current_dir()?, &place)?;
    if is_printed {
        return Ok(print(&text)?);
    }
    let name = file.display();
    std::fs::File::create_new(file).and_then(|mut file| file.write_all(text.as_bytes())).map_err(|error| {
        Failure::new(format!("cannot write {name}: {error}\nName another file, or - to print the manifest."))
    })?;
    note(&format!("Wrote {name}. Read it, then use it: leasefs run --manifest {name} -- COMMAND\n"));
    Ok(())
}

pub fn check(client: &mut Client, file: &Path) -> Result<()> {
    let request = GrantRequest { manifest: Some(read_manifest(file)?), ..tasks::from_here()? };
    for warning in client.call(async |broker| broker.check_manifest(request).await)?.warnings {
        note(&format!("{} {}\n", Stream::Stderr.paint(style::WARNING, "warning:"), escape_text(warning.as_bytes())));
    }
    Ok(print(&format!("{} can be granted.\n", file.display()))?)
}

pub fn propose(client: &mut Client, task: Option<TaskName>) -> Result<()> {
    let name = selection::named_or_latest(client, task)?;
    let task = client.task(By::Task(name.clone()), true)?.task.unwrap_or_default();
    let records =
        client.records(ReadAuditRequest { task: name.clone(), since_ms: task.created_ms, ..Default::default() })?;
    let pending = selection::changes(client, selection::whole(&name), false)?;
    Ok(print(&drafts::for_task(&task, &records, &pending, &std::env::current_dir()?))?)
}
