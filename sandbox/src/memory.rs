//! Keeps a sandbox's processes, together, within their memory.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Signal};

use crate::syscalls::share_memory;

const RESIDENT: [&str; 3] = ["RssAnon:", "RssShmem:", "VmSwap:"];

struct Process {
    pid: Pid,
    parent: i32,
    name: String,
    /// The folder of a thread that lives. The first shows no memory once it has exited.
    thread: PathBuf,
    bytes: u64,
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}

fn bytes(text: &str, fields: [&str; 3]) -> Option<u64> {
    fields.into_iter().map(|name| Some(field(text, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)).sum()
}

fn read(path: PathBuf) -> Option<String> {
    fs::read(path).ok().map(String::from_utf8_lossy_owned)
}

/// With what it shares counted in full, which is cheap to ask.
fn process(entry: fs::DirEntry) -> Option<Process> {
    let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?).filter(|pid| !pid.is_init())?;
    fs::read_dir(entry.path().join("task")).ok()?.flatten().find_map(|thread| {
        let status = read(thread.path().join("status"))?;
        let (parent, name) = (field(&status, "PPid:")?.parse().ok()?, field(&status, "Name:")?.into());
        Some(Process { pid, parent, name, thread: thread.path(), bytes: bytes(&status, RESIDENT)? })
    })
}

impl Process {
    fn own_share(&self) -> u64 {
        // Between `vfork` and `exec`, it has its parent's.
        if share_memory(self.pid.as_raw_pid(), self.parent) {
            return 0;
        }
        match fs::read(self.thread.join("smaps_rollup")) {
            Ok(text) => {
                bytes(&String::from_utf8_lossy(&text), ["Pss_Anon:", "Pss_Shmem:", "SwapPss:"]).unwrap_or(self.bytes)
            }
            // It hides its memory, or has just exited or started a program. Only the first still shows as much.
            Err(_) => read(self.thread.join("status")).and_then(|status| bytes(&status, RESIDENT)).unwrap_or(0),
        }
    }
}

/// Kills the largest until the rest fit. Returns the name and the id of each.
pub fn enforce(limit: u64) -> Vec<(String, u32)> {
    let mut processes: Vec<_> = fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(process).collect();
    if processes.iter().map(|process| process.bytes).sum::<u64>() > limit {
        processes.iter_mut().for_each(|process| process.bytes = process.own_share());
    }
    processes.sort_by_key(|process| process.bytes);
    let mut total = 0;
    processes.retain(|process| {
        total += process.bytes;
        total > limit && rustix::process::kill_process(process.pid, Signal::KILL).is_ok()
    });
    processes.into_iter().map(|process| (process.name, process.pid.as_raw_pid() as u32)).collect()
}
