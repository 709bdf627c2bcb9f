//! Tasks as lines of text.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytesize::ByteSize;
pub use leasefs_broker::format_ms as timestamp;
use leasefs_proto::v1::{GetTaskResponse, Task, TaskState};
use leasefs_schema::text::escape_text;

use super::style::{self, Stream};

pub fn state(task: &Task) -> &'static str {
    match task.state() {
        TaskState::Active => "active",
        TaskState::Expired => "expired",
        TaskState::CutOff => "cut off",
        TaskState::Lapsed => "lapsed",
        TaskState::Frozen => "frozen",
        TaskState::Revoked => "revoked",
        TaskState::Quarantined => "quarantined",
        TaskState::Damaged => "damaged",
        TaskState::Unspecified => "unknown",
    }
}

/// "5m ago" or "in 23h".
pub fn relative(ms: u64) -> String {
    let rough = |span: Duration| match span.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    };
    match SystemTime::now().duration_since(UNIX_EPOCH + Duration::from_millis(ms)) {
        Ok(past) => format!("{} ago", rough(past)),
        Err(future) => format!("in {}", rough(future.duration())),
    }
}

pub fn one_line(text: &str) -> String {
    escape_text(text.as_bytes()).replace('\n', "\\n").replace('\t', "\\t")
}

pub fn activity(task: &Task) -> &'static str {
    if task.mounted && task.state() == TaskState::Active { "mounted" } else { state(task) }
}

pub fn table(tasks: &[Task]) -> String {
    let row = |task: &Task| {
        let workspace = task.mounts.first().map_or("", |mount| &mount.store);
        [
            task.name.clone(),
            activity(task).into(),
            relative(task.created_ms),
            relative(task.expires_ms),
            one_line(&if task.host.is_empty() { workspace.into() } else { format!("{}:{workspace}", task.host) }),
            one_line(&task.intent),
        ]
    };
    style::table(["TASK", "STATE", "CREATED", "EXPIRES", "WORKSPACE", "INTENT"], tasks.iter().map(row))
}

pub fn details(response: &GetTaskResponse, changes: [(&str, String); 2]) -> String {
    let (task, usage) = (response.task.clone().unwrap_or_default(), response.usage.unwrap_or_default());
    let mut fields = vec![
        ("task", task.name.clone()),
        ("state", activity(&task).into()),
        ("agent", task.agent.clone()),
        ("parent", task.parent.clone()),
        ("issuer", task.issuer.clone()),
        ("workflow", task.workflow.clone()),
        ("intent", task.intent.clone()),
        ("lapses", if task.lapses_ms == 0 { String::new() } else { relative(task.lapses_ms) }),
        ("expires", format!("{} ({})", timestamp(task.expires_ms), relative(task.expires_ms))),
    ];
    for mount in task.mounts.iter().filter(|mount| !mount.implicit) {
        let at = if mount.at == mount.store { String::new() } else { format!(" at {}", mount.at) };
        fields.push(("mount", format!("{}: {}{at}", mount.name, mount.store)));
    }
    let network = task.network.clone().unwrap_or_default();
    fields.extend(network.allow.into_iter().map(|host| ("host", host)));
    fields.extend(network.credentials.into_iter().map(|name| ("lent", name)));
    fields.extend(network.connect.iter().map(|port| ("connect", port.to_string())));
    fields.extend(network.publish.iter().map(|port| ("publish", port.to_string())));
    fields.extend([("labels", task.labels.join(", ")), ("monitor", task.restrictions.join(", "))]);
    let (bytes, max_bytes) = (ByteSize(usage.bytes), ByteSize(usage.max_bytes));
    fields.push(("usage", format!("{bytes} of {max_bytes}, {} of {} files", usage.files, usage.max_files)));
    for receipt in &response.receipts {
        fields.push((
            "commit",
            format!("{} {:.12} {}", timestamp(receipt.committed_ms), receipt.digest, receipt.message),
        ));
    }
    let line = |(name, value): (&str, String)| {
        format!("{} {}\n", Stream::Stdout.paint(style::STRONG, &format!("{name:8}")), one_line(value.trim_end()))
    };
    fields.into_iter().chain(changes).filter(|(_, value)| !value.is_empty()).map(line).collect()
}
