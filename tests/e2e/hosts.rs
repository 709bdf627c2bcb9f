//! A fleet on loopback: the hosts a, b and c, three etcd members, and a bucket.

use std::process::{Child, Stdio};

use crate::servers::{Kind, Server};
use crate::tap::Tap;
use crate::world::{World, eventually, free_port};

pub struct Hosts {
    pub worlds: [World; 3],
    /// Host c reaches etcd through these.
    pub taps: [Tap; 3],
    pub members: [Child; 3],
    ports: [u16; 3],
    pub server: Server,
}

impl Hosts {
    /// `files` fills the bucket, and `config` is added to each broker's.
    pub fn start(files: &str, config: &str) -> Self {
        Self::with_lease("3s", files, config)
    }

    pub fn with_lease(lease: &str, files: &str, config: &str) -> Self {
        let server = Server::start(Kind::S3);
        let (ports, peers) =
            ([(); 3].map(|()| free_port()), [(); 3].map(|()| format!("http://127.0.0.1:{}", free_port())));
        let members = [0, 1, 2].map(|index| {
            let (client, peer, [x, y, z]) = (format!("http://127.0.0.1:{}", ports[index]), &peers[index], &peers);
            let etcd = format!(
                "cd $WORLD; exec etcd --name {index} --listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer} \
                --initial-advertise-peer-urls {peer} --initial-cluster 0={x},1={y},2={z}"
            );
            server.world.command(&etcd).stderr(Stdio::null()).spawn().unwrap()
        });
        let hosts = Self { worlds: [(); 3].map(|()| World::new()), taps: ports.map(Tap::to), members, ports, server };
        hosts.server.edit(files);
        hosts.leader();
        for (world, host) in hosts.worlds.iter().zip(["a", "b", "c"]) {
            let ports = if host == "c" { hosts.taps.each_ref().map(|tap| tap.port) } else { ports };
            let (etcd, store) =
                (ports.map(|port| format!("http://127.0.0.1:{port}")), hosts.server.table(hosts.server.port));
            world.configure(&format!("{store}[fleet]\netcd = {etcd:?}\nhost = '{host}'\nlease = '{lease}'\n{config}"));
            world.sh("leasefs ls").exits(0).never_says("only this host");
        }
        hosts
    }

    /// `None` while the member does not answer.
    pub fn metric(&self, member: usize, name: &str) -> Option<f64> {
        let ask = format!("curl -sm 1 127.0.0.1:{}/metrics | sed -n 's/^{name} //p'", self.ports[member]);
        self.server.world.sh(&ask).stdout.trim().parse().ok()
    }

    /// Waits until one member leads, and returns its index.
    pub fn leader(&self) -> usize {
        let mut leaders = Vec::new();
        eventually("etcd to have a leader", || {
            leaders = (0..3).filter(|&index| self.metric(index, "etcd_server_is_leader") == Some(1.0)).collect();
            leaders.len() == 1
        });
        leaders[0]
    }

    /// As an operator would, with a client that is not leasefs.
    pub fn delete(&self, key: &str) {
        let request = format!("'{{\"key\": \"'$(printf {key} | base64 -w0)'\"}}'");
        self.server
            .world
            .sh(&format!("curl -s 127.0.0.1:{}/v3/kv/deleterange -d {request} | grep deleted", self.ports[0]))
            .ok();
    }

    /// As a leader does that wakes from a stall.
    pub fn end_leases_early(&self) {
        let api = format!("curl -s 127.0.0.1:{}/v3/lease", self.ports[0]);
        let each = format!(r#"{api}/revoke -d "{{\"ID\": $id}}" | grep revision"#);
        self.server
            .world
            .sh(&format!(r#"ids=$({api}/leases -d {{}} | grep -oP 'ID":"\K\d+'); for id in $ids; do {each}; done"#))
            .ok();
    }

    /// Grants a task all of the bucket.
    #[track_caller]
    pub fn grant(&self, world: &World, task: &str, top: &str) {
        std::fs::write(
            world.root().join("m.toml"),
            format!("version = 1\n{top}\n[[mount]]\nstore = 'remote'\nwrite = ['**']"),
        )
        .unwrap();
        world.sh(&format!("leasefs grant --name {task} --manifest $WORLD/m.toml")).ok();
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.worlds.iter().for_each(|world| drop(world.sh("leasefs stop")));
        for member in &mut self.members {
            member.kill().and_then(|()| member.wait()).unwrap();
        }
    }
}
