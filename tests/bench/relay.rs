//! The relay beside sshfs, on one link between two network namespaces.

use rustix::process::Signal;

use crate::contest::{Contender, ON_ONE_HOST, hold, serve};
use crate::guest::Guest;
use crate::namespaces::NEAR;
use crate::work::{ROWS, go_tree};
use crate::world::{eventually, signal, tool};

const SSHD: &str = "cd $WORLD; for key in host user; do ssh-keygen -qt ed25519 -N '' -f $key; done
    (cat /etc/passwd; echo sshd:x:65534:65534::/:/bin/false) >passwd
    exec unshare -m sh -c \"mount --bind passwd /etc/passwd; mount -t tmpfs none /run; mkdir -m 755 /run/sshd; exec $0 -De -f /dev/null -h $PWD/host \
    -o AuthorizedKeysFile=$PWD/user.pub -o StrictModes=no -o 'Subsystem=sftp internal-sftp' -o ListenAddress=$NEAR\" 2>/dev/null";

pub fn report(rounds: usize) {
    let mut guest = Guest::of(go_tree());
    guest.world.env.extend([("NEAR".into(), NEAR.into()), ("FAR".into(), guest.namespaces.far())]);
    let mut sshd = guest.command(&SSHD.replace("$0", &tool("sshd/usr/sbin/sshd"))).spawn().unwrap();
    eventually("sshd to listen", || guest.sh("ss -ltn | grep :22").code == 0);
    let [disk, ..] = ON_ONE_HOST;
    let sshfs = Contender {
        name: "sshfs",
        is_peer: true,
        mount: |world| {
            // The cipher that the relay uses, which is also ssh's fastest here.
            let ssh = "IdentityFile=$WORLD/user,StrictHostKeyChecking=no,UserKnownHostsFile=/dev/null,Ciphers=aes256-gcm@openssh.com";
            world.sh("cp -a . $WORLD/upper").ok();
            let server = serve(world, &format!("$FAR sshfs -f -o {ssh} root@$NEAR:$WORLD/upper $WORLD/mnt"));
            // Its inode numbers are its own, so git would otherwise read every file again.
            world.sh("cd $WORLD/upper; git config core.checkStat minimal").ok();
            server
        },
    };
    let relay = Contender {
        name: "leasefs",
        is_peer: false,
        mount: |world| {
            world.sh("leasefs grant --name t >$WORLD/token").ok();
            serve(world, &format!("{} --token-file $WORLD/token $WORLD/mnt", world.relay.as_ref().unwrap()))
        },
    };
    hold(&guest, &ROWS, &[disk, sshfs, relay], rounds).print("Work");
    signal(&sshd, Signal::TERM);
    sshd.wait().unwrap();
}
