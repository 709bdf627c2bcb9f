//! Trusting, retiring and revoking the keys that sign grants offline.

use leasefs_schema::token::{key_id, parse_key_id};

use super::{Broker, task_name};
use crate::audit::{Entry, Kind};
use crate::database::{Key, Trust};
use crate::error::{Error, Result};
use crate::time::now_ms;

impl Broker {
    pub fn key(&self, name: &str) -> Result<Key> {
        let key = self.gate.database.keys()?.into_iter().find(|key| key.name == name);
        key.ok_or_else(|| Error::NotFound(format!("there is no key named {name:?}\n`leasefs key ls` lists the keys.")))
    }

    pub fn trust_key(&self, name: &str, public_key: &str, person: &str) -> Result<()> {
        let (name, not_a_key) = (task_name(name)?, "that is no public key\n`leasefs key new FILE` prints one.");
        let id = key_id(&parse_key_id(public_key).ok_or_else(|| Error::Invalid(not_a_key.into()))?);
        let _trusting = self.trusting_key.lock();
        match self.gate.database.keys()?.iter().find(|key| key.id == id || key.name == name.as_str()) {
            Some(key) if key.id == id && key.name == name.as_str() && key.trust == Trust::Trusted => {
                return self.share_key(key);
            }
            Some(key) => {
                let advice = "A key is trusted once, under one name. Make a new key, and give it a new name.";
                return Err(Error::Precondition(format!(
                    "that key or its name is known already, as {}\n{advice}",
                    key.name
                )));
            }
            None => {}
        }
        let entry = Entry::new(Kind::Grant, "trust key").with_detail(format!("{name} {id} by {person}"));
        self.audit.attest(entry)?;
        let key = Key { name: name.to_string(), id, trust: Trust::Trusted, added_ms: now_ms() };
        self.gate.database.save_key(&key).and_then(|()| self.share_key(&key))
    }

    pub fn share_key(&self, key: &Key) -> Result<()> {
        self.fleet.iter().try_for_each(|fleet| fleet.share_key(key))
    }

    /// On this host.
    pub fn set_trust(&self, key: &Key) -> Result<()> {
        let action = ["trust key", "retire key", "revoke key"][key.trust as usize];
        let kind = if key.trust == Trust::Trusted { Kind::Grant } else { Kind::Revocation };
        // Ending trust must work even where recording it does not.
        self.audit.record(Entry::new(kind, action).with_detail(format!("{} {}", key.name, key.id))).ok();
        self.gate.database.save_key(key)
    }
}
