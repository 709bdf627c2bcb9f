//! Fetches from one local TLS server: from the host, through a tunnel, and with a credential added.

use crate::figures::Times;
use crate::internet::Internet;

const ROWS: [(&str, &str); 3] = [
    ("download 1 GiB", "curl -sSf https://site.test/large | wc -c | is 1073741824"),
    ("1,000 requests on one connection", "curl -sSf 'https://site.test/hello?[1-1000]' | wc -l | is 1000"),
    ("200 connections", "curl -sSf -H 'Connection: close' 'https://site.test/hello?[1-200]' | wc -l | is 200"),
];
const WAYS: [Option<&str>; 3] =
    [None, Some("--allow-host site.test"), Some("--allow-host site.test --credential site")];

pub fn report(rounds: usize) {
    let internet = Internet::new();
    let world = &internet.world;
    world.configure("[credentials.site]\nhosts = ['site.test']\nvalue = 'Bearer MADE-UP-0123456789'");
    world.sh("head -c 1G /dev/urandom >$WORLD/net/www/large").ok();
    println!("| Work | from the host | tunnel | with a credential |\n|---|--:|--:|--:|");
    for (name, work) in ROWS {
        let script = format!("start=$(date +%s%3N); {work}; echo $(($(date +%s%3N) - start))");
        let mut times: [Times; 3] = Default::default();
        for column in (0..rounds).flat_map(|_| 0..WAYS.len()) {
            let ran = WAYS[column].map_or_else(|| world.sh(&script), |options| world.run(options, &script));
            times[column].add(ran.ok().trim().parse().unwrap());
        }
        println!("| {name} | {} |", times.map(|times| times.to_string()).join(" | "));
    }
}
