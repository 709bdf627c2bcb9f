//! The full-screen interfaces. Whatever comes from a task is escaped before it is drawn.

mod hunks;
mod review;
mod review_view;
mod tree;
mod watch;
mod watch_view;

use std::io::{self, IsTerminal};
use std::time::Duration;

use leasefs_broker::StateFolder;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEventKind, KeyModifiers};
use ratatui::prelude::*;

use crate::failure::{Failure, Result};
use crate::output::style::print;

/// The terminal in raw mode, until it is dropped.
struct Screen(DefaultTerminal);

impl Screen {
    fn open(instead: &str) -> Result<Self> {
        if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            return Err(Failure::new(format!("this command needs a terminal\nWithout one, use {instead}.")));
        }
        // What was typed ahead, or what a task made the terminal send, must press no key here.
        rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush).map_err(io::Error::from)?;
        Ok(Self(ratatui::try_init()?))
    }

    /// `None` after `patience`, or when the screen has to be drawn again. Ctrl-C reads as `q`.
    fn key(&self, patience: Duration) -> Result<Option<KeyCode>> {
        let Some(Event::Key(key)) = event::poll(patience)?.then(event::read).transpose()? else { return Ok(None) };
        Ok(match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            _ if key.kind == KeyEventKind::Release => None,
            (KeyCode::Char('c'), true) => Some(KeyCode::Char('q')),
            (KeyCode::Char('d' | 'f'), true) => Some(KeyCode::PageDown),
            (KeyCode::Char('u' | 'b'), true) => Some(KeyCode::PageUp),
            (_, true) => None,
            (KeyCode::Char('j'), _) => Some(KeyCode::Down),
            (KeyCode::Char('k'), _) => Some(KeyCode::Up),
            (code, _) => Some(code),
        })
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        ratatui::restore();
    }
}

/// The last line: a message, or else each key with what it does.
fn footer(message: &str, keys: &[(&'static str, &'static str)]) -> Line<'static> {
    if !message.is_empty() {
        return Line::from(format!(" {message}")).bold().yellow();
    }
    keys.iter().flat_map(|&(key, action)| [format!(" {key}").bold().cyan(), format!(" {action} ").dim()]).collect()
}

/// Says whether the task is left with nothing to review.
pub fn review(state: &StateFolder, task: &str) -> Result<bool> {
    let review = review::Review::open(state, task)?;
    let outcome = if review.is_empty() {
        Some(format!("Task {task} has no changes."))
    } else {
        review.run(&mut Screen::open(&format!("`leasefs diff {task}`"))?)?
    };
    outcome.iter().try_for_each(|line| print(&format!("{line}\n")))?;
    Ok(outcome.is_some())
}

pub fn watch(state: &StateFolder) -> Result<()> {
    watch::Watch::open(state)?.run(&mut Screen::open("`leasefs ls`, `approve` and `audit --follow`")?)
}
