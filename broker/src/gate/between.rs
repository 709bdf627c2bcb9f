//! What a task has changed from one snapshot to another, or to now.

use std::collections::BTreeSet;
use std::sync::Arc;

use leasefs_schema::RelPath;

use super::Selection;
use super::change_set::{Bytes, Change, ChangeSet, MountChanges, Side};
use super::compare::side_on_host;
use super::review::Reviewed;
use crate::error::Result;
use crate::task::Work;

/// Where one of the two has no change, it has what the store has now.
pub fn changes_between(work: &mut Work, from: &str, to: Option<&str>, selection: &Selection) -> Result<ChangeSet> {
    let freeze = |reviewed: Reviewed| reviewed.freeze(&mut reviewed.lock(), selection);
    let earlier = freeze(Reviewed::of_snapshot(work, from)?)?;
    let later = freeze(match to {
        Some(to) => Reviewed::of_snapshot(work, to)?,
        None => Reviewed::of(work)?,
    })?;
    Ok(ChangeSet { mounts: earlier.mounts.iter().zip(&later.mounts).map(between).collect(), ..ChangeSet::default() })
}

fn between((earlier, later): (&MountChanges, &MountChanges)) -> MountChanges {
    let reader = Arc::new(earlier.reader.clone());
    let in_snapshot = |side: Side| match side.bytes {
        Bytes::Overlay(content) => Side { bytes: Bytes::Snapshot(reader.clone(), content), ..side },
        _ => side,
    };
    let change = |path: &RelPath| {
        let (before, after) = (earlier.change(path), later.change(path));
        let side = |own: Option<&Change>, other: Option<&Change>| match own {
            Some(own) => own.new.clone(),
            None => other?.on_host.map(|entry| side_on_host(&*later.store, path, entry)),
        };
        let (old, new) = (side(before, after).map(&in_snapshot), side(after, before));
        let identity = |side: &Option<Side>| side.as_ref().map(|side| (side.mode, side.hash));
        let implied = before.into_iter().chain(after).all(|change| change.implied);
        (identity(&old) != identity(&new)).then(|| Change { implied, ..Change::new(path.clone(), old, new) })
    };
    let paths: BTreeSet<_> = earlier.changes.iter().chain(&later.changes).map(|change| &change.path).collect();
    let mut found = MountChanges::new(later.label.clone(), later.reader.clone(), later.store.clone());
    found.changes = paths.into_iter().filter_map(change).collect();
    found
}
