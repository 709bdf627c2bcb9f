//! Three brokers and three etcd members on this machine.

use std::time::Duration;

use rustix::process::Pid;

use crate::figures::{print_rounds, timed};
use crate::hosts::Hosts;
use crate::process::cpu_milliseconds;

const TASKS: usize = 10_000;

pub fn report(rounds: usize) {
    let hosts = Hosts::with_lease("10s", "seq 1000 | split -l1", "");
    let [a, b, c] = &hosts.worlds;
    println!("\n| Measure | Figure |\n|---|--:|");
    print_rounds(rounds, |number| {
        hosts.grant(b, "t", "");
        let _mounted = b.mount();
        b.sh(&format!("cd $WORLD/mnt; cat * >/dev/null; echo {number} >new")).ok();
        let (commit, revoke) = (timed(b, "leasefs commit t").0, timed(a, "leasefs revoke t").0);
        b.sh("leasefs discard t").ok();
        vec![
            ("`grant`, ms", timed(c, &format!("leasefs grant --name t{number}")).0),
            ("`commit` of one file to the bucket, ms", commit),
            ("`revoke` on another host, until its 1,000 cached files are dropped, ms", revoke),
        ]
    });
    let stored = || hosts.metric(0, "etcd_mvcc_db_total_size_in_use_in_bytes").unwrap();
    let before = stored();
    for (world, host) in [(b, "b"), (c, "c")] {
        world.sh(&format!("seq {} | xargs -P4 -I@ leasefs grant --name {host}@ >/dev/null; sleep 2", TASKS / 2)).ok();
    }
    println!(
        "| etcd's data for each of 10,000 tasks, with its history, bytes | {:.0} |",
        (stored() - before) / TASKS as f64
    );
    print_rounds(rounds, |_| {
        let (time, list) = timed(a, "leasefs ls");
        assert!(list.lines().count() > TASKS);
        vec![("`ls` of them on a third host, ms", time)]
    });
    let etcd = || hosts.members.iter().map(|member| cpu_milliseconds(Pid::from_child(member))).sum::<f64>();
    let (broker, before) = (a.broker_pid().unwrap(), etcd());
    let own = cpu_milliseconds(broker);
    std::thread::sleep(Duration::from_secs(10));
    println!("| CPU time of an idle broker in 10 s, ms | {:.0} |", cpu_milliseconds(broker) - own);
    println!("| and of the three members, ms | {:.0} |", etcd() - before);
    println!("| `revoke --all` of the 10,000, ms | {:.0} |", timed(a, "leasefs revoke --all").0);
}
