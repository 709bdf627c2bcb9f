//! Which brokers belong to the fleet, and how far each has come in its orders.

use leasefs_proto::etcd::Pair;
use serde::{Deserialize, Serialize};

use super::etcd::MAX_STEPS;
use super::{Fleet, decode, encode, last_part};
use crate::disk::random_hex;
use crate::error::{Error, Result};

/// A broker that is away for more orders than this is removed, so that they need not be kept.
const MAX_MISSED_ORDERS: usize = 10_000;

#[derive(Serialize, Deserialize)]
pub(super) struct Member {
    pub host: String,
    id: String,
    applied: i64,
}

pub struct Membership {
    /// If this has changed, the broker has missed orders. It is random, since an emptied etcd repeats its revisions.
    pub id: String,
    pub(super) applied: i64,
    modified: i64,
}

/// A broker that has just joined has nothing older to apply.
fn membership(member: &Pair) -> Result<Membership> {
    let Member { id, applied, .. } = decode(member)?;
    Ok(Membership { id, applied: applied.max(member.created), modified: member.modified })
}

impl Fleet {
    fn write_member(&self, if_modified: i64, id: String, applied: i64) -> Result<Membership> {
        let (key, member) = (format!("members/{}", self.id), Member { host: self.host.clone(), id, applied });
        let found = self.etcd.run_if(&key, if_modified, vec![self.etcd.put(&key, encode(&member), 0)])?;
        membership(&found.ok_or_else(|| Error::Fleet("this broker was just removed from it".into()))?)
    }

    /// Joins if need be. As a write, it also fails on an etcd that is too full to take an order.
    pub fn membership(&self) -> Result<Membership> {
        self.write_member(0, random_hex(), 0)
    }

    pub fn note_applied(&self, membership: &Membership, applied: i64) -> Result<()> {
        self.write_member(membership.modified, membership.id.clone(), applied).map(drop)
    }

    /// Deletes the orders that all had applied at the last call, by when their answers were read.
    /// Returns how far all have come now.
    pub fn sweep_orders(&self, applied_before: i64) -> Result<i64> {
        let members = self.etcd.list("members/")?;
        let applied = members.iter().map(|member| Ok(membership(member)?.applied)).collect::<Result<Vec<_>>>()?;
        // An etcd that was emptied since the last call counts its revisions anew.
        let least = applied.iter().copied().min().unwrap_or(0);
        let (done, open): (Vec<_>, Vec<_>) =
            self.etcd.list("orders/")?.into_iter().partition(|order| order.created <= applied_before.min(least));
        for orders in done.chunks(MAX_STEPS / 2) {
            let keys =
                orders.iter().flat_map(|order| [order.key.clone(), format!("answers/{}/", last_part(order)).into()]);
            self.etcd.run(keys.map(|key| self.etcd.delete(key)).collect())?;
        }
        let standing = self.standing()?;
        for (member, applied) in members.into_iter().zip(applied) {
            if !standing.contains_key(&last_part(&member))
                && open.iter().filter(|order| order.created > applied).count() > MAX_MISSED_ORDERS
            {
                self.etcd.run_if(
                    &String::from_utf8_lossy(&member.key),
                    member.modified,
                    vec![self.etcd.delete(&member.key)],
                )?;
            }
        }
        Ok(least)
    }
}
