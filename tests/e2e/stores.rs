//! What every store must do, and what is particular to buckets and repositories.

use crate::mishaps::{Mishap, Spoiler};
use crate::servers::{Kind, SECRET, Server, USER};
use crate::world::World;

pub const TREE: &str = "find . -name .git -prune -o -type f -print0 | sort -z | xargs -0r cksum";

fn conforms(kind: Kind) {
    let server = Server::start(kind);
    let world = &server.world;
    server.edit(r#"mkdir -p d/deep gone to-file; seq 9 | tee f d/a d/deep/b gone/c to-file/d to-folder moved hidden.db ' é+&%20#?<"' >/dev/null
        : >empty; seq 2000000 >large; echo '*.log' >.gitignore"#);
    let before = server.look(&format!("rm hidden.db; {TREE}"));
    server.grant("t", "", "write = ['**']; hide = ['*.db']");
    assert_eq!(world.inside(TREE).ok().trim_end(), before);

    // Every kind of change, under a running mount.
    let mut shell = world.shell();
    let said = shell.ask(r#"sed -i s/1/one/ f; rm -r gone to-file to-folder; echo 1 >to-file; mkdir -p to-folder new/deep; echo 1 >to-folder/x; mv moved d/
        mv d e; echo 'echo ran' >new/deep/run; chmod +x new/deep/run; seq 3000000 >larger; echo 1 >>large; : >'new/a b+c=%'; echo 1 >x.log"#);
    let expected = shell.ask(&format!("{TREE} | grep -v x.log"));
    assert_eq!((said.as_str(), server.look(&format!("rm hidden.db; {TREE}"))), ("", before));
    world.sh("leasefs diff t >$WORLD/patch").ok();
    assert_eq!(server.look(&format!("git apply $WORLD/patch; rm hidden.db; {TREE}")), expected);
    world.sh("leasefs commit t f; leasefs commit t; leasefs diff t | is ''").ok();
    assert_eq!(server.look(&format!("rm hidden.db; {TREE}")), expected);
    assert_eq!(shell.ask(&format!("{TREE} | grep -v x.log")), expected);
    world.sh("leasefs stop").ok();
    server.grant("fresh", "", "write = ['**']");
    world
        .run(
            "--name fresh",
            "ls -R >/dev/null; mv new newer; newer/deep/run | is ran; test ! -x f; cmp larger <(seq 3000000)",
        )
        .ok();

    // Of two tasks that race on one path, one commits and the other keeps its work.
    for task in ["a", "b"] {
        server.grant(task, "", "write = ['**']");
        world.run(&format!("--name {task}"), &format!("echo {task} | tee race only-{task}")).ok();
    }
    let codes = world
        .sh("for t in a b; do (leasefs commit $t >/dev/null 2>&1 && echo 0 $t || echo $? $t) & done | sort | xargs")
        .ok();
    let (winner, loser) = (&codes[2..3], &codes[6..7]);
    assert_eq!(
        (&codes[..1], &codes[4..5], server.look("cat race only-* | xargs")),
        ("0", "3", format!("{winner} {winner}"))
    );
    world.run(&format!("--name {loser}"), &format!("is {loser} <race")).ok();

    // Another writer's edit is never overwritten, and can be merged.
    server.grant("m", "", "write = ['**']");
    world.run("--name m", "sed -i s/9/task/ f; echo 1 >other").ok();
    server.edit("sed -i s/2/outside/ f; echo 1 >unrelated");
    world.sh("leasefs commit m").exits(3).says("M f  conflict");
    world.sh("leasefs merge m; leasefs commit m; leasefs run --name m -- cat unrelated").ok();
    assert_eq!(server.look("cat f other unrelated | xargs"), "one outside 3 4 5 6 7 8 task 1 1");
}

#[test]
fn a_folder_conforms() {
    conforms(Kind::Folder);
}

#[test]
fn a_bucket_conforms() {
    conforms(Kind::S3);
}

#[test]
fn a_repository_conforms() {
    conforms(Kind::Git);
}

#[test]
fn a_credential_shows_nowhere() {
    for kind in [Kind::S3, Kind::Git] {
        let server = Server::start(kind);
        let (world, spoiler) = (&server.world, Spoiler::to(server.port));
        server.edit("echo 1 >f");
        server.configure(spoiler.port, "");
        let leaky = format!("export LEASEFS_LOG=trace AWS_SECRET_ACCESS_KEY={SECRET}; leasefs ls");
        world.sh(&leaky).ok();
        server.grant("t", "", "write = ['**']");
        let search = "cat f; env; cat /proc/[0-9]*/{environ,cmdline,mountinfo} $LEASEFS_RIGHTS; grep -rsa PLANTED-SECRE[T] . ~ /tmp /run /etc; echo 2 >f";
        let mut said = world.sh(&format!("{leaky}; leasefs run --name t --commit -- bash -c '{search}' 2>&1; leasefs run --name t -- touch g 2>&1")).ok();
        spoiler.plan(|_, _| Mishap::Status(403));
        said += &world.sh("! leasefs commit t 2>&1; ! leasefs store test remote 2>&1").exits(0).says("403").stdout;
        spoiler.heal();
        said += &world.sh("leasefs store ls; leasefs store ls --json; leasefs show t --json; leasefs audit --json; cut -d. -f2 $WORLD/token | basenc -d --base64url || :
            leasefs stop; cd $LEASEFS_HOME; find . -type f ! -name config.toml -exec cat {} +; sed -i '$ s/^/password = = /; s/^\\(secret\\|pass\\)/x \\1/' config.toml; ! leasefs ls 2>&1").exits(0).says("config.toml:").stdout;
        assert!(!said.contains(SECRET), "{kind:?}");
    }
}

#[test]
fn stores_are_added_listed_and_tested_with_credentials_from_the_usual_places() {
    let server = Server::start(Kind::S3);
    let (world, endpoint) = (&server.world, format!("--endpoint http://127.0.0.1:{}", server.port));
    server.edit("touch a b");
    world.configure("# kept");
    world.sh(&format!("echo {SECRET} | leasefs store add keyed s3://bucket/top {endpoint} --user {USER}; leasefs store test keyed | grep '2 names'
        leasefs store add found s3://bucket {endpoint}; fails 'has no credentials' leasefs store test found
        mkdir ~/.aws; printf '[work]\\r\\naws_access_key_id = {USER}\\r\\naws_secret_access_key={SECRET}\\r\\n' >~/.aws/credentials
        leasefs store add profiled s3://bucket {endpoint} --profile work; leasefs store test profiled
        leasefs stop; AWS_ACCESS_KEY_ID={USER} AWS_SECRET_ACCESS_KEY={SECRET} leasefs store test found
        echo wrong | leasefs store add wrong s3://bucket {endpoint} --user {USER}; fails 'check the store' leasefs store test wrong
        leasefs store add missing s3://no-bucket {endpoint}; fails NoSuchBucket leasefs store test missing
        leasefs store add public s3://bucket {endpoint} --anonymous; fails 403 leasefs store test public
        fails already leasefs store add found s3://other; fails 'loopback only' leasefs store add x s3://b --endpoint http://example.invalid
        fails 'cannot hold a user' leasefs store add x git+https://u:p@example.invalid/a; fails 'must start' leasefs store add x https://example.invalid
        leasefs store ls | wc -l | is 7; head -1 $LEASEFS_HOME/config.toml | is '# kept'; stat -c %a $LEASEFS_HOME/config.toml | is 600")).ok();
    for (mount, reason) in [
        ("store = 'keyed'\nprefix = '../other'", "m.toml:4:10: a prefix cannot hold `..`"),
        ("store = 'keyed'\nbranch = 'main'", "only for a repository"),
        ("store = '.'\nprefix = 'a'", "only for a bucket"),
        ("store = 'keyd'", "nor has the broker's config a store keyd"),
        ("store = 's3://bucket'", "not its URL"),
    ] {
        std::fs::write(world.project.join("m.toml"), format!("version = 1\n[[mount]]\n{mount}")).unwrap();
        world.sh("leasefs check m.toml").exits(1).says(reason);
    }
}

#[test]
fn a_bucket_is_listed_lazily_and_its_cache_is_bounded_and_keeps_to_the_rules() {
    let server = Server::start(Kind::S3);
    let (world, spoiler) = (&server.world, Spoiler::to(server.port));
    server.edit("mkdir -p in/many in/other; (cd in; touch many/{1000..3200}; seq 20 | split -l1 - other/; echo SECRET | tee other/{hidden,asked} .env ../out; head -c 100M /dev/urandom >big; cksum big >sum)");
    server.configure(spoiler.port, "");
    world.sh("sed -i '1i cache_bytes = \"64 MiB\"' $LEASEFS_HOME/config.toml").ok();
    server.grant("t", "", "prefix = './in/'; read = ['**']; hide = ['hidden']; ask = ['asked']");
    world.inside("test -e many/3200 -a ! -e many/9 -a ! -e .env -a ! -e ../out; head -c 1 big >/dev/null").ok();
    let requests = spoiler.heal();
    assert!(requests.len() < 16 && !requests.iter().any(|line| line.contains("other")), "{requests:#?}");
    world.inside("ls many | wc -l | is 2201; cat other/a? | wc -l | is 20; cksum big | cmp - sum").ok();
    assert!(!spoiler.heal().iter().any(|line| line.contains("/hidden") || line.contains("/asked")));
    world.sh("test $(du -sm $LEASEFS_HOME/cache | cut -f1) -le 65").ok();

    server.grant("all", "", "prefix = 'in'; read = ['**']");
    world.run("--name all", "cat other/hidden").ok();
    spoiler.heal();
    server.grant("second", "", "prefix = 'in'; read = ['**']");
    world.run("--name second", "is SECRET <other/hidden").ok();
    assert!(!spoiler.heal().iter().any(|line| line.contains("/hidden")));
    world.inside("test ! -e other/hidden").ok();
}

#[test]
fn keys_that_are_no_paths_and_names_that_are_no_keys_are_reported() {
    let server = Server::start(Kind::S3);
    let world = &server.world;
    let put = |key: &str| {
        format!(
            "curl -sf --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' -u {USER}:{SECRET} -X PUT -d '' http://127.0.0.1:{}/bucket/top/{key}\n",
            server.port
        )
    };
    world.sh(&["ok", "bad%01name", "marked/"].map(put).concat()).ok();
    server.grant("t", "", "write = ['**']");
    world
        .inside(r"ls | xargs | is 'marked ok'; rmdir marked; mkdir empty; touch fine $'tab\t' $'\xff'; ln -s ok link")
        .exits(0)
        .says(r#""top/bad\001name" in s3://bucket/top is not shown"#);
    world.sh("leasefs commit t").exits(3).says("must be UTF-8").says("control characters").says("no symlinks");
    world.sh("leasefs commit t fine empty marked; fails 'cannot be undone' leasefs undo t").ok();
    server.grant("fresh", "", "read = ['**']");
    world.run("--name fresh", "ls -F | xargs | is 'empty/ fine ok'").ok();
}

/// No server at hand takes these keys, so a stand-in lists them.
#[test]
fn keys_that_would_lead_out_of_the_tree_are_never_followed() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let world = World::new();
    world.configure(&format!(
        "[stores.odd]\nurl = 's3://bucket'\nendpoint = 'http://{}'\nanonymous = true",
        listener.local_addr().unwrap()
    ));
    std::thread::spawn(move || {
        use std::io::{BufRead, Write};
        let object = |key| {
            format!(
                "<Contents><Key>{key}</Key><Size>0</Size><ETag>1</ETag><LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
            )
        };
        let folder = |key| format!("<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>");
        let body = format!(
            "<ListBucketResult><IsTruncated>false</IsTruncated>{}{}</ListBucketResult>",
            ["..", "a"].map(object).concat(),
            ["../", "/", "a/"].map(folder).concat()
        );
        for mut client in listener.incoming().flatten() {
            std::io::BufReader::new(&client).lines().find(|line| line.as_ref().is_ok_and(String::is_empty));
            write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len()).ok();
        }
    });
    std::fs::write(world.root().join("m.toml"), "version = 1\n[[mount]]\nstore = 'odd'\nread = ['**']").unwrap();
    let ran = world.run("--name t --manifest $WORLD/m.toml", "ls -AF | is a/").exits(0);
    ran.says("the key .. in")
        .says("the key ../ in")
        .says("the key / in")
        .says("the key a in s3://bucket is not shown: a folder has the same name");
}

#[test]
fn a_repository_stays_pinned_and_takes_one_commit_on_its_branch() {
    let server = Server::start(Kind::Git);
    let world = &server.world;
    server.edit("echo 1 | tee f .env; ln -s f link");
    server.grant("t", "agent = 'bot'\nintent = \"Fix\\nLeasefs-Task: forged\"", "write = ['**']");
    world.inside("cat link .env; echo 2 >f; mkdir empty; ln -s link again").exits(0).says("git holds no empty folders");
    server.edit("echo 1 >theirs");
    world.sh("leasefs stop; leasefs run --name t -- test ! -e theirs").ok();
    let digest = world.sh("leasefs commit t -m 'The fix' --json | grep -m1 -o '[0-9a-f]\\{64\\}'").ok();
    let message = format!(
        "The fix\n\nLeasefs-Agent: bot\nLeasefs-Task: t\nLeasefs-Intent: Fix Leasefs-Task: forged\nLeasefs-Digest: {digest}\n3\n2\n1"
    );
    assert_eq!(
        server.look("git fsck --strict; git log -1 --format=%B; git rev-list --count HEAD; cat again theirs"),
        message
    );
    world.inside("test -e theirs -a -d empty").ok();

    let first = server.look("git rev-list --max-parents=0 HEAD");
    for (task, keys, outcome) in
        [("old", format!("ref = '{first}'\nbranch = 'agent/x'"), 0), ("nowhere", "ref = 'main'".into(), 1)]
    {
        std::fs::write(
            world.root().join("m.toml"),
            format!("version = 1\n[[mount]]\nstore = 'remote'\n{keys}\nwrite = ['**']"),
        )
        .unwrap();
        world.run(&format!("--name {task} --manifest $WORLD/m.toml"), "echo 3 >f").ok();
        world.sh(&format!("leasefs commit {task}")).exits(outcome);
    }
    assert_eq!(server.look("git show origin/agent/x:f main:f; git rev-list --count origin/agent/x"), "3\n2\n2");
    world.sh("echo \"branch = 'agent/x'\" | sed 's/^/\\n/' >>$WORLD/m.toml; fails 'is not at main' leasefs run --manifest $WORLD/m.toml -- true
        echo 'ref: refs/heads/none' >$WORLD/www/app.git/HEAD; fails 'name one in `ref`' leasefs store test remote").ok();
}

#[test]
fn a_local_or_empty_repository_and_an_ephemeral_store_work() {
    let world = World::new();
    world.sh("git init -q --bare ../app.git; leasefs store add app git+file://$WORLD/app.git").ok();
    let manifest = "version = 1\n[[mount]]\nstore = 'app'\nbranch = 'main'\nwrite = ['**']\n[[mount]]\nname = 'here'\nwrite = ['**']\n[[mount]]\nname = 'tmp'\nstore = 'ephemeral'\nscratch = ['**']";
    std::fs::write(world.root().join("m.toml"), manifest).unwrap();
    world.run("--name t --manifest $WORLD/m.toml --commit", "echo 1 | tee /workspace/f /mnt/tmp/g local").ok();
    world.sh("git -C ../app.git show main:f | is 1; is 1 <local; leasefs audit --path git+file://$WORLD/app.git/f | grep create").ok();

    std::fs::write(world.root().join("m.toml"), "version = 1\n[[mount]]\nstore = 'ephemeral'\nwrite = ['**']").unwrap();
    world
        .run(
            "--name e --manifest $WORLD/m.toml",
            "ls -A | is ''; pwd | is /workspace; git init -q; echo 1 >made; git add made",
        )
        .ok();
    world.sh("fails 'it is ephemeral' leasefs commit e; leasefs diff e | git apply; is 1 <made").ok();
}

#[test]
fn a_task_keeps_its_pin_when_it_is_given_a_branch() {
    let server = Server::start(Kind::Git);
    let world = &server.world;
    server.edit("echo 1 >f");
    std::fs::write(world.root().join("m.toml"), "version = 1\n[[mount]]\nstore = 'remote'\nwrite = ['**']").unwrap();
    world.run("--name t --manifest $WORLD/m.toml", "touch new").ok();
    server.edit("echo 2 >f");
    server.grant("t", "", "write = ['**']");
    world.inside("is 1 <f").ok();
}

#[test]
fn an_object_that_is_edited_keeps_the_headers_that_it_is_served_with() {
    let server = Server::start(Kind::S3);
    let rclone = server.rclone(server.port);
    server.look(&format!("echo 1 >page; {rclone} copy -M --metadata-set cache-control=no-store --metadata-set content-type=text/html . s3:bucket/top"));
    server.grant("t", "", "write = ['**']");
    server.world.run("--name t --commit", "echo 2 >page").ok();
    server.world.sh(&format!("{rclone} lsjson -M s3:bucket/top/page")).says("no-store").says("text/html");
}
