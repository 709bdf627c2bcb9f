//! State folders that earlier releases wrote. Each sample is an archive of a project, a state folder
//! with uncommitted work, that work's patch, and its token. Tokens name absolute paths, so a sample
//! is unpacked where it was made.

use crate::world::{World, quoted, repository};

#[test]
fn format_1_opens_whole() {
    let sample = repository().join("tests/samples/state-1.tar.gz");
    let script = format!(
        "mkdir -p /tmp/leasefs-sample; mount -t tmpfs none /tmp/leasefs-sample; cd /tmp/leasefs-sample; tar -xzf {}
        export LEASEFS_HOME=$PWD/state HOME=$PWD/home; trap 'leasefs stop' EXIT; cd project
        leasefs ls | grep -E '^gone +revoked'; leasefs audit verify; leasefs diff t | cmp - ../patch
        leasefs show t | grep -c ^commit | grep -x 1
        leasefs run --token-file ../token -- sh -c 'cat ~/note; git log --format=%s' | xargs | grep -x 'note second first'
        leasefs delegate --token-file ../token 2>&1 | grep 'older leasefs'
        leasefs commit t --approve --branch; leasefs commit t --approve; git diff --quiet leasefs/t -- edited; cat d/moved link",
        quoted(&sample.to_string_lossy())
    );
    let ran = World::new().sh(&format!("unshare --mount --propagation slave bash -e -c {}", quoted(&script)));
    std::fs::remove_dir("/tmp/leasefs-sample").unwrap();
    ran.exits(0).says("older leasefs").says("1\n1\n2\n3\n4\n");
}
