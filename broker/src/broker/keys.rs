//! Trusting, retiring and revoking the keys that sign grants offline.

use leasefs_schema::token::{key_id, parse_key_id};

use super::{Broker, task_name};
use crate::audit::{Entry, Kind};
use crate::database::{Key, Trust};
use crate::error::{Doing, Error, Result};
use crate::time::now_ms;

impl Broker {
    pub fn key(&self, name: &str) -> Result<Key> {
        let key = self.gate.database.keys()?.into_iter().find(|key| key.name == name);
        key.ok_or_else(|| Error::NotFound(format!("there is no key named {name:?}\n`leasefs key ls` lists the keys.")))
    }

    pub fn trust_key(&self, name: &str, public_key: &str, person: &str) -> Result<()> {
        let (name, not_a_key) = (task_name(name)?, "that is no public key\n`leasefs key new FILE` prints one.");
        let id = key_id(&parse_key_id(public_key).ok_or_else(|| Error::Invalid(not_a_key.into()))?);
        let _creating = self.creating.lock();
        match self.gate.database.keys()?.iter().find(|key| key.id == id || key.name == name.as_str()) {
            Some(key) if key.id == id && key.name == name.as_str() && key.trust == Trust::Trusted => return Ok(()),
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
        self.audit.record(entry).doing(|| "write the audit record".into())?;
        self.gate.database.save_key(&Key { name: name.to_string(), id, trust: Trust::Trusted, added_ms: now_ms() })
    }

    pub fn distrust_key(&self, key: Key, trust: Trust) -> Result<()> {
        let action = if trust == Trust::Revoked { "revoke key" } else { "retire key" };
        // Ending trust must work even where recording it does not.
        self.audit.record(Entry::new(Kind::Revocation, action).with_detail(format!("{} {}", key.name, key.id))).ok();
        self.gate.database.save_key(&Key { trust, ..key })
    }
}
