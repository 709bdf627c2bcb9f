//! A world whose host is alone in a network namespace, with one server in another that has every name.

use crate::namespaces::{FAR, NEAR, Namespaces, certify};
use crate::world::{World, eventually, quoted, repository};

const NAMES: &str = "site.test other.test pypi.org files.pythonhosted.org registry.npmjs.org index.crates.io static.crates.io \
    api.anthropic.com api.openai.com generativelanguage.googleapis.com example.com";

/// `$WORLD/net` has the server's `www` and its `log`.
pub struct Internet {
    pub world: World,
    namespaces: Namespaces,
}

impl Internet {
    pub fn new() -> Self {
        let mut world = World::new();
        let names: Vec<_> = NAMES.split(' ').map(|name| format!("DNS:{name}")).collect();
        world.sh(&format!("mkdir -p $WORLD/net/www; cd $WORLD/net; echo hello >www/hello; touch log; {}
            printf '%s\\n' '127.0.0.1 localhost near.test' '{NEAR} own.test' '{FAR} uncertified.test {NAMES}' >hosts; touch resolv.conf", certify(&names.join(",")))).ok();
        let stand_in = quoted(&repository().join("tests/e2e/internet.py").to_string_lossy());
        let namespaces = Namespaces::around(&mut world, "-m", &format!("env -C $WORLD/net python3 {stand_in}"));
        world.env.push(("SSL_CERT_FILE".into(), world.root().join("net/ca.pem").display().to_string()));
        world.sh("for file in hosts resolv.conf; do mount --bind $WORLD/net/$file /etc/$file; done").ok();
        eventually("the server", || world.sh("curl -sf -m 1 https://site.test/hello && : >$WORLD/net/log").code == 0);
        Self { world, namespaces }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.world.root().join("net/log")).unwrap()
    }
}

impl Drop for Internet {
    fn drop(&mut self) {
        self.namespaces.leave(&mut self.world);
    }
}
