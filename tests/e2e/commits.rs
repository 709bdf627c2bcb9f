//! From a run to the host's files.

use crate::world::{World, quoted};

/// Every path with its type, mode and content.
const FINGERPRINT: &str =
    "fingerprint() { (cd $1; find . -name .git -prune -o -printf '%p %y %m %l\\n' -type f -exec cksum {} + | sort); }";

fn main_flow(world: &World) {
    world.sh("git init -q; mkdir src; echo foo >src/a.rs; echo old >old.txt; git add .; git commit -qm x; echo SECRET >.env").ok();
    let run = world.sh("leasefs run --name fix -- sh -c 'sed -i s/foo/bar/ src/*.rs; rm old.txt; cat .env'");
    run.exits(1).says(".env: No such file").says("D old.txt").never_says("SECRET");
    world.sh("leasefs diff fix").exits(0).says("-foo\n+bar\n").says("deleted file").never_says(".env");
    world.sh("git status --short | is '?? .env'; leasefs commit fix; git status --short | is $' D old.txt\\n M src/a.rs\\n?? .env'").ok();
    assert_eq!(world.read("src/a.rs"), "bar\n");
}

#[test]
fn the_main_flow_works_for_root() {
    main_flow(&World::new());
}

#[test]
fn the_main_flow_works_for_an_ordinary_user() {
    main_flow(&World::of(Some(40_001)));
}

#[test]
fn on_a_large_tree_commit_and_patch_both_equal_a_plain_copy() {
    let world = World::with_repository("git config gc.auto 0; cp -r /usr/share/go-1.19/. .");
    world.sh("test $(git ls-files | wc -l) -ge 10000; cp -a . $WORLD/plain; cp -a . $WORLD/patched").ok();
    world.inside("find . -type f -exec cat {} + | wc -c; git status --short | is ''").ok();
    assert_eq!(world.sh("leasefs diff t").ok(), "");

    let work = r#"
        sed -i s/return/RETURN/ src/fmt/*.go; echo more >>src/os/file.go; printf 'no newline' >src/os/path.go; : >src/io/io.go
        rm src/sort/sort.go; rm -r src/html; chmod +x src/os/dir.go; chmod -x src/make.bash
        mv src/image src/picture; mv src/net/http/server.go src/picture/; ln -s ../os/file.go src/io/link
        mkdir -p new/deep; seq 9 >'new/deep/a b'; printf 'x\r\ny\rz' >new/$'caf\xe9\t"'; touch new/empty
        head -c 70000 $(command -v git) >new/binary; printf '\0changed' >>src/picture/testdata/video-001.png
        printf '\0' >>src/archive/zip/testdata/test.zip; rm src/archive/tar/testdata/gnu.tar
        rm src/log/log.go; ln -s syslog src/log/log.go; rm src/math/abs.go; mkdir src/math/abs.go; echo x >src/math/abs.go/y
        rm -r src/mime; echo file >src/mime"#;
    world.inside(work).ok();
    world
        .sh(&format!(
            "{FINGERPRINT}; (cd $WORLD/plain; eval {}); git status --short | is ''
            leasefs diff t >$WORLD/patch; leasefs diff t --name-status >$WORLD/names; leasefs commit t
            (cd $WORLD/patched; git apply --whitespace=nowarn $WORLD/patch)
            diff <(fingerprint $WORLD/plain) <(fingerprint .); diff <(fingerprint $WORLD/plain) <(fingerprint $WORLD/patched)
            git add -A; git diff --cached --name-status --no-renames | diff - $WORLD/names; leasefs diff t | is ''",
            quoted(work)
        ))
        .ok();
}

#[test]
fn any_edit_of_a_text_makes_a_patch_that_applies() {
    let world = World::new();
    let mut random = fastrand::Rng::with_seed(1);
    std::fs::create_dir(world.root().join("edited")).unwrap();
    for number in 0..400 {
        for folder in ["project", "edited"] {
            let text: String =
                (0..random.usize(..40)).map(|_| ["a\n", "b\n", "c\n", "\n", "d", "a\n"][random.usize(..6)]).collect();
            std::fs::write(world.root().join(folder).join(number.to_string()), text).unwrap();
        }
    }
    world.sh("tar -C $WORLD/edited -c . | leasefs run --name t -- tar -x; leasefs diff t | git apply --whitespace=nowarn; diff -r . $WORLD/edited").ok();
}

#[test]
fn a_file_written_back_unchanged_is_no_change() {
    let world = World::with_repository("echo a >a; mkdir d; echo b >d/b; head -c 3000000 /dev/urandom >big");
    world
        .inside("sed -i s/x/y/ a; mv d e; mv e d; touch d/b; cp big /tmp; rm big; cp /tmp/big .; echo >gone; rm gone")
        .ok();
    assert_eq!(world.changes(), "");
    world.sh("leasefs commit t").exits(0).says("Nothing to commit");
}

#[test]
fn a_task_commits_in_parts_and_goes_on() {
    let world = World::with_repository("mkdir src; echo 1 >src/a; echo 1 >src/b; echo 1 >c; echo 1 >was-file");
    world.inside("echo 2 | tee src/a src/b; rm c was-file; mkdir -p was-file new/deep; echo 2 | tee was-file/{x,y} new/deep/{x,y}").ok();
    world.sh("leasefs commit t src/a nothing").exits(1).says("no change at nothing");
    world.sh("cd src; leasefs commit t a ../new/deep/x ../was-file/x; cat a b ../c ../new/*/* ../was-file/* | is $'2\\n1\\n1\\n2\\n2'").ok();
    assert_eq!(world.changes(), "D c, A new/deep/y, M src/b, A was-file/y");
    world.inside("echo 3 >>src/a; ls new/deep was-file | xargs | is 'new/deep: x y was-file: x y'").ok();
    world.sh("leasefs commit t -m second; cat src/a | is $'2\\n3'; test ! -e c").ok();
    world.sh("leasefs show t").exits(0).says("second").says("0 of 2000000 files");
}

#[test]
fn a_running_task_can_be_committed_and_sees_no_difference() {
    let world = World::with_repository("echo 1 >a");
    let mut shell = world.shell();
    shell.ask("echo 2 >>a; mkdir d; echo x >d/x; exec 3>>a; before=$(stat -c %i a d/x)");
    shell.ask("python3 -c 'import mmap,time; m=mmap.mmap((f:=open(\"d/x\",\"r+b\")).fileno(),0); m[0:1]=b\"M\"; open(\"/tmp/mapped\",\"w\"); time.sleep(600)' &");
    shell.comes_to_see("ls /tmp/mapped", "/tmp/mapped");
    world.sh("leasefs commit t; cat a d/x | is $'1\\n2\\nM'; echo host >d/y").ok();
    assert_eq!(shell.ask("echo 3 >&3; [ \"$(stat -c %i a d/x)\" = \"$before\" ] && cat a"), "1\n2\n3");
    shell.comes_to_see("cat d/y", "host");
    assert_eq!(world.changes(), "M a");
}

#[test]
fn only_the_reviewed_digest_is_committed() {
    let world = World::new();
    world.inside("echo 1 >a").ok();
    let digest = || {
        serde_json::from_str::<serde_json::Value>(&world.sh("leasefs diff t --json").ok()).unwrap()["digest"]
            .to_string()
    };
    let reviewed = digest();
    world.inside("chmod +x a").ok();
    world.sh(&format!("leasefs commit t --approve --digest {reviewed}")).exits(1).says("do not have that digest");
    world.sh(&format!("test ! -e a; leasefs commit t --digest {}; test -x a", digest())).ok();
}

#[test]
fn a_receipt_verifies_with_the_brokers_public_key() {
    use base64::Engine;
    let world = World::new();
    world.inside("echo 1 >a").ok();
    let answer: serde_json::Value =
        serde_json::from_str(&world.sh("leasefs commit t -m why --json | tee $WORLD/receipt").ok()).unwrap();
    world.sh("leasefs stop; LEASEFS_HOME=$WORLD/elsewhere leasefs verify-receipt $WORLD/receipt --key $LEASEFS_HOME/broker.pub").exits(0).says("why");
    world
        .sh(r#"sed -i 's/"payload": "..../"payload": "AAAA/' $WORLD/receipt; leasefs verify-receipt $WORLD/receipt"#)
        .exits(1)
        .says("no receipt");
    let envelope = &answer["receipt"]["envelope"];
    let decode =
        |value: &serde_json::Value| base64::engine::general_purpose::STANDARD.decode(value.as_str().unwrap()).unwrap();
    let payload = String::from_utf8(decode(&envelope["payload"])).unwrap();
    assert!(payload.contains(answer["digest"].as_str().unwrap()) && payload.contains("why"));
    let key = base64::engine::general_purpose::URL_SAFE_NO_PAD
        .decode(envelope["signatures"][0]["keyid"].as_str().unwrap())
        .unwrap();
    let signature = ed25519_dalek::Signature::from_slice(&decode(&envelope["signatures"][0]["sig"])).unwrap();
    let signed = format!("DSSEv1 28 application/vnd.in-toto+json {} {payload}", payload.len());
    ed25519_dalek::VerifyingKey::try_from(key.as_slice())
        .unwrap()
        .verify_strict(signed.as_bytes(), &signature)
        .unwrap();
}

#[test]
fn only_content_and_the_execute_bit_travel() {
    let world = World::new();
    world.sh("echo 1 | tee private tool moved linked; chmod 640 private; chmod 4750 tool; chmod 600 moved; chown 123:456 private; ln linked $WORLD/outside").ok();
    world.inside("echo 2 | tee private tool linked new; chmod 777 private; chmod 6700 new; mv moved elsewhere; mkfifo pipe; mkdir empty").exits(0).says("pipe");
    world
        .sh("leasefs commit t; stat -c '%a %u:%g' private tool elsewhere new empty | xargs | is '750 123:456 750 0:0 600 0:0 755 0:0 755 0:0'
            test ! -e pipe; is 1 <$WORLD/outside")
        .ok();
}

#[test]
fn ignored_files_are_counted_and_land_only_by_name() {
    let world = World::with_repository(
        "printf 'target\\n*.log\\n' >.gitignore; mkdir src target; touch src/a target/old; echo 1 >kept.log; git add -f kept.log",
    );
    world
        .inside("echo 2 | tee kept.log src/x.log target/{a,b} own.tmp; rm target/old; mkdir only; touch only/y.log; echo '*.tmp' >.gitignore")
        .exits(0)
        .says("left out, ignored by git: target, ")
        .says("(5 files written, 1 deleted)");
    assert_eq!(world.changes(), "M .gitignore, M kept.log");
    world.sh("leasefs commit t . src; ls src target | xargs | is 'src: a target: old'; test ! -e only").ok();
    world.sh("leasefs commit t target src/x.log; ls src target | xargs | is 'src: a x.log target: a b'").ok();
}

#[test]
fn run_can_commit_and_remove_its_task() {
    let world = World::new();
    world.run("--name a --commit --rm", "echo out; echo 1 >a").exits(0).says("Committed");
    assert_eq!(world.run("--name b --commit --rm", "echo out; echo 1 >b; exit 7").exits(7).stdout, "out\n");
    world.run("--name c --commit --rm", "mkdir .husky; echo 1 >.husky/pre-commit").exits(4);
    world.run("--name d --rm", "echo 1 >d").ok();
    world.run("", "true").ok();
    world.sh("ls -A | is a; leasefs ls | cut -d' ' -f1 | xargs | is 'TASK b c'; leasefs discard b; fails 'no task named b' leasefs diff b").ok();
}

#[test]
fn run_removes_no_task_whose_work_was_left_out_and_keeps_none_that_did_nothing() {
    let world = World::new();
    world.sh("echo A=1 >.env; leasefs run --commit -- true; leasefs ls | is ''").ok();
    for script in ["echo B=2 >.env", "git init -q sub; git -C sub commit -qm one --allow-empty"] {
        world.run("--commit --rm", script).exits(0).says("is kept");
    }
}

#[test]
fn a_commit_that_cannot_be_written_changes_nothing() {
    let world = World::of(Some(40_002));
    world.sh("mkdir a z; echo 1 | tee a/f z/f a/gone").ok();
    world.inside("echo 2 | tee a/f a/new z/f; rm a/gone").ok();
    world.sh("chmod 555 z; leasefs commit t").exits(1).says("nothing was changed").says("z/f: Permission denied");
    world.sh("find . -type f | sort | xargs grep . | xargs | is './a/f:1 ./a/gone:1 ./z/f:1'; chmod 755 z; leasefs commit t; is 2 <z/f").ok();
}

#[test]
fn several_mounts_commit_together() {
    let world = World::new();
    world.sh("mkdir $WORLD/{data,out}; echo input >$WORLD/data/in; echo 1 >$WORLD/out/result").ok();
    world.grant("write = ['**']; [[mount]]; name = 'data'; store = '../data'; at = '/data'; read = ['**']; [[mount]]; name = 'out'; store = '../out'; at = '~/out'; write = ['**']");
    world.inside("cp /data/in here; cp /data/in ~/out/result; fails denied touch /data/x; test ! -e ../data").ok();
    assert_eq!(world.changes(), "A here, M out:result");
    world.sh("echo host >$WORLD/out/result; leasefs commit t").exits(3);
    world.sh("test ! -e here; echo 1 >$WORLD/out/result; leasefs commit t out:result; test ! -e here; leasefs commit t; cmp here $WORLD/out/result").ok();
}

#[test]
fn half_of_a_move_is_held() {
    let world =
        World::with_repository("printf 'build\\n/app/local.yml\\n' >.gitignore; mkdir app; touch app/{a,local.yml}");
    world.sh("echo only-copy >notes; echo SECRET >.env").ok();
    for script in ["mkdir build; mv notes build/", "mv notes .env", "mv notes .git/"] {
        world.run("--commit --rm", script).exits(4).says("D notes  held: moved to a path that is left out");
    }
    world
        .run("--commit --rm", "mv app web")
        .exits(4)
        .says("A web/local.yml  held: comes from a path that is ignored or hidden");
    world.inside("mkdir build; mv notes build/; mv app web").ok();
    world.sh("leasefs commit t notes").exits(4).says("moved to a path that is left out");
    world.sh("leasefs commit t web").exits(4).says("comes from a path that is ignored");
    world.sh("leasefs commit t notes build; is only-copy <build/notes").ok();
}

#[test]
fn what_a_task_committed_under_a_secrets_name_stays_its_to_change() {
    let world = World::new();
    for (script, expected) in [("echo 1 >.env.example", "1"), ("echo 2 >.env.example", "2"), ("rm .env.example", "")] {
        world.run("--name t --commit", script).exits(0).says("Committed 1 change");
        world.sh(&format!("find . -type f -exec cat {{}} + | is '{expected}'")).ok();
    }
    world.run("--name t --commit", "echo 3 >.env").ok();
    world.sh("echo SECRET >.env").ok();
    world.run("--name t --commit", "cat .env; echo 4 >.env").exits(0).never_says("SECRET").says("hidden on the host");
    assert_eq!(world.read(".env"), "SECRET\n");
}

#[test]
fn after_a_commit_what_was_only_touched_follows_the_host_again() {
    let world = World::new();
    world.sh("echo 1 | tee a b").ok();
    world.inside("touch a b").ok();
    world.sh("rm a; echo 2 >b; leasefs commit t").ok();
    world.inside("ls | is b; is 2 <b").ok();
}

#[test]
fn a_commit_neither_widens_nor_narrows_who_may_read() {
    let world = World::new();
    world.sh("mkdir -m 700 private; mkdir -m 777 open; mkdir shared; touch private/{f,g} open/f shared/f; setfacl -dm u:123:r shared").ok();
    world.inside("mv private p; mv open o; echo 1 >shared/f").ok();
    world.sh("leasefs commit t p/f; leasefs commit t; stat -c %a p o | xargs | is '700 777'; getfacl -s shared/f | is ''").ok();
}
