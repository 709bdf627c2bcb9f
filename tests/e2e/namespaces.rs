//! Two network namespaces with a link between them, and certificates for it.

use std::process::{Child, Stdio};

use crate::world::{World, eventually};

/// They count as public, and lead nowhere but to each other.
pub const NEAR: &str = "11.0.0.1";
pub const FAR: &str = "11.0.0.2";

/// A script that makes `ca.pem`, and `server.pem` and `server.key` for these names.
pub fn certify(names: &str) -> String {
    format!(
        r#"make() {{ openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$1 -keyout $1.key -out $1.pem "${{@:2}}" 2>/dev/null; }}
        make ca -addext keyUsage=keyCertSign; make server -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:false -addext subjectAltName={names}"#
    )
}

pub struct Namespaces([Child; 2]);

impl Namespaces {
    /// The world's scripts move into the near one, which `unshare` makes with `options`. The far one runs `program`.
    pub fn around(world: &mut World, options: &str, program: &str) -> Self {
        let holder = |command: String| {
            let holder = world.command(&format!("exec unshare -n {command}")).stderr(Stdio::null()).spawn().unwrap();
            let read = |what: &str| std::fs::read_link(format!("/proc/{}/{what}", holder.id())).unwrap_or_default();
            eventually("a namespace", || {
                read("ns/net") != std::fs::read_link("/proc/self/ns/net").unwrap() && !read("exe").ends_with("unshare")
            });
            holder
        };
        let namespaces = Self([holder(format!("{options} sleep 3600")), holder(program.into())]);
        world.beside = Some(namespaces.0[0].id());
        world
            .sh(&format!(
                "ip link set lo up; ip link add out type veth peer name in netns {}; ip address add {NEAR}/24 dev out; ip link set out up
                {} sh -c 'ip link set lo up; ip address add {FAR}/24 dev in; ip link set in up'",
                namespaces.0[1].id(),
                namespaces.far()
            ))
            .ok();
        namespaces
    }

    /// What to put before a command to run it in the far one.
    pub fn far(&self) -> String {
        format!("nsenter -n -t {}", self.0[1].id())
    }

    pub fn leave(&mut self, world: &mut World) {
        world.sh("leasefs stop");
        world.beside = None;
        for holder in &mut self.0 {
            holder.kill().and_then(|()| holder.wait()).unwrap();
        }
    }
}
