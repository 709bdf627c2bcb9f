//! Three brokers and three etcd members on this machine.

use std::time::Duration;

use rustix::process::Pid;

use crate::figures::{print_rounds, timed};
use crate::hosts::Hosts;
use crate::process::cpu_milliseconds;

const TASKS: usize = 300;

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
    c.sh(&format!("for t in {{1..{TASKS}}}; do leasefs grant --name many$t; done; sleep 2")).ok();
    print_rounds(rounds, |_| vec![("`ls` of 300 tasks on another host, ms", timed(a, "leasefs ls").0)]);
    let etcd = || hosts.members.iter().map(|member| cpu_milliseconds(Pid::from_child(member))).sum::<f64>();
    let (broker, before) = (a.broker_pid().unwrap(), etcd());
    let own = cpu_milliseconds(broker);
    std::thread::sleep(Duration::from_secs(10));
    println!("| CPU time of an idle broker in 10 s, ms | {:.0} |", cpu_milliseconds(broker) - own);
    println!("| and of the three members, ms | {:.0} |", etcd() - before);
    println!("| `revoke --all` of the 300, ms | {:.0} |", timed(a, "leasefs revoke --all").0);
}
