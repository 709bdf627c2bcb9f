//! The proxy, credentials and ports, against servers in the test's own network namespaces.

use crate::internet::Internet;
use crate::namespaces::FAR;
use crate::world::{World, eventually, tool};

const SECRET: &str = "PLANTED-KEY-0123456789";
const CREDENTIAL: &str = "[credentials.site]\nhosts = ['site.test', 'uncertified.test']\nvalue = 'Bearer PLANTED-KEY-0123456789'\nvariable = 'SITE_KEY'";

fn grant(world: &World, network: &str) {
    world.grant(&format!("write = ['**']; [network]; {network}"));
}

#[test]
fn only_what_is_listed_is_reached() {
    let internet = Internet::new();
    let world = &internet.world;
    world.inside("fails 403 curl -sS https://site.test/; curl -s http://site.test/a | is 'leasefs refused GET site.test:80/a: no rule allows the host'")
        .exits(0).says("CONNECT site.test:443 (no rule allows the host)");
    grant(world, "allow = ['site.test', 'near.test', 'own.test', 'GET,HEAD pypi.org', '127.0.0.3:8000']");
    let mut local =
        world.command("exec python3 -m http.server -d $WORLD/net/www 8000 2>/dev/null >&2").spawn().unwrap();
    eventually("the host's server", || world.sh("curl -s localhost:8000").code == 0);
    let ran = world.inside(&format!(r#"
        for url in https://site.test http://site.test https://SITE.test. https://pypi.org http://127.0.0.3:8000; do curl -sS $url/hello?QUERY | is hello; done
        curl -sSp http://site.test/hello | is hello; curl -s -H 'Host: other.test' http://site.test/echo | grep -qi '^host: site.test'
        for url in https://other.test https://site.test:3128 https://{FAR} https://127.0.0.2:8000; do fails 403 curl -sS $url; done
        for url in near.test own.test; do curl -s http://$url | grep -q 'is not a public address'; done
        curl -s -d LEAK https://pypi.org/up | grep -q 'no rule allows the method'
        curl -s -H 'Upgrade: websocket' https://pypi.org/socket | grep -q 'no rule allows the method'
        fails '' curl -sS --connect-to other.test:443:site.test:443 https://other.test/fronted
        fails '' curl -sS --noproxy '*' http://{FAR}; fails '' curl -sS http://localhost:8000; fails '' getent hosts unlisted.test
        grep -q 'GET,HEAD pypi.org' $LEASEFS_RIGHTS; grep -q 'other.test:443: no rule' $LEASEFS_RIGHTS"#));
    local.kill().and_then(|()| local.wait()).unwrap();
    ran.exits(0).says("no TLS hello with the host's name");
    assert!(["LEAK", "fronted", "other.test", "/socket"].iter().all(|word| !internet.log().contains(word)));
    world
        .sh("leasefs audit --kind network")
        .says("CONNECT site.test:443")
        .says("GET pypi.org:443/hello")
        .says("bytes x")
        .never_says("QUERY");
    world.sh("leasefs propose t").says("\"site.test:443\"");
}

#[test]
fn real_tools_fetch_through_the_proxy() {
    let mut internet = Internet::new();
    let found = |name: &str| std::env::var(name).map(|value| (name.to_owned(), value));
    let home = std::env::var("HOME").unwrap();
    let cargo = std::path::Path::new(env!("CARGO")).parent().unwrap().display().to_string();
    internet.world.env.push(found("RUSTUP_HOME").unwrap_or(("RUSTUP_HOME".into(), format!("{home}/.rustup"))));
    let world = &internet.world;
    world.sh(r#"cd $WORLD/net/www; mkdir -p simple/tiny tiny-1.0.dist-info package tiny-1.0.0/src ti/ny crates/tiny/1.0.0
        git init -q app; echo 1 >app/f; git -C app add f; git -C app commit -qm 1; git clone -q --bare app app.git; git -C app.git update-server-info
        echo 'X = 1' >tiny.py; cd tiny-1.0.dist-info; touch RECORD; printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' >METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >WHEEL; cd ..; wheel=tiny-1.0-py3-none-any.whl
        python3 -m zipfile -c $wheel tiny.py tiny-1.0.dist-info; echo "<!DOCTYPE html><a href='https://files.pythonhosted.org/$wheel'>$wheel</a>" >simple/tiny/index.html
        echo '{"name":"small","version":"1.0.0"}' >package/package.json; tar czf small.tgz package
        echo '{"name":"small","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"small","version":"1.0.0","dist":{"tarball":"https://registry.npmjs.org/small.tgz"}}}}' >small
        touch tiny-1.0.0/src/lib.rs; printf '[package]\nname="tiny"\nversion="1.0.0"\n' >tiny-1.0.0/Cargo.toml; tar czf crates/tiny/1.0.0/download tiny-1.0.0
        echo '{"dl":"https://static.crates.io/crates"}' >config.json
        echo '{"name":"tiny","vers":"1.0.0","deps":[],"features":{},"cksum":"'$(sha256sum <crates/tiny/1.0.0/download | cut -c-64)'"}' >ti/ny/tiny"#).ok();
    // A machine's own settings for these tools would send them to a mirror.
    let script = format!(
        r#"export PATH={cargo}:$PATH PIP_CONFIG_FILE=/dev/null npm_config_registry=https://registry.npmjs.org
        git clone -q https://site.test/app.git; is 1 <app/f
        python3 -m venv /tmp/v; /tmp/v/bin/pip install -q --disable-pip-version-check tiny; /tmp/v/bin/python -c 'import tiny'
        echo {{}} >package.json; npm install small; test -e node_modules/small/package.json
        cargo new -q user; cd user; echo 'tiny = "1"' >>Cargo.toml; cargo fetch; grep -q tiny Cargo.lock"#
    );
    world.configure(CREDENTIAL);
    world.run("--name t --profile pypi,npm --profile cargo --allow-host site.test --credential site", &script).ok();
    assert!(internet.log().lines().all(|line| line.contains(SECRET) == line.contains("host=site.test")));
}

#[test]
fn a_credential_reaches_its_host_and_nothing_else() {
    let internet = Internet::new();
    let world = &internet.world;
    world.configure(CREDENTIAL);
    world.run("--name without --allow-host site.test", "curl -sS https://site.test/unasked").ok();
    grant(world, "allow = ['*.test']; credentials = ['site']");
    let ran = world.inside(r#"echo $SITE_KEY | is leasefs-placeholder0
        curl -sSi --compressed -H "Authorization: Bearer $SITE_KEY" https://site.test/echo; curl -sSL https://site.test/away http://site.test/plain
        curl -s -X TRACE https://site.test/; curl -s https://uncertified.test/ | grep -q 'cannot reach.*certificate'
        curl -s -H 'Host: other.test' https://site.test/hello; env; cat /run/leasefs/* /proc/*/environ 2>/dev/null | tr -d '\0' || :
        python3 - <<'P'
import http.client
c = http.client.HTTPSConnection("127.0.0.1", 61080); c.set_tunnel("site.test")
c.request("GET", "/socket", headers={"Connection": "upgrade", "Upgrade": "websocket"}); s = c.sock; assert c.getresponse().status == 101
s.send(b"ping\n"); assert s.recv(9) == b"PING\n"
P"#);
    ran.exits(0).says("Bearer **********************").never_says(SECRET);
    let log = internet.log();
    let has_secret = |path: &str| log.lines().find(|line| line.contains(path)).unwrap().contains(SECRET);
    assert_eq!(["/echo", "/away", "/landed", "/plain", "/unasked"].map(has_secret), [true, true, false, false, false]);
    assert!(!log.lines().any(|line| line.contains(SECRET) && !line.contains("host=site.test")));
    world
        .sh("leasefs audit; leasefs show t --json; cat $LEASEFS_HOME/broker.log")
        .says("credential site")
        .never_says(SECRET);

    let mut shell = world.shell();
    assert_eq!(shell.ask("exec 3< <(curl -sN https://site.test/drip); head -1 <&3"), "first");
    world.sh("touch $WORLD/net/go").ok();
    assert_eq!(shell.ask("cat <&3"), "second");
}

#[test]
fn open_connections_end_with_the_right_to_them() {
    let internet = Internet::new();
    let world = &internet.world;
    world.configure(CREDENTIAL);
    for cut in ["withdraw t --host site.test", "withdraw t --credential site", "freeze t; leasefs thaw t"] {
        let mut shell = world.shell_with("--name t --allow-host site.test --credential site");
        assert_eq!(shell.ask("exec 3< <(curl -sN https://site.test/drip); head -1 <&3"), "first");
        world
            .sh(&format!(
                "leasefs {}",
                cut.replace("; ", "; until leasefs audit | grep -c 'go on with.*frozen'; do :; done; ")
            ))
            .ok();
        assert_eq!(shell.ask("cat <&3"), "", "{cut}");
    }
    world
        .sh("leasefs allow t --host '*.test'; fails 'stay allowed by *.test' leasefs withdraw t --host other.test
        fails 'has a path' leasefs allow t --host a.test/b; fails 'no such port' leasefs withdraw t --publish 1")
        .ok();

    world.manifest("lease = '2s'", "read = ['**']; [network]; allow = ['site.test']");
    world.sh("leasefs grant --name lapsing --manifest $WORLD/m.toml >$WORLD/token").ok();
    let mut shell = world.shell_with("--token-file $WORLD/token");
    assert_eq!(shell.ask("exec 3< <(curl -sN https://site.test/drip); head -1 <&3"), "first");
    eventually("the cut", || world.sh("leasefs audit --task lapsing").stdout.contains("go on with"));
    world.sh("touch $WORLD/net/go; leasefs renew lapsing").ok();
    assert_eq!(shell.ask("cat <&3; curl -s https://site.test/hello"), "hello");
}

#[test]
fn a_budget_and_a_parents_rules_bind_delegates_across_restarts() {
    let internet = Internet::new();
    let world = &internet.world;
    world.configure(CREDENTIAL);
    world.sh("head -c 600K /dev/zero >$WORLD/net/www/big").ok();
    grant(world, "allow = ['site.test']; bytes = '1 MiB'");
    world
        .sh(r#"printf '%s\n' version=1 '[[mount]]' "read=['**']" >$WORLD/none; cp $WORLD/none $WORLD/wide
        printf '%s\n' '[network]' "allow=['*']" "credentials=['site']" >>$WORLD/wide
        for rules in none wide; do for name in '' "--name $rules"; do
            leasefs delegate --token-file $WORLD/token --manifest $WORLD/$rules $name >$WORLD/narrow
            fails 403 leasefs run --token-file $WORLD/narrow -- curl -sS https://other.test/
            leasefs run --token-file $WORLD/narrow -- curl -s https://site.test/hello?$rules || [[ $rules == none ]]
        done; done
        leasefs run --token-file $WORLD/narrow -- curl -sS https://site.test/big -o /tmp/big"#)
        .ok();
    assert_eq!(internet.log().lines().filter(|line| line.contains("/hello?wide")).count(), 2);
    assert!(!internet.log().contains("?none") && !internet.log().contains(SECRET));
    world.sh("leasefs stop").ok();
    world.inside("fails '' curl -sSo big https://site.test/big; test $(wc -c <big) -lt 530000; curl -s http://site.test/ | grep -q 'budget is used up'").ok();
}

#[test]
fn the_hosts_own_proxy_is_used() {
    let mut internet = Internet::new();
    internet
        .world
        .env
        .extend(["HTTPS_PROXY", "http_proxy"].map(|name| (name.into(), format!("http://user:word@{FAR}:3128"))));
    internet.world.env.push(("NO_PROXY".into(), "other.test".into()));
    let script = "curl -sS https://site.test/hello https://other.test/hello http://unknown.test/ | xargs | is 'hello hello by proxy'
        fails 403 curl -sS https://near.test/; test -z $(env | grep :word)";
    internet.world.run("--allow-host '*.test'", script).ok();
    let proxied: Vec<_> = internet.log().lines().filter(|line| line.starts_with("3128")).map(str::to_owned).collect();
    assert!(
        proxied.len() == 2
            && proxied[0].contains("CONNECT site.test:443")
            && proxied.iter().all(|line| line.contains("Basic dXNlcjp3b3Jk")),
        "{proxied:?}"
    );
    let script = "curl -sSp telnet://site.test:22 -x $https_proxy | is 'first word'
        fails 502 curl -sS https://site.test:8443/";
    internet.world.run("--allow-host site.test:22 --allow-host site.test:8443", script).ok();
}

#[test]
fn single_ports_are_shown_each_way_and_taken_back() {
    let internet = Internet::new();
    let world = &internet.world;
    let mut local = world
        .command("exec python3 -m http.server -b 127.0.0.1 -d $WORLD/net/www 8000 2>/dev/null >&2")
        .spawn()
        .unwrap();
    eventually("the host's server", || world.sh("curl -s localhost:8000").code == 0);
    world.sh("fails 'listen on localhost:8000 of the host' leasefs run --publish 8000 -- true").ok();
    let mut shell = world.shell_with("--name t --connect 8000 --publish 3000");
    let fetched =
        shell.ask("curl -sS localhost:8000/hello; echo inside >page; python3 -m http.server -b ::1 3000 &>/dev/null &");
    local.kill().and_then(|()| local.wait()).unwrap();
    assert_eq!(fetched, "hello");
    eventually("the published server", || world.sh("curl -s localhost:3000/page").stdout == "inside\n");
    world.sh("fails '' curl -s 11.0.0.1:3000; leasefs withdraw t --publish 3000; fails '' curl -s localhost:3000/page; leasefs allow t --publish 3000").ok();
    eventually("the port to come back", || world.sh("curl -s localhost:3000/page").code == 0);
    world
        .sh("leasefs revoke t; fails '' curl -s localhost:3000/page; leasefs audit")
        .exits(0)
        .says("publish localhost:3000")
        .says("connect localhost:8000");
}

#[test]
fn a_loan_comes_before_the_configs_credential_for_delegates_too() {
    let internet = Internet::new();
    let world = &internet.world;
    world.configure(CREDENTIAL);
    grant(world, "allow = ['site.test']; credentials = ['site']");
    let loan = r#"{"task": "t", "name": "site", "hosts": ["site.test"], "value": "Bearer LENT-KEY"}"#;
    world
        .sh(&format!(
            "{} -plaintext -d '{loan}' unix://$LEASEFS_HOME/orchestrator.sock leasefs.v1.Broker/LendCredential
        leasefs delegate --token-file $WORLD/token --name sub >$WORLD/sub
        for task in token sub; do leasefs run --token-file $WORLD/$task -- curl -sS https://site.test/hello; done",
            tool("conda/bin/grpcurl")
        ))
        .ok();
    assert_eq!((internet.log().matches("LENT-KEY").count(), internet.log().contains(SECRET)), (2, false));
}

#[test]
fn a_sub_agent_follows_its_parents_network_less_what_was_withdrawn_from_it() {
    let internet = Internet::new();
    grant(&internet.world, "allow = ['site.test']; publish = [3000]");
    let _parent = internet.world.shell_with("--token-file $WORLD/token");
    internet.world.sh("delegate() { leasefs delegate --token-file $WORLD/token --name sub >$WORLD/sub; }
        get() { leasefs run --token-file $WORLD/sub -- curl -sS https://$1.test/hello; }
        delegate; get site; fails 403 get other; leasefs allow t --host other.test; get other
        leasefs withdraw t.sub --host site.test; delegate; fails 403 get site; get other
        leasefs allow t.sub --host site.test; get site
        leasefs grant --name u >$WORLD/u; leasefs mount --token-file $WORLD/u $(mktemp -dp $WORLD) & trap \"kill $!\" EXIT
        until leasefs ls | grep '^u .*mounted'; do :; done; fails 'cannot listen' leasefs allow u --publish 3000").ok();
}

#[test]
fn only_a_profile_puts_the_users_login_before_the_configs_credential() {
    let world = World::new();
    world.configure(&CREDENTIAL.replace("credentials.site", "credentials.codex"));
    world
        .sh("export OPENAI_API_KEY=PERSONAL-KEY; leasefs run --name t --credential codex -- true
        fails '' grep -w lend <(leasefs audit); leasefs run --name t --profile codex -- true; leasefs audit | grep -w lend")
        .ok();
}
