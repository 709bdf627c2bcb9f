//! What `watch` does.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use leasefs_broker::{StateFolder, now_ms};
use leasefs_proto::v1::target::By;
use leasefs_proto::v1::{
    AnswerRequest, Ask, FreezeRequest, HeldCommit, ListAsksRequest, ListAsksResponse, ReadAuditRequest, RevokeRequest,
    Selection, Target, Task, TaskState, ThawRequest,
};
use ratatui::crossterm::event::KeyCode;
use serde_json::Value;

use super::Screen;
use super::review::Review;
use crate::client::Client;
use crate::failure::Result;

const INTERVAL: Duration = Duration::from_millis(250);
/// A key that comes sooner after the cursor has moved by itself was meant for something else.
const READING_TIME: Duration = Duration::from_millis(500);
const MESSAGE_TIME: Duration = Duration::from_secs(4);
const MAX_REFUSALS: usize = 200;
const EARLIER_REFUSALS_MS: u64 = 10 * 60 * 1000;

pub enum Item {
    Ask(Ask),
    Held(HeldCommit),
    Task(Box<Task>),
}

impl Item {
    fn task(&self) -> &str {
        match self {
            Self::Ask(ask) => &ask.task,
            Self::Held(held) => &held.task,
            Self::Task(task) => &task.name,
        }
    }

    fn identity(&self) -> (String, Vec<u8>) {
        let subject = match self {
            Self::Ask(ask) => ask.path.clone(),
            Self::Held(held) => held.digest.clone().into(),
            Self::Task(_) => Vec::new(),
        };
        (self.task().into(), subject)
    }
}

pub struct Watch<'a> {
    state: &'a StateFolder,
    client: Client,
    /// What waits for a person, then the live tasks.
    pub items: Vec<Item>,
    pub cursor: usize,
    jumped: Option<Instant>,
    pub refusals: VecDeque<Value>,
    audit: ReadAuditRequest,
    pub message: String,
    /// The task that will be revoked on a yes.
    doomed: Option<String>,
}

impl<'a> Watch<'a> {
    pub fn open(state: &'a StateFolder) -> Result<Self> {
        let audit = ReadAuditRequest {
            kinds: vec!["refusal".into(), "alert".into()],
            since_ms: now_ms() - EARLIER_REFUSALS_MS,
            ..Default::default()
        };
        let (items, refusals, message) = Default::default();
        Ok(Self {
            state,
            client: Client::connect(state)?,
            items,
            cursor: 0,
            jumped: None,
            refusals,
            audit,
            message,
            doomed: None,
        })
    }

    pub fn waiting(&self) -> usize {
        self.items.partition_point(|item| !matches!(item, Item::Task(_)))
    }

    fn refresh(&mut self) -> Result<()> {
        let ListAsksResponse { asks, held } =
            self.client.call(async |broker| broker.list_asks(ListAsksRequest {}).await)?;
        let mut tasks = self.client.tasks()?;
        tasks.retain(|task| {
            !matches!(
                task.state(),
                TaskState::Expired | TaskState::Revoked | TaskState::Quarantined | TaskState::Damaged
            )
        });
        tasks.sort_by_key(|task| (!task.mounted, std::cmp::Reverse(task.created_ms)));
        let (before, waited) = (self.items.get(self.cursor).map(Item::identity), self.waiting());
        let tasks = tasks.into_iter().map(|task| Item::Task(task.into()));
        self.items = asks.into_iter().map(Item::Ask).chain(held.into_iter().map(Item::Held)).chain(tasks).collect();
        let same = self.items.iter().position(|item| Some(item.identity()) == before);
        // The first question takes the cursor, so that one key answers it.
        match same.filter(|_| waited > 0 || self.waiting() == 0) {
            Some(position) => self.cursor = position,
            None => (self.cursor, self.jumped) = (0, Some(Instant::now())),
        }

        let asked_ms = now_ms();
        for record in self.client.records(self.audit.clone())? {
            self.audit.after_seq = record["seq"].as_u64().unwrap_or_default();
            self.refusals.extend(record["rule"].is_string().then_some(record));
        }
        self.audit.since_ms = asked_ms - 1000;
        self.refusals.drain(..self.refusals.len().saturating_sub(MAX_REFUSALS));
        Ok(())
    }

    pub fn run(mut self, screen: &mut Screen) -> Result<()> {
        let mut last_key = Instant::now();
        loop {
            if self.refresh().is_err() {
                self.client = Client::connect(self.state)?;
                self.refresh()?;
            }
            screen.0.draw(|frame| self.draw(frame))?;
            let key = screen.key(INTERVAL)?;
            if key.is_some() || (self.doomed.is_none() && last_key.elapsed() > MESSAGE_TIME) {
                self.message.clear();
            }
            let Some(key) = key else { continue };
            last_key = Instant::now();
            match (key, self.doomed.take()) {
                (KeyCode::Char('y'), Some(task)) => {
                    self.message = self.revoke(task).unwrap_or_else(|failure| failure.first_line())
                }
                (_, Some(_)) => {}
                (KeyCode::Char('q') | KeyCode::Esc, _) => return Ok(()),
                (KeyCode::Down, _) => self.cursor = (self.cursor + 1).min(self.items.len().saturating_sub(1)),
                (KeyCode::Up, _) => self.cursor = self.cursor.saturating_sub(1),
                (KeyCode::Char('?' | ' '), _) => {}
                _ if self.is_settling() => self.message = "The list has just changed; press it again.".into(),
                _ => self.message = self.act(key, screen).unwrap_or_else(|failure| failure.first_line()),
            }
        }
    }

    pub fn is_settling(&self) -> bool {
        self.jumped.is_some_and(|when| when.elapsed() < READING_TIME)
    }

    /// Returns what to say.
    fn act(&mut self, key: KeyCode, screen: &mut Screen) -> Result<String> {
        let Some(item) = self.items.get(self.cursor) else { return Ok(String::new()) };
        let task = item.task().to_owned();
        let target = Some(Target { by: Some(By::Task(task.clone())) });
        let (paths, digest) = match (key, item) {
            (KeyCode::Char('y' | 'a' | 'n'), Item::Ask(ask)) => (vec![ask.path.clone()], String::new()),
            (KeyCode::Char('y' | 'n'), Item::Held(held)) => (Vec::new(), held.digest.clone()),
            (KeyCode::Enter, _) => return Ok(Review::open(self.state, &task)?.run(screen)?.unwrap_or_default()),
            (KeyCode::Char('f'), _) => {
                return self
                    .client
                    .call(async |broker| broker.freeze(FreezeRequest { target }).await)
                    .map(|_| format!("Froze task {task}."));
            }
            (KeyCode::Char('t'), _) => {
                return self
                    .client
                    .call(async |broker| broker.thaw(ThawRequest { target }).await)
                    .map(|_| format!("Thawed task {task}."));
            }
            (KeyCode::Char('x'), _) => return Ok(format!("Revoke task {}, for good? [y/N]", self.doomed.insert(task))),
            _ => return Ok(String::new()),
        };
        let (approve, for_task) = (key != KeyCode::Char('n'), key == KeyCode::Char('a'));
        let selection = Some(Selection { task, paths, ..Default::default() });
        self.client.call(async |broker| broker.answer(AnswerRequest { selection, digest, approve, for_task }).await)?;
        Ok(if approve { "Approved." } else { "Denied." }.into())
    }

    fn revoke(&mut self, task: String) -> Result<String> {
        let target = Some(Target { by: Some(By::Task(task.clone())) });
        let unstopped = self.client.call(async |broker| broker.revoke(RevokeRequest { target }).await)?.unstopped;
        Ok(unstopped.first().map_or(format!("Revoked task {task}."), |line| format!("Not all was stopped: {line}")))
    }
}
