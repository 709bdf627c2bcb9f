//! The paths in which two commits differ.

use std::io;

use leasefs_schema::RelPath;

/// A mode of 0 stands for an absent side.
pub struct Touched {
    pub path: RelPath,
    pub old_mode: u32,
    pub new_mode: u32,
    pub old_id: String,
    pub new_id: String,
}

impl Touched {
    /// The command whose output [`Touched::parse`] reads.
    pub(super) const DIFF_TREE: &[&str] =
        &["diff-tree", "-r", "-z", "--raw", "--no-renames", "--ignore-submodules=none"];

    pub(super) fn parse(output: &[u8]) -> io::Result<Vec<Self>> {
        let parse = |[header, path]: &[&[u8]; 2]| {
            let header: Vec<&str> = str::from_utf8(header).ok()?.trim_start_matches(':').split(' ').collect();
            let [old_mode, new_mode, old_id, new_id, _] = header[..] else { return None };
            let mode = |octal| u32::from_str_radix(octal, 8).ok();
            Some(Self {
                path: RelPath::new(path).ok()?,
                old_mode: mode(old_mode)?,
                new_mode: mode(new_mode)?,
                old_id: old_id.into(),
                new_id: new_id.into(),
            })
        };
        let fields: Vec<&[u8]> = output.split(|&byte| byte == 0).collect();
        fields
            .as_chunks()
            .0
            .iter()
            .map(|pair| parse(pair).ok_or_else(|| io::Error::other("a commit holds an invalid path")))
            .collect()
    }
}
