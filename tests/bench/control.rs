//! How long leasefs's own commands and calls take on the same tree.

use std::time::Instant;

use leasefs_proto::v1::GrantRequest;
use leasefs_proto::v1::broker_client::BrokerClient;

use crate::world::World;

const GRANTS: usize = 2000;
const CACHE_EVERYTHING: &str = "cd $WORLD/mnt; find . -name .git -prune -o -type f -exec cat {} + >/dev/null";

fn milliseconds(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1000.0
}

/// The commands of one task's life, each with its time. That includes starting a shell.
fn round(world: &World, number: usize) -> Vec<(&'static str, f64)> {
    let time = |name, script: &str| {
        let start = Instant::now();
        world.sh(script).ok();
        (name, milliseconds(start))
    };
    let mut times = vec![time("`run -- true`", "leasefs run -- true")];
    world.inside(&format!("for i in {{1..10}}; do echo {number} >new-$i; done")).ok();
    times.push(time("`diff` of 10 files", "leasefs diff t"));
    times.push(time("`commit` of 10 files", "leasefs commit t"));
    let _mounted = world.mount();
    for (name, command) in
        [("`withdraw` of one file, the tree cached", "withdraw t new-1"), ("`revoke`, the tree cached", "revoke t")]
    {
        world.sh(CACHE_EVERYTHING).ok();
        times.push(time(name, &format!("leasefs {command}")));
    }
    world.sh("leasefs discard t").ok();
    times
}

pub fn report(world: &World, rounds: usize) {
    world.sh("rm -rf $LEASEFS_HOME; leasefs ls").ok();
    let all: Vec<_> = (0..rounds).map(|number| round(world, number)).collect();
    println!("\n| Command | Time |\n|---|--:|");
    for (index, (name, _)) in all[0].iter().enumerate() {
        let mut times: Vec<f64> = all.iter().map(|round| round[index].1).collect();
        times.sort_by(f64::total_cmp);
        println!("| {name} | {:.0} ({:.0}-{:.0}) |", times[rounds / 2], times[0], times[rounds - 1]);
    }

    let mut times = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (mut broker, mut times) = (BrokerClient::new(world.orchestrator().await), Vec::new());
        for _ in 0..GRANTS {
            let start = Instant::now();
            broker
                .grant(GrantRequest { directory: world.project.display().to_string(), ..Default::default() })
                .await
                .unwrap();
            times.push(milliseconds(start));
        }
        times
    });
    times.sort_by(f64::total_cmp);
    let rate = GRANTS as f64 * 1000.0 / times.iter().sum::<f64>();
    println!(
        "| `Grant` over gRPC, {GRANTS} in turn | {:.1}; 99th percentile {:.1}; {rate:.0} a second |",
        times[GRANTS / 2],
        times[GRANTS * 99 / 100]
    );
}
