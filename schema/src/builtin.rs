//! The protections that join every manifest. They match at any depth and in any letter case.

use std::sync::LazyLock;

use crate::matcher::{Matcher, Tags};

/// Hidden unless git tracks it.
pub(crate) const SECRET: Tags = 1 << 0;
/// Secret if it holds a private key. Certificate bundles share these names, and tools need them.
pub(crate) const MAYBE_KEY: Tags = 1 << 1;
/// The host runs it unasked, so committing it needs approval.
pub(crate) const HOST_RUNS: Tags = 1 << 2;
/// A folder with host-run files in it: a symlink of this name would redirect them.
pub(crate) const HOLDS_HOST_RUN: Tags = 1 << 3;
pub(crate) const GIT: Tags = 1 << 4;
/// Files that a commit in progress has staged on the host.
pub(crate) const STAGING: Tags = 1 << 5;

const SECRETS: &str = "
    .env .env.* .envrc .mcp.json .netrc .npmrc .pypirc .pgpass .git-credentials .vault-token
    .ssh .aws .gnupg .kube/config .docker/config.json .cargo/credentials .cargo/credentials.toml
    *.tfstate *.tfstate.* id_rsa id_dsa id_ecdsa id_ed25519 id_ecdsa_sk id_ed25519_sk
    *.key *.p12 *.pfx *.ppk *.jks";

const MAYBE_KEYS: &str = "*.pem *.p8";

const HOST_RUN: &str = "
    .github/workflows .github/actions .forgejo/workflows .gitea/workflows .gitlab-ci.yml .circleci
    .buildkite .travis.yml .drone.yml .woodpecker .woodpecker.yml azure-pipelines.yml
    bitbucket-pipelines.yml jenkinsfile
    .husky .githooks .pre-commit-config.yaml lefthook.yml .lefthook.yml .gitmodules .gitconfig
    .hg .jj .vscode .idea .zed .devcontainer .devcontainer.json .dir-locals.el .exrc .nvim.lua
    .envrc mise.toml .mise.toml .bashrc .bash_profile .profile .zshrc .zprofile .zshenv
    .mcp.json .claude .cursor .codex .gemini .cargo/config.toml .cargo/config .yarnrc.yml";

const HOST_RUN_FOLDERS: &str = ".github .forgejo .gitea .cargo";

pub(crate) static MATCHER: LazyLock<Matcher> = LazyLock::new(|| {
    let classes = [
        (SECRETS, SECRET),
        (MAYBE_KEYS, MAYBE_KEY),
        (HOST_RUN, HOST_RUNS),
        (HOST_RUN_FOLDERS, HOLDS_HOST_RUN),
        (".git git~1", GIT),
        (".leasefs-commit-*", STAGING),
    ];
    let patterns = classes.into_iter().flat_map(|(patterns, tag)| {
        patterns.split_whitespace().map(move |pattern| {
            let segments = std::iter::once("**").chain(pattern.split('/'));
            (segments.map(str::to_owned).collect(), tag, format!("built-in {pattern}"))
        })
    });
    Matcher::new(patterns).expect("the built-in patterns are valid")
});
