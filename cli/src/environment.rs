//! What a task and its command get to know of the user's environment.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::toolchains;

const PASSED: [&str; 14] = [
    "PATH",
    "SHELL",
    "TERM",
    "COLORTERM",
    "COLUMNS",
    "LINES",
    "LANG",
    "LANGUAGE",
    "TZ",
    "NO_COLOR",
    "CLICOLOR",
    "CLICOLOR_FORCE",
    "FORCE_COLOR",
    "CI",
];
const LOCALE_CATEGORIES: [&str; 7] = ["ALL", "COLLATE", "CTYPE", "MESSAGES", "MONETARY", "NUMERIC", "TIME"];

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
const AUTHORITY_VARIABLES: [&str; 9] = [
    "npm_config_cafile",
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];
/// Stands for a credential. Claude Code knows a key by its last 20 characters, which is all of this.
pub const PLACEHOLDER: &str = "leasefs-placeholder0";

/// What leads programs to the broker's proxy, and has them trust it.
pub fn for_proxy() -> Vec<(&'static str, OsString)> {
    let proxy = format!("http://127.0.0.1:{}", leasefs_proto::PROXY_PORT);
    let authorities = format!("{}/{}", leasefs_sandbox::NOTICE_FOLDER, leasefs_proto::AUTHORITIES_FILE);
    let settings: [(&[_], &str); 4] = [
        (&PROXY_VARIABLES, &proxy),
        (&AUTHORITY_VARIABLES, &authorities),
        (&["NO_PROXY", "no_proxy"], "localhost,127.0.0.1,::1"),
        (&["NODE_USE_ENV_PROXY"], "1"),
    ];
    settings.into_iter().flat_map(|(names, value)| names.iter().map(move |name| (*name, value.into()))).collect()
}

pub fn home() -> Option<PathBuf> {
    std::env::home_dir().filter(|home| home.is_absolute())
}

/// The user's own name, unless the sandbox's user is another.
pub fn user_name() -> String {
    let is_plain =
        |name: &String| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@".contains(c));
    let is_same_user = leasefs_sandbox::inner_user().uid == rustix::process::geteuid().as_raw();
    std::env::var("USER").ok().filter(|name| is_same_user && is_plain(name) && name != "root").unwrap_or("agent".into())
}

/// The command's whole environment. `asked` holds `NAME` or `NAME=VALUE`; later entries win.
pub fn for_command(fixed: &[(&str, OsString)], asked: &[OsString]) -> Vec<(OsString, OsString)> {
    let is_passed = |name: &str| {
        PASSED.contains(&name)
            || toolchains::is_setting(name)
            || name.strip_prefix("LC_").is_some_and(|category| LOCALE_CATEGORIES.contains(&category))
    };
    let mut variables = vec![("PATH".into(), "/usr/local/bin:/usr/bin:/bin".into())];
    variables.extend(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed)));
    variables.extend(fixed.iter().map(|(name, value)| (name.into(), value.into())));
    variables.extend(asked.iter().filter_map(|entry| {
        let mut parts = entry.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts.next()?;
        Some((name.into(), parts.next().map(OsString::from).or_else(|| std::env::var_os(name))?))
    }));
    variables
}

/// A `.gitconfig` with the user's name and e-mail and nothing else; empty if git knows neither.
pub fn git_identity() -> String {
    let mut git = Command::new("git");
    git.args(["config", "--global", "--includes", "--null", "--get-regexp", r"^user\.(name|email)$"])
        .stderr(Stdio::null());
    let listing = git.output().map(|output| output.stdout).unwrap_or_default();
    let setting = |entry: &str| {
        let (key, value) = entry.strip_prefix("user.")?.split_once('\n')?;
        Some(format!("[user]\n\t{key} = \"{}\"\n", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ")))
    };
    String::from_utf8_lossy(&listing).split('\0').filter_map(setting).collect()
}
