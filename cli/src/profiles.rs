//! What well-known agents and package registries need of a sandbox.

use std::path::Path;

use leasefs_proto::v1::LendCredentialRequest;

use crate::environment::{self, PLACEHOLDER};
use crate::failure::{Failure, Result};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Profile {
    Claude,
    Codex,
    Gemini,
    Cargo,
    Npm,
    Pypi,
}

/// One way in which the user may be known to an agent's maker.
struct Login {
    /// Where the host has the secret: in this variable, or in a JSON file in the home.
    variable: &'static str,
    file: Option<(&'static str, &'static str)>,
    header: &'static str,
    scheme: &'static str,
}

pub struct Needs {
    pub name: &'static str,
    pub hosts: &'static [&'static str],
    logins: &'static [Login],
    variables: &'static [(&'static str, &'static str)],
    /// Files for a new home, which spare the questions of a first start.
    seeds: &'static [(&'static str, &'static str)],
}

/// What a command gets from a profile.
#[derive(Default)]
pub struct Outfit {
    pub variables: Vec<(&'static str, &'static str)>,
    pub seeds: Vec<(&'static str, String)>,
    pub credentials: Vec<LendCredentialRequest>,
}

const fn key(variable: &'static str, header: &'static str) -> Login {
    Login { variable, file: None, header, scheme: "" }
}

const fn bearer(variable: &'static str, file: &'static str, pointer: &'static str) -> Login {
    Login { variable, file: Some((file, pointer)), header: "authorization", scheme: "Bearer " }
}

const fn registry(name: &'static str, hosts: &'static [&str], variables: &'static [(&str, &str)]) -> Needs {
    Needs { name, hosts, logins: &[], variables, seeds: &[] }
}

/// In the order of [`Profile`].
static NEEDS: [Needs; 6] = [
    Needs {
        name: "claude",
        hosts: &["api.anthropic.com:443"],
        logins: &[
            key("ANTHROPIC_API_KEY", "x-api-key"),
            bearer("CLAUDE_CODE_OAUTH_TOKEN", ".claude/.credentials.json", "/claudeAiOauth/accessToken"),
        ],
        variables: &[("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")],
        seeds: &[(
            ".claude.json",
            r#"{"hasCompletedOnboarding": true, "customApiKeyResponses": {"approved": ["KEY"]}}"#,
        )],
    },
    Needs {
        name: "codex",
        hosts: &["api.openai.com:443"],
        logins: &[bearer("OPENAI_API_KEY", ".codex/auth.json", "/OPENAI_API_KEY")],
        variables: &[],
        // Its own sandbox needs user namespaces, and it is in one already.
        seeds: &[
            (".codex/auth.json", r#"{"OPENAI_API_KEY": "KEY"}"#),
            (
                ".codex/config.toml",
                "sandbox_mode = 'danger-full-access'\ncheck_for_update_on_startup = false\n\
analytics.enabled = false\nfeatures.plugins = false\n",
            ),
        ],
    },
    Needs {
        name: "gemini",
        hosts: &["generativelanguage.googleapis.com:443"],
        logins: &[key("GEMINI_API_KEY", "x-goog-api-key")],
        variables: &[],
        seeds: &[(
            ".gemini/settings.json",
            r#"{"security": {"auth": {"selectedType": "gemini-api-key"}}, "privacy": {"usageStatisticsEnabled": false}}"#,
        )],
    },
    registry("cargo", &["index.crates.io:443", "static.crates.io:443"], &[]),
    // It takes uploads on the same host.
    registry("npm", &["GET,HEAD registry.npmjs.org:443"], &[("npm_config_audit", "false")]),
    registry("pypi", &["pypi.org:443", "files.pythonhosted.org:443"], &[]),
];

impl Profile {
    pub fn needs(self) -> &'static Needs {
        &NEEDS[self as usize]
    }
}

/// The agents whose credential a task names.
pub fn named_by(credentials: &[String]) -> impl Iterator<Item = &'static Needs> {
    NEEDS.iter().filter(|needs| needs.has_login() && credentials.iter().any(|name| name == needs.name))
}

impl Login {
    fn secret(&self) -> Option<String> {
        let from_file = || {
            let (file, pointer) = self.file?;
            let json: serde_json::Value =
                serde_json::from_slice(&std::fs::read(environment::home()?.join(Path::new(file))).ok()?).ok()?;
            json.pointer(pointer)?.as_str().map(Into::into)
        };
        std::env::var(self.variable).ok().filter(|secret| !secret.is_empty()).or_else(from_file)
    }
}

impl Needs {
    pub fn has_login(&self) -> bool {
        !self.logins.is_empty()
    }

    pub fn add_to(&self, outfit: &mut Outfit) -> Result<()> {
        if let Some(first) = self.logins.first() {
            let (login, secret) =
                self.logins.iter().find_map(|login| Some((login, login.secret()?))).ok_or_else(|| {
                    let or_log_in = if self.logins.iter().any(|login| login.file.is_some()) {
                        ", or log in outside the sandbox"
                    } else {
                        ""
                    };
                    Failure::new(format!(
                        "the profile {} finds no key on the host\nSet {}{or_log_in}.",
                        self.name, first.variable
                    ))
                })?;
            outfit.variables.push((login.variable, PLACEHOLDER));
            outfit.credentials.push(LendCredentialRequest {
                name: self.name.into(),
                hosts: self.hosts.iter().map(ToString::to_string).collect(),
                header: login.header.into(),
                value: format!("{}{secret}", login.scheme),
                ..Default::default()
            });
        }
        outfit.variables.extend(self.variables);
        outfit.seeds.extend(
            self.seeds.iter().map(|(file, text)| (*file, text.replace("\"KEY\"", &format!("{PLACEHOLDER:?}")))),
        );
        Ok(())
    }
}
