//! What a relay's peer sends.
#![no_main]

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use leasefs_proto::relay::{Kind, Link, Wire};

/// The frames that a link gives out when the bytes come in pieces of this size.
fn delivered(bytes: &[u8], piece: usize) -> Option<Vec<(Kind, Vec<u8>)>> {
    let ((mut peer, own), mut frames) = (UnixStream::pair().unwrap(), Vec::new());
    let mut link = Link::new(Wire::new(own.into(), None).unwrap(), Duration::from_secs(60));
    (0..3).for_each(|_| link.push(Kind::Fuse, b"sent"));
    for piece in bytes.chunks(piece) {
        peer.write_all(piece).unwrap();
        link.receive().and_then(|()| link.send()).ok()?;
        let take = |kind, payload: &[u8]| {
            leasefs_broker::fuzzing::is_well_formed(payload);
            frames.push((kind, payload.to_vec()));
            Ok(true)
        };
        link.deliver(take).unwrap();
    }
    assert_eq!(link.taken(), frames.len() as u64);
    Some(frames)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| assert_eq!(delivered(bytes, 11), delivered(bytes, 4096)));
