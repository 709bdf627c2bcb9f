//! The Debian package, installed by dpkg into a throwaway layer over this machine.

use crate::world::{World, quoted, repository};

#[test]
fn the_package_does_the_main_job_for_an_ordinary_user() {
    let world = World::new();
    let as_user = "set -e; cd; command -v leasefs; git init -q project; cd project; echo 1 | tee a .env >/dev/null; trap 'leasefs stop' EXIT
        leasefs run --name t -- sh -c 'echo 2 >a; ls -A | xargs'; cat a; leasefs commit t >/dev/null; cat a; leasefs doctor >/dev/null";
    let script = format!(
        "cd $WORLD; package=$({}/packaging/deb . bin/leasefs); mount -t tmpfs none dev
        for folder in usr etc var; do mkdir dev/$folder{{,.work}}; mount -t overlay overlay -o lowerdir=/$folder,upperdir=dev/$folder,workdir=dev/$folder.work /$folder; done
        mkdir -p /etc/apparmor.d/abi; touch /etc/apparmor.d/abi/4.0; dpkg --no-triggers --force-depends -i $package >/dev/null; grep -q userns /etc/apparmor.d/leasefs
        zgrep -q '.TH leasefs-commit' <(dpkg --fsys-tarfile $package | tar -xO ./usr/share/man/man1/leasefs-commit.1.gz)
        bash -c '. /usr/share/bash-completion/completions/leasefs; complete -p leasefs' >/dev/null
        mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse; chown -R 40009 home
        setpriv --reuid 40009 --regid 40009 --clear-groups env -i HOME=$HOME PATH=/usr/bin:/bin:/usr/local/bin bash -c {}
        dpkg --no-triggers -r leasefs >/dev/null; test ! -L /etc/apparmor.d/leasefs -a ! -e /usr/bin/leasefs",
        quoted(&repository().to_string_lossy()),
        quoted(as_user)
    );
    assert_eq!(
        world.sh(&format!("unshare --mount bash -e -c {}", quoted(&script))).ok(),
        "/usr/bin/leasefs\n.git a\n1\n2\n"
    );
}
