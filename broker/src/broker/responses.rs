//! Quarantine, and carrying out what the monitor orders.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use super::Broker;
use crate::audit::{Entry, Kind, Query};
use crate::error::{Doing, Error, Result};
use crate::fleet::{self, Action, Target};
use crate::gate::{self, Binary};
use crate::monitor::Order;
use crate::monitor::rules::Response;
use crate::task::{Task, Work};
use crate::{disk, snapshots};

impl Broker {
    pub(super) fn obey(self: &Arc<Self>, orders: Receiver<Order>) -> Result<()> {
        let broker = Arc::downgrade(self);
        let listen = move || {
            for (order, broker) in orders.into_iter().map_while(|order| Some((order, broker.upgrade()?.busy()))) {
                // An export is slow, and the next order must not wait for it.
                let spawned = std::thread::Builder::new().spawn(move || {
                    broker
                        .carry_out(order)
                        .unwrap_or_else(|error| tracing::error!(%error, "an order of the monitor failed"));
                });
                spawned
                    .map(drop)
                    .unwrap_or_else(|error| tracing::error!(%error, "an order of the monitor found no thread"));
            }
        };
        std::thread::Builder::new().name("monitor".into()).spawn(listen).map(drop).doing(|| "start the monitor".into())
    }

    fn carry_out(&self, (response, ids): Order) -> Result<()> {
        let (count, target) = (ids.len(), Target::Ids(ids));
        let action = match response {
            Response::Freeze => Action::Freeze,
            Response::Quarantine => Action::Quarantine,
            _ => {
                return self
                    .with_delegates(self.select(&target)?)
                    .map(|tasks| tasks.iter().for_each(|task| task.wake_sessions()));
            }
        };
        let begun = self.begin(&action, &target)?;
        // The others that were involved may be on any host.
        if let Some(fleet) = self.fleet.clone().filter(|_| count > 1) {
            let order = fleet::Order::Act(action.clone(), target);
            std::thread::Builder::new().spawn(move || fleet.insist(&order)).doing(|| "tell the fleet".into())?;
        }
        let faults = self.finish(&action, begun).faults;
        if faults.is_empty() { Ok(()) } else { Err(Error::Precondition(faults.join("; "))) }
    }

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
