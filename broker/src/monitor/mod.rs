//! Follows labels from paths to tasks and back, and puts what tasks do to the config's rules.
//!
//! A label is saved before the bytes that carry it are served or committed. A refusal or a
//! restriction holds before the call that caused it returns. Freezing and quarantine need locks that
//! the caller may hold, so an alarm has the broker carry them out.

pub mod rules;
mod subject;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};

use leasefs_schema::TaskName;
use parking_lot::{Mutex, RwLock};

pub use subject::{QUARANTINED, Subject};

use self::rules::{Paths, Response, Rule, Trigger};
use crate::audit::Audit;
use crate::database::{Database, Origin};
use crate::error::Result;
use crate::fleet::Fleet;

/// What to do to the tasks with these ids.
pub type Alarm = (Response, Vec<String>);

/// Each with the task that committed it, unless it is from the config.
type Labels = BTreeMap<String, Option<Origin>>;

pub struct Monitor {
    rules: Vec<Rule>,
    configured: BTreeMap<TaskName, Paths>,
    committed: RwLock<BTreeMap<PathBuf, Labels>>,
    /// Held from asking who has touched a path until the answer has been added to.
    touching: Mutex<()>,
    database: Arc<Database>,
    audit: Arc<Audit>,
    alarms: Sender<Alarm>,
    fleet: Option<Arc<Fleet>>,
}

impl Monitor {
    pub fn open(
        rules: Vec<Rule>,
        configured: BTreeMap<TaskName, Paths>,
        database: Arc<Database>,
        audit: Arc<Audit>,
        fleet: Option<Arc<Fleet>>,
    ) -> Result<(Arc<Self>, Receiver<Alarm>)> {
        let mut committed: BTreeMap<_, Labels> = BTreeMap::new();
        for (path, label, origin) in database.labels()? {
            committed.entry(path).or_default().insert(label, Some(origin));
        }
        let (alarms, received) = std::sync::mpsc::channel();
        let monitor = Self {
            rules,
            configured,
            committed: committed.into(),
            touching: Mutex::default(),
            database,
            audit,
            alarms,
            fleet,
        };
        Ok((monitor.into(), received))
    }

    /// Without labels in the config, none is followed.
    pub fn has_labels(&self) -> bool {
        !self.configured.is_empty()
    }

    pub fn watches(&self, trigger: Trigger) -> bool {
        self.rules.iter().any(|rule| rule.when == trigger)
    }

    /// It changes with the config's labels.
    pub fn fingerprint(&self) -> String {
        self.configured.values().flat_map(|paths| &paths.patterns).map(|pattern| format!(" {pattern:?}")).collect()
    }

    pub fn is_labelled(&self, path: &Path) -> bool {
        self.has_labels() && !self.labels_of(path).is_empty()
    }

    fn labels_of(&self, path: &Path) -> Labels {
        let configured = self.configured.iter().filter(|(_, paths)| paths.matcher.is_match(path));
        let mut labels: Labels = configured.map(|(label, _)| (label.to_string(), None)).collect();
        labels.extend(self.committed.read().get(path).cloned().unwrap_or_default());
        labels
    }

    /// The fleet, if other hosts have this path too.
    fn fleet_for(&self, path: &Path) -> Option<&Fleet> {
        self.fleet.as_deref().filter(|_| Fleet::shares(path))
    }

    fn touches(&self, path: &Path, other_than: &str, since_ms: u64) -> Result<Vec<Origin>> {
        match self.fleet_for(path) {
            Some(fleet) => fleet.touches(path, other_than, since_ms),
            None => self.database.touches(path, other_than, since_ms),
        }
    }

    fn add_touches(&self, paths: &[PathBuf], workflow: &str, by: &Origin) -> Result<()> {
        let (shared, own): (Vec<_>, Vec<_>) = paths.iter().cloned().partition(|path| self.fleet_for(path).is_some());
        self.fleet.iter().try_for_each(|fleet| fleet.add_touches(&shared, workflow, by))?;
        self.database.add_touches(&own, workflow, by)
    }

    /// On this host.
    pub fn add_label(&self, paths: &[PathBuf], label: &str, from: &Origin) -> Result<()> {
        let mut committed = self.committed.write();
        self.database.add_labels(paths, label, from)?;
        paths
            .iter()
            .for_each(|path| drop(committed.entry(path.clone()).or_default().insert(label.into(), Some(from.clone()))));
        Ok(())
    }

    /// What commits have labelled at or under a path: each path, its label and the task.
    pub fn committed_under(&self, above: &Path) -> Vec<(PathBuf, String, String)> {
        let committed = self.committed.read();
        let paths = committed.iter().filter(|(path, _)| path.starts_with(above));
        let lines = paths.flat_map(|(path, labels)| labels.iter().map(move |(label, from)| (path, label, from)));
        lines.filter_map(|(path, label, from)| Some((path.clone(), label.clone(), from.clone()?.name))).collect()
    }

    pub fn clear_under(&self, above: &Path) -> Result<()> {
        let mut committed = self.committed.write();
        self.database.clear_labels(above).map(|()| committed.retain(|path, _| !path.starts_with(above)))
    }
}
