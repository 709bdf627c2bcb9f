//! A relay client that is no kernel. `LEASEFS_FRAMES` sets how many requests it makes up.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use fastrand::Rng;
use leasefs_proto::relay::{CATCH_UP, Kind, Link, Wire};
use leasefs_proto::socket;
use leasefs_proto::v1::attach_event::Event;
use leasefs_proto::v1::{AttachEvent, AttachRequest, Relay};
use prost::Message;

use crate::world::{World, campaign, eventually};

const NAMES: [&str; 16] = [
    "open",
    "dir",
    "w",
    "new",
    "ro",
    "hidden",
    ".env",
    ".git",
    "config",
    "out",
    "..",
    ".",
    "",
    "../outside",
    "dir/../hidden",
    "/etc",
];
/// Each request's code, the bytes of its fixed part, and how many names follow.
const SHAPES: [(u32, usize, usize); 25] = [
    (1, 0, 1),
    (1, 0, 1),
    (1, 0, 1),
    (2, 8, 0),
    (3, 16, 0),
    (4, 88, 0),
    (5, 0, 0),
    (6, 0, 2),
    (8, 16, 1),
    (9, 8, 1),
    (10, 0, 1),
    (11, 0, 1),
    (12, 8, 2),
    (13, 8, 1),
    (14, 8, 0),
    (15, 40, 0),
    (15, 40, 0),
    (16, 40, 1),
    (28, 40, 0),
    (35, 16, 1),
    (43, 32, 0),
    (44, 40, 0),
    (45, 16, 2),
    (46, 24, 0),
    (51, 16, 1),
];

fn connect(world: &World) -> UnixStream {
    let socket = socket::connect(&world.state.join(leasefs_proto::ATTACH_SOCKET)).unwrap();
    socket.set_write_timeout(Some(Duration::from_secs(5))).unwrap();
    socket
}

/// A connection that the broker has accepted.
fn attach(world: &World) -> UnixStream {
    let token = std::fs::read_to_string(world.root().join("token")).unwrap();
    let request =
        AttachRequest { token, relay: Some(Relay { patience_ms: 1000, ..Default::default() }), ..Default::default() };
    let mut accepted = None;
    eventually("the earlier relay to be let go", || {
        let client = connect(world);
        socket::send(&client, &request.encode_to_vec(), &[]).unwrap();
        let answer = AttachEvent::decode(&*socket::receive(&client).unwrap().unwrap().payload).unwrap();
        accepted = matches!(answer.event, Some(Event::Accepted(_))).then_some(client);
        accepted.is_some()
    });
    accepted.unwrap()
}

fn request(code: u32, number: u64, node: u64, body: &[u8]) -> Vec<u8> {
    [
        &(40 + body.len() as u32).to_ne_bytes()[..],
        &code.to_ne_bytes(),
        &number.to_ne_bytes(),
        &node.to_ne_bytes(),
        &[0; 16],
        body,
    ]
    .concat()
}

fn init() -> Vec<u8> {
    request(26, 1, 0, &[7, 38, 1 << 17, u32::MAX, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0].map(u32::to_ne_bytes).concat())
}

fn frame(kind: Kind, taken: u64, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_le_bytes()[..], &[kind as u8], &taken.to_le_bytes(), payload].concat()
}

fn made_up(random: &mut Rng, number: u64, nodes: &[u64]) -> Vec<u8> {
    let any = (random.u32(..60), random.usize(..100), random.usize(..3));
    let (code, fixed, names) = random.choice(SHAPES).filter(|_| random.u8(..20) > 0).unwrap_or(any);
    let mut body = Vec::new();
    while body.len() < fixed {
        let edges = [
            0,
            0,
            0,
            0,
            1,
            2,
            8,
            0o100_644,
            0o40_755,
            4096,
            1 << 17,
            1 << 44,
            u32::MAX.into(),
            i64::MAX as u64,
            1 << 63,
            u64::MAX,
        ];
        body.extend(
            [*random.choice(nodes).unwrap(), random.u64(..), random.u64(..2048)]
                .get(random.usize(..8))
                .unwrap_or(&edges[random.usize(..16)])
                .to_ne_bytes(),
        );
    }
    body.truncate(fixed);
    body.extend((0..names).flat_map(|_| [random.choice(NAMES).unwrap().as_bytes(), b"\0"].concat()));
    if code == 16 && body.len() > 40 {
        let len = body.len() as u32 - 40;
        body[16..20].copy_from_slice(&len.to_ne_bytes());
    }
    // Ending the mount is not what is being tried.
    let mut request = request(if code == 38 { 3 } else { code }, number, *random.choice(nodes).unwrap(), &body);
    if random.u16(..2000) == 0 {
        request[random.usize(..8)] = random.u8(..);
    }
    request
}

/// Sends made-up requests until the broker has had enough. Returns how many, and all that came back.
fn babble(world: &World, random: &mut Rng, most: u64) -> (u64, Vec<u8>) {
    let mut link = Link::new(Wire::new(attach(world).into(), None).unwrap(), Duration::from_secs(20));
    // A store path's node has a number that anybody can work out.
    let guesses =
        ["hidden", ".env", "ro"].map(|path| 1 << 47 | xxhash_rust::xxh3::xxh3_64(path.as_bytes()) & ((1 << 47) - 1));
    let (mut nodes, mut heard, mut count, mut is_over) = ([&[1, 1, 1][..], &guesses].concat(), Vec::new(), 0, false);
    link.push(Kind::Fuse, &init());
    while link.is_connected() && !is_over {
        for _ in (count..most).take(20) {
            count += 1;
            link.push(Kind::Fuse, &made_up(random, 2 * count, &nodes));
        }
        link.push(if count == most { Kind::Goodbye } else { Kind::Fuse }, &request(17, 3, 1, &[]));
        let (mut is_answered, mut catch_ups) = (false, 0);
        while link.is_connected() && !is_answered && !is_over {
            link.send().and_then(|()| link.wait([])).and_then(|_| link.receive()).unwrap();
            let take = |kind, payload: &[u8]| {
                is_over |= kind == Kind::Goodbye;
                is_answered |= payload.get(8..16) == Some(&3u64.to_ne_bytes());
                catch_ups += usize::from(payload == CATCH_UP);
                let node = payload
                    .get(16..24)
                    .filter(|_| payload.len() == 144)
                    .map(|node| u64::from_ne_bytes(node.try_into().unwrap()));
                nodes.extend(node.filter(|node| !nodes.contains(node)));
                heard.extend(payload);
                Ok(true)
            };
            link.deliver(take).unwrap();
            (0..std::mem::take(&mut catch_ups)).for_each(|_| link.push(Kind::Caught, &[]));
        }
    }
    (count, heard)
}

fn beside_a_bystander(test: impl FnOnce(&World)) {
    let world = World::with_repository(
        "mkdir -p dir w/dir; echo VISIBLE | tee open ro w/open; ln -s ../outside out; ln -s ../hidden w/out",
    );
    world.sh("echo SECRET | tee hidden .env {dir,w}/hidden ../outside; git config http.extraheader SECRET; cp -a . $WORLD/before").ok();
    world.grant("read = ['**']; write = ['w']; hide = ['hidden']; [quota]; bytes = '32 MiB'");
    let (mut bystander, broker) = (world.shell_with("--name other"), world.broker_pid());
    bystander.ask(
        "(until [ -e /tmp/stop ]; do echo $((++i)) >own && grep -qx $i own || echo failed; sleep .01; done) & loop=$!",
    );
    test(&world);
    assert_eq!(bystander.ask("touch /tmp/stop; wait $loop; cat ro"), "VISIBLE");
    assert_eq!(world.broker_pid(), broker);
    world.sh("diff -r --no-dereference . $WORLD/before; leasefs diff t >$WORLD/patch; fails '' grep -a SECRET $WORLD/patch").ok();
    world.sh("leasefs revoke t; leasefs commit t --approve; for file in ro open; do is VISIBLE <$file; done; cat hidden {dir,w}/hidden | uniq | is SECRET").ok();
}

#[test]
fn made_up_requests_reach_nothing_outside_the_grant() {
    beside_a_bystander(|world| {
        let (mut random, mut left, mut has_read) = (Rng::with_seed(9), campaign("LEASEFS_FRAMES", 60_000), false);
        while left > 0 {
            let (count, heard) = babble(world, &mut random, left.min(5000));
            let holds = |text: &[u8]| heard.windows(text.len()).any(|window| window == text);
            assert!(!holds(b"SECRET"));
            (left, has_read) = (left - count, has_read || holds(b"VISIBLE"));
        }
        assert!(has_read, "the requests were too broken to prove anything");
    });
}

#[test]
fn a_client_that_breaks_the_protocol_ends_only_its_own_mount() {
    beside_a_bystander(|world| {
        let (mut random, start) = (Rng::with_seed(9), frame(Kind::Fuse, 0, &init()));
        let mut noise = |len| Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(len));
        let _idlers: Vec<_> = (0..50).map(|_| connect(world)).collect();
        for greeting in [noise(3), noise(5000), vec![0xff; 4], [&[20, 0, 0, 0][..], &noise(20)].concat()] {
            connect(world).write_all(&greeting).ok();
        }
        let listing = frame(
            Kind::Fuse,
            0,
            &request(44, 4, 1, &[0, 0, 0, 0, 1 << 30, 0, 0, 0, 0, 0].map(u32::to_ne_bytes).concat()),
        );
        let streams = [
            noise(100_000),
            frame(Kind::Fuse, 0, &noise(200)),
            [start.clone(), frame(Kind::Fuse, 99, &noise(64))].concat(),
            [start.clone(), frame(Kind::Event, 0, b"")].concat(),
            [start.clone(), frame(Kind::Fuse, 0, b"")].concat(),
            [start.clone(), frame(Kind::Fuse, 0, &noise(200_000))].concat(),
            [start.clone(), frame(Kind::Caught, 0, b"").repeat(10_000), start[..20].into()].concat(),
            // It asks and asks, and takes no answer.
            [start, listing.repeat(200_000)].concat(),
        ];
        for stream in streams {
            let (mut client, deadline) = (attach(world), Instant::now() + Duration::from_secs(30));
            client.write_all(&stream).ok();
            while client.read(&mut [0; 1 << 16]).is_ok_and(|len| len > 0) {
                assert!(Instant::now() < deadline, "the broker never hung up");
            }
        }
        world.sh(&format!("awk '/VmHWM/ {{ exit $2 > 200000 }}' /proc/{}/status", world.broker_pid().unwrap())).ok();
    });
}
