//! Landlock, behind the mounts: what they would let through by mistake still cannot be written.

use std::io;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};

use crate::messages::Spec;
use crate::root::{DEVICES, TEMPORARY_FOLDERS};
use crate::syscalls::landlock_version;

/// The kernel starts one of these for each dynamically linked program.
const LOADERS: [&str; 4] = [
    "/lib64/ld-linux-x86-64.so.2",
    "/lib/ld-linux-aarch64.so.1",
    "/lib/ld-musl-x86_64.so.1",
    "/lib/ld-musl-aarch64.so.1",
];

/// Its first version refuses every move between folders.
pub fn has_landlock() -> bool {
    landlock_version() >= 2
}

pub fn raise(spec: &Spec) -> io::Result<()> {
    let programs = spec.limits.programs.as_ref();
    if !has_landlock() {
        let needed =
            || io::Error::other("`programs` needs Landlock, from Linux 5.19 on; turn that on, or remove the key");
        return programs.map_or(Ok(()), |_| Err(needed()));
    }
    let writing = AccessFs::from_write(ABI::V2) | AccessFs::ResolveUnix;
    let folders = TEMPORARY_FOLDERS.into_iter().chain(["/dev", "/proc"]).map(Path::new);
    let folders = folders.chain(spec.mounts.iter().map(|mount| mount.at.as_path())).map(|folder| (folder, writing));
    // A stream from the host, such as /dev/null, is the same file on another mount.
    let devices = DEVICES.into_iter().map(|device| (Path::new(device), AccessFs::WriteFile.into()));
    let starting = programs.map_or(BitFlags::empty(), |_| AccessFs::Execute.into());
    let programs =
        programs.into_iter().flat_map(|programs| programs.iter().map(PathBuf::as_path).chain(LOADERS.map(Path::new)));
    let restrict = || -> Result<_, RulesetError> {
        let mut ruleset =
            Ruleset::default().handle_access(writing | starting)?.scope(Scope::from_all(ABI::V6))?.create()?;
        for (path, rights) in folders.chain(devices).chain(programs.map(|program| (program, starting))) {
            if let Ok(opened) = PathFd::new(path) {
                ruleset = ruleset.add_rule(PathBeneath::new(opened, rights))?;
            }
        }
        ruleset.restrict_self()
    };
    restrict().map(drop).map_err(io::Error::other)
}
