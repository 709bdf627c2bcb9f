//! A world whose host is alone in a network namespace, with one server in another that has every name.

use std::process::{Child, Stdio};

use crate::world::{World, eventually, quoted, repository};

const NAMES: &str = "site.test other.test pypi.org files.pythonhosted.org registry.npmjs.org index.crates.io static.crates.io \
    api.anthropic.com api.openai.com generativelanguage.googleapis.com example.com";
/// It counts as public, and leads nowhere but to the test's own server.
pub const SERVER: &str = "11.0.0.2";

/// `$WORLD/net` has the server's `www` and its `log`.
pub struct Internet {
    pub world: World,
    holders: Vec<Child>,
}

impl Internet {
    pub fn new() -> Self {
        let mut world = World::new();
        let names: Vec<_> = NAMES.split(' ').map(|name| format!("DNS:{name}")).collect();
        world.sh(&format!(r#"mkdir -p $WORLD/net/www; cd $WORLD/net; echo hello >www/hello; touch log
            make() {{ openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$1 -keyout $1.key -out $1.pem "${{@:2}}" 2>/dev/null; }}
            make ca -addext keyUsage=keyCertSign; make server -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName={}
            printf '%s\n' '127.0.0.1 localhost near.test' '11.0.0.1 own.test' '{SERVER} uncertified.test {NAMES}' >hosts; touch resolv.conf"#, names.join(","))).ok();
        let stand_in = quoted(&repository().join("tests/e2e/internet.py").to_string_lossy());
        let holder = |script: &str| {
            let holder = world.command(script).stderr(Stdio::null()).spawn().unwrap();
            let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
            eventually("a namespace", || namespace(&holder.id().to_string()) != namespace("self"));
            holder
        };
        let holders = vec![
            holder("exec unshare -n -m sleep 600"),
            holder(&format!("cd $WORLD/net; exec unshare -n python3 {stand_in}")),
        ];
        let (host, far) = (holders[0].id(), holders[1].id());
        eventually("the host's namespace", || {
            std::fs::read_to_string(format!("/proc/{host}/comm")).unwrap() == "sleep\n"
        });
        world.beside = Some(host);
        world.env.push(("SSL_CERT_FILE".into(), world.root().join("net/ca.pem").display().to_string()));
        world.sh(&format!("for file in hosts resolv.conf; do mount --bind $WORLD/net/$file /etc/$file; done
            ip link set lo up; ip link add out type veth peer name in netns {far}; ip address add 11.0.0.1/24 dev out; ip link set out up
            nsenter -n -t {far} sh -c 'ip link set lo up; ip address add {SERVER}/24 dev in; ip link set in up'")).ok();
        eventually("the server", || world.sh("curl -sf -m 1 https://site.test/hello && : >$WORLD/net/log").code == 0);
        Self { world, holders }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.world.root().join("net/log")).unwrap()
    }
}

impl Drop for Internet {
    fn drop(&mut self) {
        self.world.sh("leasefs stop");
        self.world.beside = None;
        for holder in &mut self.holders {
            holder.kill().and_then(|()| holder.wait()).unwrap();
        }
    }
}
