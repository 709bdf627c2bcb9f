//! Runs the same work on a bucket through leasefs and through `rclone mount`, near and far.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::figures::{Times, geometric_mean};
use crate::servers::{Kind, Server};
use crate::world::{eventually, is_mounted, signal};

const ROWS: [(&str, &str); 4] = [
    ("list 10,000 objects", "find small -type f | sort | cksum"),
    ("read them", "tar -cf - --mtime=@0 --mode=644 --owner=0 --group=0 --sort=name small | cksum"),
    ("read 1 GiB", "cksum large"),
    ("publish 2,000 small files", "cp -r $WORLD/new new-$ROUND; $PUBLISH"),
];

/// A port that reaches the server with this much more time for a round trip.
fn delayed(server: u16, round_trip: Duration) -> u16 {
    let pump = move |mut from: TcpStream, mut to: TcpStream| {
        let (sender, chunks) = std::sync::mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
        to.set_nodelay(true).unwrap();
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 18];
            while let Ok(len @ 1..) = from.read(&mut buffer)
                && sender.send((Instant::now() + round_trip / 2, buffer[..len].to_vec())).is_ok()
            {}
        });
        std::thread::spawn(move || {
            let send = |(due, bytes): (Instant, Vec<u8>)| {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                to.write_all(&bytes)
            };
            chunks.into_iter().try_for_each(send).ok();
            to.shutdown(Shutdown::Both).ok();
        });
    };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let upstream = TcpStream::connect(("127.0.0.1", server)).unwrap();
            pump(client.try_clone().unwrap(), upstream.try_clone().unwrap());
            pump(upstream, client);
        }
    });
    port
}

/// Each row's milliseconds and output, on a fresh mount with an empty cache.
fn round(server: &Server, port: u16, is_leasefs: bool, number: usize) -> Vec<(f64, String)> {
    let world = &server.world;
    world.sh("leasefs stop; rm -rf $WORLD/{state,cache,rc}; mkdir -p $WORLD/mnt; sync -f .").ok();
    // The server should be as warm after a round of several minutes as after a short one.
    world.sh(&format!("{} lsf -R s3:bucket/top", server.rclone(server.port))).ok();
    let (mount, publish) = if is_leasefs {
        server.configure(port, "");
        server.grant("t", "", "write = ['**']");
        ("exec leasefs mount --token-file $WORLD/token $WORLD/mnt".into(), "leasefs commit t >/dev/null")
    } else {
        // Its default is to wait five seconds before an upload, which would only flatter leasefs.
        let options = "--vfs-cache-mode full --vfs-write-back 1ms --cache-dir $WORLD/cache --rc --rc-no-auth --rc-addr unix://$WORLD/rc";
        (format!("exec {} mount s3:bucket/top $WORLD/mnt {options}", server.rclone(port)), "uploaded")
    };
    let mut process = world.command(&format!("{mount} 2>/dev/null")).spawn().unwrap();
    eventually("the mount", || is_mounted(&world.root().join("mnt")));
    let prelude = format!(
        r#"uploaded() {{ until curl -s -X POST --unix-socket $WORLD/rc http://rclone/vfs/stats | grep -c 'uploads.*: 0' | is 2 2>/dev/null; do sleep .05; done; }}
        ROUND={number} PUBLISH='eval {publish}'; cd $WORLD/mnt"#
    );
    let measure = |(_, work): &(&str, &str)| {
        let start = Instant::now();
        let output = world.sh(&format!("{prelude}; {work}")).ok();
        (start.elapsed().as_secs_f64() * 1000.0, output)
    };
    let results = ROWS.iter().map(measure).collect();
    world.sh(&format!("{} check -q $WORLD/new s3:bucket/top/new-{number}", server.rclone(server.port))).ok();
    signal(&process, Signal::TERM);
    process.wait().unwrap();
    results
}

pub fn report(rounds: usize) {
    let server = Server::start(Kind::S3);
    let fill = "mkdir -p small/{1..20} $WORLD/new/{1..20}; head -c 1G /dev/urandom >large
        for folder in {1..20}; do
            head -c 2000K /dev/urandom | split -b 4K - small/$folder/; head -c 400K /dev/urandom | split -b 4K - $WORLD/new/$folder/
        done";
    server.world.sh(&format!("{fill}; {} move . s3:bucket/top --transfers 16", server.rclone(server.port))).ok();

    println!("| Work | added delay | rclone | leasefs | leasefs against rclone |\n|---|--:|--:|--:|--:|");
    let (mut expected, mut number, mut speedups) = (None, 0, Vec::new());
    for delay in [0, 20] {
        let port = if delay == 0 { server.port } else { delayed(server.port, Duration::from_millis(delay)) };
        let mut times: [[Times; 2]; ROWS.len()] = Default::default();
        for column in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
            number += 1;
            let (milliseconds, outputs): (Vec<_>, Vec<_>) =
                round(&server, port, column == 1, number).into_iter().unzip();
            eprintln!("{}: {milliseconds:.0?}", ["rclone", "leasefs"][column]);
            assert_eq!(&outputs, expected.get_or_insert_with(|| outputs.clone()));
            times.iter_mut().zip(milliseconds).for_each(|(row, time)| row[column].add(time));
        }
        for ((name, _), [rclone, leasefs]) in ROWS.iter().zip(times) {
            let speedup = rclone.median() / leasefs.median();
            println!("| {name} | {delay} ms | {rclone} | {leasefs} | {speedup:.1}× |");
            speedups.push(speedup);
        }
    }
    println!("| geometric mean | | | | {:.2}× |", geometric_mean(&speedups));
}
