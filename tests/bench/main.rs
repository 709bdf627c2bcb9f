//! The benchmarks. Arguments: a suite or a source tree of your own, and the number of rounds.

mod bucket;
mod chart;
mod contest;
mod control;
mod figures;
mod growth;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/internet.rs"]
mod internet;
mod process;
mod proxy;
mod scale;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/servers.rs"]
mod servers;
mod work;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../e2e/world.rs"]
mod world;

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
        tree if Path::new(tree).is_dir() => work::own_tree(tree, rounds),
        _ => panic!("{suite} is no absolute path of a folder, and none of all, {}, bucket, proxy", USUAL.join(", ")),
    }
}

fn main() {
    let mut args = std::env::args().skip(1).filter(|arg| arg != "--bench");
    let suite = args.next().unwrap_or("all".into());
    run(&suite, args.next().map_or(5, |rounds| rounds.parse().expect("a number of rounds")));
}
