//! A command's system-call filters. They stack, and the strictest answer counts.

mod built_in;
mod oci;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use syscall_numbers::Sysno;

use crate::syscalls::install_filter;

/// By number. A call with no rules matches whatever its arguments are.
type Calls = BTreeMap<i64, Vec<SeccompRule>>;

struct Filter {
    calls: Calls,
    matched: SeccompAction,
    otherwise: SeccompAction,
}

/// `None` for a call that this architecture lacks.
fn number(name: &str) -> Option<i64> {
    name.parse::<Sysno>().ok().map(|call| call.id().into())
}

fn unconditional<'a>(names: impl IntoIterator<Item = &'a str>) -> Calls {
    names.into_iter().filter_map(|name| Some((number(name)?, Vec::new()))).collect()
}

impl Filter {
    fn errno(&self) -> Option<u32> {
        [&self.matched, &self.otherwise]
            .into_iter()
            .find_map(|action| if let SeccompAction::Errno(errno) = action { Some(*errno) } else { None })
    }

    fn compile(self) -> io::Result<BpfProgram> {
        let compile = || {
            SeccompFilter::new(self.calls, self.otherwise, self.matched, std::env::consts::ARCH.try_into()?)?.try_into()
        };
        compile().map_err(|error: seccompiler::BackendError| io::Error::other(error))
    }
}

pub fn check_profile(text: &str) -> io::Result<()> {
    oci::filters(text)?.into_iter().try_for_each(|filter| filter.compile().map(drop))
}

/// The first filter's refusals go to a listener, which `hand_over` gets with the error to give.
/// With `watches_programs`, so does each start of a program.
pub fn confine(
    profile: Option<&str>,
    watches_programs: bool,
    hand_over: impl FnOnce(OwnedFd, i32) -> io::Result<()>,
) -> io::Result<()> {
    let filters = |watches_programs| profile.map_or_else(|| built_in::filters(watches_programs), oci::filters);
    let mut rest = filters(watches_programs)?.into_iter().peekable();
    if let Some(errno) = rest.peek().and_then(Filter::errno)
        && let Some(first) = rest.next()
    {
        let mut program = first.compile()?;
        // The library has no such action.
        let refusals = program
            .iter_mut()
            .filter(|step| u32::from(step.code) == libc::BPF_RET && step.k == libc::SECCOMP_RET_ERRNO | errno);
        refusals.for_each(|step| step.k = libc::SECCOMP_RET_USER_NOTIF);
        match install_filter(&program, true) {
            // A container's own filter has the one listener, so refusals go unreported.
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => rest = filters(false)?.into_iter().peekable(),
            listener => listener?.map_or(Ok(()), |listener| hand_over(listener, errno as i32))?,
        }
    }
    rest.try_for_each(|filter| install_filter(&filter.compile()?, false).map(drop))
}
