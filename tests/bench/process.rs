//! What a process has used.

use rustix::process::Pid;

pub fn cpu_milliseconds(pid: Pid) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat.rsplit(')').next().unwrap().split(' ').skip(12).take(4);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap() * 10.0).sum()
}

/// `field` is `VmRSS` for the present, and `VmHWM` for the peak.
pub fn mebibytes(pid: Pid, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}
