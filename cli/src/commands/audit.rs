//! `audit`.

use std::path::Path;

use leasefs_proto::v1::{CheckpointAuditRequest, ReadAuditRequest, VerifyAuditRequest};
use serde_json::Value;

use crate::args::{AuditArgs, AuditCheck};
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::output::style::print;
use crate::output::{audit, json};
use crate::selection;

pub fn audit(client: &mut Client, args: AuditArgs) -> Result<()> {
    match &args.check {
        Some(AuditCheck::Verify { checkpoint }) => verify(client, checkpoint.as_deref()),
        Some(AuditCheck::Checkpoint) => Ok(print(
            &client.call(async |broker| broker.checkpoint_audit(CheckpointAuditRequest {}).await)?.checkpoint,
        )?),
        None => list(client, args),
    }
}

fn list(client: &mut Client, args: AuditArgs) -> Result<()> {
    let hides_checkpoints = args.kind.is_empty();
    let request = ReadAuditRequest {
        task: args.task.map(|task| task.to_string()).unwrap_or_default(),
        path: args
            .path
            .as_deref()
            .map(selection::host_path)
            .transpose()?
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned(),
        kinds: args.kind,
        since_ms: args.since.unwrap_or(0),
        follow: args.follow,
        ..Default::default()
    };
    let mut stream = client.call(async |broker| broker.read_audit(request).await)?;
    while let Some(response) = client.next(&mut stream)? {
        let lines = String::from_utf8_lossy(&response.lines);
        if args.json {
            json::print_text(&lines)?;
        } else {
            let records = lines.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            print(
                &records
                    .filter(|record| !hides_checkpoints || record["kind"] != "checkpoint")
                    .map(|record| audit::line(&record))
                    .collect::<String>(),
            )?;
        }
    }
    Ok(())
}

fn verify(client: &mut Client, checkpoint: Option<&Path>) -> Result<()> {
    let read = |file| crate::input::read_text("checkpoint", file, 1 << 20);
    let request = VerifyAuditRequest { checkpoint: checkpoint.map(read).transpose()? };
    let response = client.call(async |broker| broker.verify_audit(request).await)?;
    match (response.fault.as_str(), response.last) {
        ("", 0) => Ok(print("The audit record is empty.\n")?),
        ("", last) => Ok(print(&format!("The audit record is intact, from record {} to {last}.\n", response.first))?),
        (fault, _) => Err(Failure::new(format!(
            "the audit record does not verify: {fault}\nKeep a copy of the state folder, and compare it with a backup."
        ))),
    }
}
