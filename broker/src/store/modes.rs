//! Modes, as git writes them.

use super::{Kind, is_executable};

pub const FOLDER_MODE: u32 = 0o040000;
pub const SYMLINK_MODE: u32 = 0o120000;
pub const EXECUTABLE_MODE: u32 = 0o100755;
const FILE_MODE: u32 = 0o100644;

/// All that travels of a mode.
pub fn git_mode(kind: Kind, permissions: u16) -> u32 {
    match kind {
        Kind::Folder => FOLDER_MODE,
        Kind::Symlink => SYMLINK_MODE,
        _ if is_executable(permissions) => EXECUTABLE_MODE,
        _ => FILE_MODE,
    }
}
