//! Each maker's own CLI, under its profile, against a stand-in for the maker's API.

use crate::internet::Internet;
use crate::world::tool;

const KEY: &str = "PLANTED-KEY-0123456789";

/// The second command continues the conversation of the first, in a later sandbox.
fn converses(profile: &str, login: &str, header: &str, [first, second]: [&str; 2]) {
    let internet = Internet::new();
    let world = &internet.world;
    world.sh(&format!("git init -q; mkdir -p ~/.local/{{bin,lib/node_modules}}; mount --bind {}/node_modules ~/.local/lib/node_modules", tool("agents"))).ok();
    let setup = format!("export PATH=~/.local/lib/node_modules/.bin:$PATH; {login}");
    world.sh(&format!("fails 'finds no key' leasefs run --profile {profile} -- true")).ok();
    for (options, command) in [(&*format!("--profile {profile}"), first), ("", second)] {
        let ran =
            world.sh(&format!("{setup}; : >$WORLD/net/log; timeout 100 leasefs run --name t {options} -- {command}"));
        ran.exits(0).says("stand-in answer").says("no changes").never_says("system-call filter").never_says(KEY);
    }
    let asked = internet.log().lines().any(|line| {
        [&format!("{header}{KEY}"), "QUESTION-1", "stand-in answer", "QUESTION-2"]
            .iter()
            .all(|word| line.contains(word))
    });
    assert!(asked, "{:.3000}", internet.log());
    world.sh(&format!("{setup}; leasefs run --name t -- sh -c 'env; grep -r PLANTED --exclude-dir=.local ~'; ! grep -r {KEY} $LEASEFS_HOME")).never_says(KEY);
}

#[test]
fn claude_code_with_a_key() {
    converses(
        "claude",
        &format!("export ANTHROPIC_API_KEY={KEY}"),
        "x-api-key=",
        ["claude -p QUESTION-1", "claude -c -p QUESTION-2"],
    );
}

#[test]
fn claude_code_with_a_login() {
    let login = format!(
        r#"mkdir -p ~/.claude; echo '{{"claudeAiOauth": {{"accessToken": "{KEY}"}}}}' >~/.claude/.credentials.json"#
    );
    converses("claude", &login, "authorization=Bearer ", ["claude -p QUESTION-1", "claude -c -p QUESTION-2"]);
}

#[test]
fn codex() {
    converses(
        "codex",
        &format!("export OPENAI_API_KEY={KEY}"),
        "authorization=Bearer ",
        ["codex exec QUESTION-1", "codex exec resume --last QUESTION-2"],
    );
}

#[test]
fn gemini_cli() {
    let commands = [
        "gemini --skip-trust -m gemini-2.5-flash -p QUESTION-1",
        "gemini --skip-trust -m gemini-2.5-flash -r latest -p QUESTION-2",
    ];
    converses("gemini", &format!("export GEMINI_API_KEY={KEY}"), "x-goog-api-key=", commands);
}
