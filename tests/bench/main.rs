//! The benchmarks. Arguments: a suite or a source tree of your own, and the number of rounds.

mod bucket;
mod calls;
mod chart;
mod contest;
mod control;
mod figures;
mod fleet;
mod growth;
mod process;
mod proxy;
mod relay;
mod scale;
mod work;

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e"]
mod e2e {
    pub mod guest;
    pub mod hosts;
    pub mod internet;
    pub mod namespaces;
    pub mod servers;
    pub mod tap;
    pub mod world;
}

use e2e::{guest, hosts, internet, namespaces, servers, tap, world};
use std::path::Path;

const USUAL: [&str; 6] = ["trees", "large", "builds", "scale", "commands", "growth"];

fn run(suite: &str, rounds: usize) {
    match suite {
        "all" => USUAL.iter().for_each(|suite| run(suite, rounds)),
        "trees" => work::trees(rounds),
        "large" => work::large(rounds),
        "builds" => work::builds(rounds),
        "scale" => scale::report(rounds),
        "commands" => control::report(&work::go_tree(), rounds),
        "growth" => growth::report(),
        "bucket" => bucket::report(rounds),
        "proxy" => proxy::report(rounds),
        "relay" => relay::report(rounds),
        "fleet" => fleet::report(rounds),
        tree if Path::new(tree).is_dir() => work::own_tree(tree, rounds),
        _ => panic!(
            "{suite} is no absolute path of a folder, and none of all, {}, bucket, proxy, relay, fleet",
            USUAL.join(", ")
        ),
    }
}

fn main() {
    let mut args = std::env::args().skip(1).filter(|arg| arg != "--bench");
    let suite = args.next().unwrap_or("all".into());
    run(&suite, args.next().map_or(5, |rounds| rounds.parse().expect("a number of rounds")));
}
