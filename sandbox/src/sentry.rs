//! Answers the system calls that a command's filter passes to init, and reports those that it refuses.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use leasefs_fuse_client::{Line, MountError, Stopped};
use syscall_numbers::Sysno;

use crate::syscalls::{answer_call, receive_call};

pub struct Sentry {
    pub listener: OwnedFd,
    pub errno: i32,
    /// The programs that may start, if the filter passes each start here only to be looked at.
    pub programs: Option<Vec<PathBuf>>,
}

impl Sentry {
    pub fn serve(&self, line: &Line) -> Result<(), MountError> {
        // Its caller may have been killed or interrupted, before this or before the answer.
        let Ok(call) = receive_call(&self.listener) else { return Ok(()) };
        let known = Sysno::new(call.data.nr as usize);
        let (stopped, errno) = match self.programs.as_ref().filter(|_| known == Some(Sysno::execve)) {
            // Landlock decides, since the caller could change the path after this look.
            Some(programs) => (unexpected(call.pid, call.data.args[0], programs).map(Stopped::Program), None),
            None => (
                Some(Stopped::SystemCall(known.map_or(call.data.nr.to_string(), |known| known.name().into()))),
                Some(self.errno),
            ),
        };
        stopped.map_or(Ok(()), |stopped| line.report(stopped, call.pid))?;
        answer_call(&self.listener, call.id, errno).ok();
        Ok(())
    }
}

fn unexpected(pid: u32, address: u64, programs: &[PathBuf]) -> Option<String> {
    let (process, mut bytes) = (Path::new("/proc").join(pid.to_string()), [0; 4096]);
    let len = File::open(process.join("mem")).ok()?.read_at(&mut bytes, address).ok()?;
    let name = OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes[..len]).ok()?.to_bytes());
    let program =
        process.join("cwd").join(name).canonicalize().ok().filter(|_| !name.as_bytes().starts_with(b"/proc/"))?;
    let is_listed = programs.iter().any(|listed| listed.canonicalize().is_ok_and(|listed| program.starts_with(listed)));
    (!is_listed).then(|| program.to_string_lossy().into_owned())
}
