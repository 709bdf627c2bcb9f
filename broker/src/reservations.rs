//! The sole right to some names or paths, for a while.

use std::path::Path;

use parking_lot::{Condvar, Mutex};

/// Whether one is the other, or lies under it.
pub fn overlap(a: impl AsRef<Path>, b: impl AsRef<Path>) -> bool {
    a.as_ref().starts_with(&b) || b.as_ref().starts_with(&a)
}

pub fn any_overlap(a: &[String], b: &[String]) -> bool {
    a.iter().any(|a| b.iter().any(|b| overlap(a, b)))
}

#[derive(Default)]
pub struct Reservations {
    taken: Mutex<Vec<String>>,
    freed: Condvar,
}

pub struct Reservation<'a> {
    among: &'a Reservations,
    pub names: Vec<String>,
}

impl Reservations {
    /// Waits until no other overlaps it.
    pub fn take(&self, names: Vec<String>) -> Reservation<'_> {
        let mut taken = self.taken.lock();
        self.freed.wait_while(&mut taken, |taken| any_overlap(taken, &names));
        taken.extend(names.iter().cloned());
        Reservation { among: self, names }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.among.taken.lock().retain(|name| !self.names.contains(name));
        self.among.freed.notify_all();
    }
}
