//! State folders that earlier releases wrote. Each sample is an archive of a project, a state folder
//! with uncommitted work, that work's patch, and its token. Tokens name absolute paths, so a sample
//! is unpacked where it was made.

use crate::world::{Ran, World, quoted, repository, tool};

fn with_sample(format: u32, script: &str) -> Ran {
    let sample = repository().join(format!("tests/samples/state-{format}.tar.gz"));
    let script = format!(
        "mkdir -p /tmp/leasefs-sample; mount -t tmpfs none /tmp/leasefs-sample; cd /tmp/leasefs-sample; tar -xzf {}
        export LEASEFS_HOME=$PWD/state HOME=$PWD/home; trap 'leasefs stop' EXIT; cd project
        leasefs ls | grep -E '^gone +revoked'; leasefs audit verify; leasefs diff t | cmp - ../patch
        leasefs show t | grep -c ^commit | grep -x 1
        leasefs run --token-file ../token -- sh -c 'cat ~/note; git log --format=%s' | xargs | grep -x 'note second first'
        {script}
        leasefs commit t --approve --branch; leasefs commit t --approve; git diff --quiet leasefs/t -- edited; cat d/moved link",
        quoted(&sample.to_string_lossy())
    );
    let ran = World::new().sh(&format!("unshare --mount --propagation slave bash -e -c {}", quoted(&script)));
    std::fs::remove_dir("/tmp/leasefs-sample").unwrap();
    ran.exits(0).says("1\n1\n2\n3\n4\n")
}

#[test]
fn format_1_opens_whole() {
    with_sample(1, "leasefs delegate --token-file ../token 2>&1 | grep 'older leasefs'");
}

#[test]
fn format_2_opens_whole() {
    let script = "leasefs diff t.sub | grep -x +sub; leasefs diff twin | cmp - ../patch; leasefs key ls | grep ^ci; leasefs labels | grep 'copy.*data'
        leasefs undo reader; test ! -e copy; leasefs rollback t early; leasefs diff t --name-status | grep -vc link; leasefs rollback t late";
    with_sample(2, script);
}

#[test]
fn a_command_that_meets_an_older_broker_says_what_to_do() {
    let world = World::new();
    // It knows one call, and sends no version.
    let older = "import grpc, os, concurrent.futures as futures
server = grpc.server(futures.ThreadPoolExecutor())
calls = {'ListTasks': grpc.unary_unary_rpc_method_handler(lambda request, context: b'')}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler('leasefs.v1.Broker', calls)])
server.add_insecure_port('unix:' + os.environ['LEASEFS_HOME'] + '/control.sock')
server.start()
server.wait_for_termination(60)";
    world
        .sh(&format!(
            "mkdir -m 700 $LEASEFS_HOME; {} -c {} & trap \"kill $!\" EXIT; until [ -S $LEASEFS_HOME/control.sock ]; do sleep .05; done
            leasefs ls 2>&1 | grep -A1 'another version' | grep 'leasefs stop'; fails 'older leasefs' leasefs key ls",
            tool("python/bin/python"),
            quoted(older)
        ))
        .ok();
}
