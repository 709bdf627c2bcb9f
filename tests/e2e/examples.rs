//! The examples of deployments: run where this machine can, and otherwise checked.

use crate::world::{World, quoted, repository, tool};

fn example(name: &str) -> String {
    quoted(&repository().join("examples").join(name).to_string_lossy())
}

fn in_a_container(runtime: &str, cgroups: &str) {
    let world = World::with_repository("echo 1 | tee a gone");
    let engine = format!(
        "podman --root $WORLD/c --runroot $WORLD/c --tmpdir $WORLD/c --storage-driver vfs --events-backend none --cgroup-manager cgroupfs {runtime}"
    );
    let work = "test ! -e .env; echo 2 >>a; rm gone; git commit -qam inside; git log --format=%s | xargs";
    // crun refuses a machine that has both versions of cgroups mounted.
    let ran = world.sh(&format!(
        "echo SECRET >.env; mkdir $WORLD/image; ln -s usr/{{bin,lib,lib64}} $WORLD/image
        ENGINE=\"{engine}\" unshare --mount sh -c 'umount /sys/fs/cgroup/unified; exec \"$0\" \"$@\"' {} t --cgroups {cgroups} --ulimit nofile=1024 --ulimit nproc=1024 -v /usr:/usr:ro -v ~/.gitconfig:/root/.gitconfig -e HOME=/root --rootfs $WORLD/image sh -ec '{work}'",
        example("container.sh")
    ));
    assert_eq!(ran.ok(), "inside first\n");
    assert_eq!((world.changes(), world.read("a")), ("M a, D gone".into(), "1\n".into()));
}

#[test]
fn podman_runs_a_task() {
    in_a_container("--runtime crun", "disabled");
}

#[test]
fn gvisor_runs_a_task() {
    in_a_container("--runtime runsc --runtime-flag ignore-cgroups --runtime-flag network=none", "no-conmon");
}

#[test]
fn the_unit_and_the_kubernetes_objects_are_valid() {
    let world = World::new();
    world
        .sh(&format!(
            "sed \"s|/usr/bin/|$WORLD/bin/|\" {} >leasefs.service; systemd-analyze verify ./leasefs.service 2>&1 | is ''
            {} --strict {} 2>&1 | grep -c 'INFO.*passed' | is 3",
            example("leasefs.service"),
            tool("python/bin/kubernetes-validate"),
            example("kubernetes.yaml")
        ))
        .ok();
}

/// A stand-in for Firecracker does what a guest's connection and disk come to on the host.
#[test]
fn the_firecracker_script_gives_a_guest_its_token_and_its_socket() {
    let world = World::with_repository("echo 1 >a");
    let stand_in = r#"socket=$(python3 -c "import json; print(json.load(open('$3'))['vsock']['uds_path'])")
        mkdir mnt; leasefs mount --broker unix:${socket}_5000 --token-file token.img mnt &
        until mountpoint -q mnt; do kill -0 $!; sleep .02; done; echo 2 >>mnt/a; kill $!; wait $!"#;
    world
        .sh(&format!(
            "printf '#!/bin/sh -e\\n%s' {} | install /dev/stdin $WORLD/bin/firecracker; mkdir ../vm",
            quoted(stand_in)
        ))
        .ok();
    world.sh(&format!("{} t ../vm; ls ../vm | is mnt", example("firecracker/start.sh"))).ok();
    assert_eq!(world.changes(), "M a");
}
