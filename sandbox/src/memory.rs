//! Keeps a sandbox's processes, together, within their memory.

use std::fs;

use rustix::process::{Pid, Signal};

struct Process {
    pid: Pid,
    name: String,
    bytes: u64,
}

fn process(entry: fs::DirEntry) -> Option<Process> {
    let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?).filter(|pid| !pid.is_init())?;
    // A process whose first thread has exited shows its memory only through the others.
    fs::read_dir(entry.path().join("task")).ok()?.flatten().find_map(|thread| {
        let status = String::from_utf8_lossy(&fs::read(thread.path().join("status")).ok()?).into_owned();
        let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let kib =
            ["RssAnon:", "RssShmem:", "VmSwap:"].map(|name| field(name)?.strip_suffix(" kB")?.parse::<u64>().ok());
        Some(Process { pid, name: field("Name:")?.into(), bytes: kib.into_iter().sum::<Option<u64>>()? << 10 })
    })
}

/// Kills the largest until the rest fit. Returns the name and the id of each.
pub fn enforce(limit: u64) -> Vec<(String, u32)> {
    let mut processes: Vec<_> = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(process).collect();
    processes.sort_by_key(|process| process.bytes);
    let mut total = 0;
    processes.retain(|process| {
        total += process.bytes;
        total > limit && rustix::process::kill_process(process.pid, Signal::KILL).is_ok()
    });
    processes.into_iter().map(|process| (process.name, process.pid.as_raw_pid() as u32)).collect()
}
