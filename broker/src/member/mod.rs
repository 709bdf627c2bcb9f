//! Keeps a broker in its fleet: one thread applies the others' orders, and one tells them of this broker.

mod follow;
mod publish;

use std::sync::{Arc, Weak};

use crate::broker::Broker;
use crate::error::{Doing, Result};

/// Returns once the broker is in touch, or has tried for a moment.
pub fn join(broker: &Arc<Broker>) -> Result<()> {
    let Some(fleet) = &broker.fleet else { return Ok(()) };
    let (mut follower, mut publisher) = (follow::Follower::default(), publish::Publisher::default());
    let (weak, own) = (Arc::downgrade(broker), fleet.clone());
    start("follower", move || {
        while let Some(pause) = while_running(&weak, |broker| follower.round(broker, &own)) {
            own.orders_bell.wait(pause);
        }
    })?;
    let (weak, own) = (Arc::downgrade(broker), fleet.clone());
    start("publisher", move || {
        while let Some(pause) = while_running(&weak, |broker| publisher.round(broker, &own)) {
            own.roster_bell.wait(pause);
        }
    })?;
    // It also serves when it is not, to show and to revoke what it has.
    fleet.check_is_in_touch().ok();
    Ok(())
}

/// For a broker whose mounts have ended.
pub fn leave(broker: &Broker) {
    if let Some(fleet) = broker.fleet.as_ref().filter(|fleet| !fleet.contact.left().is_zero()) {
        publish::before_leaving(broker, fleet);
        fleet.contact.end();
        fleet.give_up_lease();
    }
}

fn start(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop).doing(|| "join the fleet".into())
}

fn while_running<T>(broker: &Weak<Broker>, round: impl FnOnce(&Arc<Broker>) -> T) -> Option<T> {
    broker
        .upgrade()
        .filter(|broker| broker.fleet.iter().all(|fleet| !fleet.contact.has_ended()))
        .map(|broker| round(&broker))
}
