//! A world whose mounts are relayed, over TLS, from another network namespace.

use std::ops::Deref;

use crate::namespaces::{NEAR, Namespaces, certify};
use crate::world::World;

pub struct Guest {
    pub world: World,
    pub namespaces: Namespaces,
}

impl Guest {
    pub fn of(mut world: World) -> Self {
        world.sh(&format!("cd $WORLD; {}", certify(&format!("IP:{NEAR}")))).ok();
        let namespaces = Namespaces::around(&mut world, "", "sleep 3600");
        world.configure(&format!(
            "[relay]\nlisten = ['tls:{NEAR}:7443']\ncertificate = '../server.pem'\nkey = '../server.key'"
        ));
        world.relay = Some(format!("{} leasefs mount --broker tls:{NEAR}:7443 --ca $WORLD/ca.pem", namespaces.far()));
        Self { world, namespaces }
    }
}

impl Deref for Guest {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.namespaces.leave(&mut self.world);
    }
}
