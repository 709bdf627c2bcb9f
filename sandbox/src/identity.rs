//! Who a sandbox's processes are, inside it and on the host.

use std::{fs, io};

use leasefs_fuse_client::Owner;
use rustix::process::{getegid, geteuid};

/// Root's sandbox runs as `nobody` on the host, and as an ordinary user inside.
pub const NOBODY: u32 = 65534;
const FIRST_USER: u32 = 1000;

/// Who the command is, as it sees it.
pub fn inner_user() -> Owner {
    let not_root = |id: u32| if geteuid().is_root() || id == 0 { FIRST_USER } else { id };
    Owner { uid: not_root(geteuid().as_raw()), gid: not_root(getegid().as_raw()) }
}

pub fn write_id_maps(launcher: u32) -> io::Result<()> {
    let write = |name: &str, text: String| fs::write(format!("/proc/{launcher}/{name}"), text);
    let (inner, is_root) = (inner_user(), geteuid().is_root());
    let (uid, gid) = if is_root { (NOBODY, NOBODY) } else { (geteuid().as_raw(), getegid().as_raw()) };
    if !is_root {
        write("setgroups", "deny".into())?;
    }
    let unmappable = |error| match is_root {
        true => {
            io::Error::other(format!("root's sandbox must run as uid {NOBODY}, which this root cannot use ({error})"))
        }
        false => error,
    };
    write("uid_map", format!("{} {uid} 1", inner.uid))
        .and_then(|()| write("gid_map", format!("{} {gid} 1", inner.gid)))
        .map_err(unmappable)
}
