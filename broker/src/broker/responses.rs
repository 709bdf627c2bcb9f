//! Carries out what the monitor's rules call for.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use super::Broker;
use crate::error::{Doing, Error, Result};
use crate::fleet::{Action, Order, Target};
use crate::monitor::Alarm;
use crate::monitor::rules::Response;
use crate::time::now_ms;

impl Broker {
    pub(super) fn obey(self: &Arc<Self>, alarms: Receiver<Alarm>) -> Result<()> {
        let broker = Arc::downgrade(self);
        let listen = move || {
            for (alarm, broker) in alarms.into_iter().map_while(|alarm| Some((alarm, broker.upgrade()?.busy()))) {
                // An export is slow, and the next alarm must not wait for it.
                let spawned = std::thread::Builder::new().spawn(move || {
                    broker
                        .carry_out(alarm)
                        .unwrap_or_else(|error| tracing::error!(%error, "a response of the monitor failed"));
                });
                spawned
                    .map(drop)
                    .unwrap_or_else(|error| tracing::error!(%error, "a response of the monitor found no thread"));
            }
        };
        std::thread::Builder::new().name("monitor".into()).spawn(listen).map(drop).doing(|| "start the monitor".into())
    }

    fn carry_out(&self, (response, ids): Alarm) -> Result<()> {
        let (count, target) = (ids.len(), Target::Ids(ids));
        let action = match response {
            Response::Freeze => Action::Freeze,
            Response::Quarantine => Action::Quarantine,
            _ => {
                return self
                    .with_delegates(self.select(&target)?.tasks)
                    .map(|tasks| tasks.iter().for_each(|task| task.wake_sessions()));
            }
        };
        let begun = self.begin(&action, &target, now_ms());
        // The others that were involved may be on any host.
        let told = self
            .fleet
            .iter()
            .filter(|_| count > 1)
            .try_for_each(|fleet| fleet.insist(Order::Act(action.clone(), target.clone())));
        let faults = self.finish(&action, begun?).faults;
        told?;
        if faults.is_empty() { Ok(()) } else { Err(Error::Precondition(faults.join("; "))) }
    }
}
