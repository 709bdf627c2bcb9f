//! Exports what a quarantined task did.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use super::Broker;
use crate::audit::{Entry, Kind, Query};
use crate::error::{Doing, Result};
use crate::gate::{self, Binary};
use crate::task::{Task, Work};
use crate::{disk, snapshots};

impl Broker {
    /// For a task that has been quarantined. Returns the folder.
    pub(super) fn export_evidence(&self, task: &Task) -> Result<PathBuf> {
        let folder = self.state.path().join("quarantine").join(format!("{}-{}", task.name, &task.id[..8]));
        self.record_ending(task, Entry::new(Kind::Revocation, "quarantine").at(&folder, None));
        self.with_work(&task.name, |work| self.export(work, &folder)).map(|()| folder)
    }

    /// The folder appears only when it is whole.
    fn export(&self, work: &mut Work, folder: &Path) -> Result<()> {
        if folder.exists() {
            return Ok(());
        }
        let (draft, writing) = (work.task.folder.join("export"), || format!("write {}", folder.display()));
        disk::if_present(std::fs::remove_dir_all(&draft)).doing(writing)?;
        snapshots::fork(work, Some(&snapshots::take_before(work, "quarantine")?.name), draft.clone())?;
        let changes = gate::review(work, &Default::default())?;
        let write = |name: &str, fill: &mut dyn FnMut(&mut dyn Write) -> io::Result<()>| {
            let mut file = BufWriter::new(disk::private_file().open(draft.join(name))?);
            fill(&mut file).and_then(|()| file.flush())
        };
        let mut query =
            Query { task: work.task.name.to_string(), after_seq: work.grant.row.audit_seq, ..Query::default() };
        let mut export = || -> io::Result<()> {
            write("changes.patch", &mut |file| gate::write_patch(&changes, Binary::Encoded, file))?;
            write("checkpoint", &mut |file| writeln!(file, "{}", self.audit.checkpoint()?))?;
            write("audit.jsonl", &mut |file| {
                self.audit.read(&mut query, |line| file.write_all(&[line, b"\n"].concat()).map(|()| true))
            })?;
            disk::sync_tree(&draft)?;
            folder.parent().map_or(Ok(()), disk::create_private_folder)?;
            disk::rename_durably(&draft, folder)
        };
        export().doing(writing)
    }
}
