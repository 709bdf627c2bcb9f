//! An audit record as a line of text.

use leasefs_schema::text::quote_path;
use serde_json::Value;

use super::style::{self, Stream};
use super::tasks::{one_line, timestamp};

pub fn line(record: &Value) -> String {
    let text = |key: &str| record[key].as_str().filter(|text| !text.is_empty());
    let kind = text("kind").unwrap_or_default();
    let who = [
        text("task").map(one_line),
        text("agent").map(one_line),
        record["pid"].as_u64().map(|pid| format!("pid {pid}")),
    ];
    let what = [
        text("action").filter(|action| *action != kind).map(one_line),
        text("path").map(|path| quote_path(path.as_bytes())),
        text("to").map(|to| format!("-> {}", quote_path(to.as_bytes()))),
        record["count"].as_u64().map(|count| format!("x{count}")),
        text("detail").map(one_line),
        text("rule").map(|rule| Stream::Stdout.paint(style::FAINT, &format!("({})", one_line(rule)))),
    ];
    let join =
        |parts: &[Option<String>], separator| parts.iter().flatten().cloned().collect::<Vec<_>>().join(separator);
    let colour = if matches!(kind, "refusal" | "alert") { style::BAD } else { style::CHANGED };
    let (time, kind) = (
        timestamp(record["time_ms"].as_u64().unwrap_or(0)),
        Stream::Stdout.paint(colour, &format!("{:10}", one_line(kind))),
    );
    format!("{time} {kind} [{}] {}", join(&who, ", "), join(&what, " ")).trim_end().to_owned() + "\n"
}

/// "modify src/a.rs (no rule grants it)", with paths from `root`.
pub fn refusal(record: &Value, root: &str) -> String {
    let text = |key: &str| record[key].as_str().unwrap_or_default();
    let path = std::path::Path::new(text("path"));
    match path.strip_prefix(root).unwrap_or(path).as_os_str().as_encoded_bytes() {
        b"" => one_line(text("rule")),
        path => format!("{} {} ({})", one_line(text("action")), quote_path(path), one_line(text("rule"))),
    }
}
