//! One task, as the monitor knows it. A delegate has its parent's marks too.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use leasefs_schema::Manifest;
use parking_lot::Mutex;

use super::Monitor;
use super::rules::{Response, Rule, Trigger};
use crate::audit::{Entry, Kind};
use crate::database::Origin;
use crate::error::{Error, Result};
use crate::time::now_ms;

/// Marks are a stored format: these three, and labels after their prefix.
const NO_NETWORK: &str = "no-network";
const READ_ONLY: &str = "read-only";
pub const QUARANTINED: &str = "quarantined";
const LABEL: &str = "label ";

const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
/// So many distinct alerts are recorded for a task. Its rules act on later ones all the same.
const MAX_ALERTS: usize = 1000;

pub struct Subject {
    task: Origin,
    pub monitor: Arc<Monitor>,
    parent: Option<Arc<Self>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    agent: String,
    workflow: String,
    has_network: bool,
    marks: BTreeSet<String>,
    /// By rule: when its trigger last came.
    counts: HashMap<usize, VecDeque<Instant>>,
    /// Each rule with what it has fired on.
    alerts: HashSet<(usize, String)>,
    /// Each rule with the ids of the tasks that it has raised an alarm for.
    alarmed: HashSet<(usize, String)>,
    touched: HashSet<PathBuf>,
}

fn window(rule: &Rule) -> Duration {
    rule.within.map_or(DEFAULT_WINDOW, |within| within.0)
}

impl Subject {
    pub fn load(monitor: &Arc<Monitor>, task: Origin, manifest: &Manifest, parent: Option<Arc<Self>>) -> Result<Self> {
        let state = State { marks: monitor.database.marks(&task.id)?.into_iter().collect(), ..State::default() };
        let subject = Self { task, monitor: monitor.clone(), parent, state: state.into() };
        subject.follow(manifest);
        Ok(subject)
    }

    /// Call it before the task gets this manifest's rights.
    pub fn follow(&self, manifest: &Manifest) {
        let mut state = self.state.lock();
        (state.agent, state.workflow) = (manifest.agent.clone(), manifest.workflow.clone());
        state.has_network = manifest.network.is_open();
    }

    fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |subject| subject.parent.as_deref())
    }

    fn has(&self, mark: &str) -> bool {
        self.lineage().any(|subject| subject.state.lock().marks.contains(mark))
    }

    fn marks(&self) -> BTreeSet<String> {
        self.lineage().flat_map(|subject| subject.state.lock().marks.clone()).collect()
    }

    /// It holds even if it cannot be saved.
    fn restrict(&self, mark: &str) -> Result<()> {
        let is_new = self.state.lock().marks.insert(mark.into());
        if is_new { self.monitor.database.add_mark(&self.task.id, mark) } else { Ok(()) }
    }

    pub fn labels(&self) -> Vec<String> {
        self.marks().iter().filter_map(|mark| Some(mark.strip_prefix(LABEL)?.into())).collect()
    }

    pub fn restrictions(&self) -> Vec<String> {
        [NO_NETWORK, READ_ONLY].into_iter().filter(|mark| self.has(mark)).map(Into::into).collect()
    }

    pub fn has_own_restrictions(&self) -> bool {
        [NO_NETWORK, READ_ONLY].into_iter().any(|mark| self.state.lock().marks.contains(mark))
    }

    /// Whether a rule's count has begun, and is still inside its window.
    pub fn is_counting(&self) -> bool {
        self.state.lock().counts.iter().any(|(&index, times)| {
            let rule = &self.monitor.rules[index];
            rule.count.is_some() && times.back().is_some_and(|last| last.elapsed() <= window(rule))
        })
    }

    pub fn is_read_only(&self) -> bool {
        self.has(READ_ONLY)
    }

    pub fn is_quarantined(&self) -> bool {
        self.has(QUARANTINED)
    }

    pub fn quarantine(&self) -> Result<()> {
        self.state.lock().marks.insert(QUARANTINED.into());
        self.monitor.database.add_mark(&self.task.id, QUARANTINED)
    }

    /// Lifts its restrictions, and lets its rules start afresh. Its labels stay, and so does what they forbid.
    pub fn pardon(&self) -> Result<()> {
        let may_connect = self.rule_against_network().is_none();
        let mut state = self.state.lock();
        for mark in may_connect.then_some(NO_NETWORK).into_iter().chain([READ_ONLY]) {
            self.monitor.database.remove_mark(&self.task.id, mark)?;
            state.marks.remove(mark);
        }
        (state.counts, state.alerts, state.alarmed) = Default::default();
        Ok(())
    }

    /// For a task that starts with this one's files.
    pub fn bequeath(&self, heir: &Self, manifest: &Manifest) -> Result<()> {
        for mark in self.marks() {
            heir.restrict(&mark)?;
            if let Some(label) = mark.strip_prefix(LABEL) {
                heir.record(
                    Entry::new(Kind::Label, "inherit").with_detail(format!("{label}, from task {}", self.task.name)),
                )?;
            }
        }
        heir.check_grant(manifest)
    }

    fn rule_against_network(&self) -> Option<String> {
        let rules = self
            .monitor
            .rules
            .iter()
            .filter(|rule| rule.when == Trigger::ReadWithNetwork && rule.then != Response::Record);
        let mut rules = rules.filter_map(|rule| Some((&rule.name, rule.label.as_ref()?)));
        let (rule, label) = rules.find(|(_, label)| self.has(&format!("{LABEL}{label}")))?;
        Some(format!("task {} has read {label}, and the rule {rule} forbids it a network", self.task.name))
    }

    /// Why it may use no network, whatever its manifest says.
    pub fn network_bar(&self) -> Option<String> {
        if self.has(NO_NETWORK) {
            Some("the monitor has taken the task's network".into())
        } else {
            self.rule_against_network()
        }
    }

    pub fn check_grant(&self, manifest: &Manifest) -> Result<()> {
        let reason = self.rule_against_network().filter(|_| manifest.network.is_open() && !self.has(NO_NETWORK));
        let Some(reason) = reason else { return Ok(()) };
        self.record(Entry::new(Kind::Refusal, "grant").because(&reason)).ok();
        Err(Error::Denied(format!("{reason}\nGrant it none, `leasefs withdraw` what it has, or start a new task.")))
    }

    fn record(&self, entry: Entry) -> Result<()> {
        let agent = self.state.lock().agent.clone();
        self.monitor.audit.attest(entry.of(&self.task.name, &agent))
    }

    fn rules_on<'a>(&'a self, label: &'a str) -> impl Iterator<Item = (usize, &'a Rule)> {
        self.monitor.rules.iter().enumerate().filter(move |(_, rule)| rule.label.as_deref() == Some(label))
    }

    fn is_kept_to_a_workflow(&self, label: &str) -> bool {
        self.rules_on(label).any(|(_, rule)| rule.when == Trigger::ReadByTwoWorkflows)
    }

    /// Call it before any byte of a store's file is served. Returns the rule that refuses that.
    pub fn read(&self, path: &Path) -> Result<Option<&str>> {
        let labels = self.monitor.labels_of(path);
        if labels.is_empty() {
            return Ok(None);
        }
        let is_contested =
            labels.keys().any(|label| self.is_kept_to_a_workflow(label)) && !self.state.lock().touched.contains(path);
        // The first such read is the one file operation that waits for etcd.
        let fleet = self.monitor.fleet_for(path).filter(|_| is_contested);
        let _turn = fleet.map(|fleet| fleet.take_turn(&[format!("touching/{}", path.display())])).transpose()?;
        let _touching = (fleet.is_none()).then(|| self.monitor.touching.lock());
        let (workflow, has_network, is_first) = {
            let state = self.state.lock();
            (state.workflow.clone(), state.has_network, !state.touched.contains(path))
        };
        let described = |label: &str, from: &Option<Origin>| {
            from.as_ref().map_or(label.into(), |from| format!("{label}, from task {}", from.name))
        };
        let mut refusal = None;
        for (label, from) in &labels {
            for (index, rule) in self.rules_on(label) {
                let since_ms = rule.within.map_or(0, |within| now_ms().saturating_sub(within.0.as_millis() as u64));
                let others = match rule.when {
                    Trigger::ReadByTwoWorkflows if is_first => self.monitor.touches(path, &workflow, since_ms)?,
                    _ => Vec::new(),
                };
                let is_networked = rule.when == Trigger::ReadWithNetwork && has_network && !self.has(NO_NETWORK);
                if rule.when == Trigger::Read || is_networked || !others.is_empty() {
                    let mut detail = described(label, from);
                    detail.extend(others.iter().map(|other| format!(", touched by task {}", other.name)));
                    self.fire(index, path, &detail, from.iter().chain(&others));
                    refusal = refusal.or((!rule.then.lets_it_happen()).then_some(index));
                }
            }
        }
        if let Some(index) = refusal {
            return Ok(Some(&self.monitor.rules[index].name));
        }
        for (label, from) in labels.iter().filter(|_| is_first) {
            self.record(Entry::new(Kind::Label, "take").at(path, None).with_detail(described(label, from)))?;
            if self.is_kept_to_a_workflow(label) {
                self.monitor.add_touches(&[path.into()], &workflow, &self.task)?;
            }
        }
        for mark in labels.keys().map(|label| format!("{LABEL}{label}")).filter(|mark| !self.has(mark)) {
            self.monitor.database.add_mark(&self.task.id, &mark)?;
            self.state.lock().marks.insert(mark);
        }
        self.state.lock().touched.insert(path.into());
        Ok(None)
    }

    /// Call it before the task's files reach these paths.
    pub fn commit(&self, paths: impl Iterator<Item = PathBuf>) -> Result<()> {
        if !self.monitor.has_labels() {
            return Ok(());
        }
        let (mut paths, workflow): (Vec<_>, _) = (paths.collect(), self.state.lock().workflow.clone());
        for label in self.labels() {
            self.monitor.add_label(&paths, &label, &self.task)?;
            self.monitor.fleet.iter().try_for_each(|fleet| fleet.share_label(&paths, &label, &self.task))?;
            paths
                .iter()
                .try_for_each(|path| self.record(Entry::new(Kind::Label, "give").at(path, None).with_detail(&label)))?;
        }
        paths.retain(|path| self.monitor.labels_of(path).keys().any(|label| self.is_kept_to_a_workflow(label)));
        self.monitor.add_touches(&paths, &workflow, &self.task)
    }

    /// For the triggers that are not reads. Returns the rule that refuses it.
    pub fn observe(&self, trigger: Trigger, what: &Path) -> Option<&str> {
        let mut refusal = None;
        for (index, rule) in self.monitor.rules.iter().enumerate() {
            if rule.when != trigger || rule.matches.as_ref().is_some_and(|matches| !matches.0.is_match(what)) {
                continue;
            }
            let (count, window) = (rule.count.map_or(1, usize::from), window(rule));
            let mut state = self.state.lock();
            let times = state.counts.entry(index).or_default();
            times.push_back(Instant::now());
            while times.len() > count || times.len() > 1 && times[0].elapsed() > window {
                times.pop_front();
            }
            if times.len() == count {
                drop(state);
                self.fire(index, what, "", [].into_iter());
                refusal = refusal.or((!rule.then.lets_it_happen()).then_some(rule.name.as_str()));
            }
        }
        refusal
    }

    fn fire<'a>(&'a self, index: usize, what: &Path, detail: &str, involved: impl Iterator<Item = &'a Origin>) {
        let rule = &self.monitor.rules[index];
        let involved = involved.filter(|_| rule.then == Response::Freeze);
        let ids: Vec<_> = [&self.task].into_iter().chain(involved).map(|task| task.id.clone()).collect();
        let (is_news, is_first) = {
            let mut state = self.state.lock();
            let is_first = ids.iter().filter(|&id| state.alarmed.insert((index, id.clone()))).count() > 0;
            (
                (is_first || state.alerts.len() < MAX_ALERTS)
                    && state.alerts.insert((index, what.display().to_string())),
                is_first,
            )
        };
        let alert = Entry::new(Kind::Alert, rule.then.name()).at(what, None).because(&rule.name).with_detail(detail);
        let recorded = if is_news { self.record(alert) } else { Ok(()) };
        let saved = match rule.then {
            Response::DropNetwork => self.restrict(NO_NETWORK),
            Response::ReadOnly => self.restrict(READ_ONLY),
            Response::Quarantine => self.restrict(QUARANTINED),
            Response::Record | Response::Refuse | Response::Freeze => Ok(()),
        };
        if let Err(error) = saved.and(recorded) {
            tracing::warn!(task = self.task.name, rule = rule.name, %error, "a rule has acted, but that was not saved");
        }
        if is_first {
            // Nobody listens only when the broker is ending every task's access anyway.
            self.monitor.alarms.send((rule.then, ids)).ok();
        }
    }
}
