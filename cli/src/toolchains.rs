//! Where people keep their compilers and package caches. Only what is listed here is lent, so the
//! credential files beside them stay out of sight.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use leasefs_proto::v1::Toolchain;

struct Known {
    /// Variables that move it, each with the folder's path from the variable's value.
    moved_by: &'static [(&'static str, &'static str)],
    /// Its path from the home folder otherwise.
    default: &'static str,
    programs: &'static [&'static str],
    caches: &'static [&'static str],
}

const ALL: &[&str] = &["**"];

const fn programs(moved_by: &'static [(&str, &str)], default: &'static str, programs: &'static [&str]) -> Known {
    Known { moved_by, default, programs, caches: &[] }
}

const fn cache(moved_by: &'static [(&str, &str)], default: &'static str, caches: &'static [&str]) -> Known {
    Known { moved_by, default, programs: &[], caches }
}

const CARGO: Known = Known {
    moved_by: &[("CARGO_HOME", "")],
    default: ".cargo",
    programs: &["bin", "env"],
    caches: &["registry", "git"],
};

const KNOWN: [Known; 15] = [
    CARGO,
    Known {
        moved_by: &[("RUSTUP_HOME", "")],
        default: ".rustup",
        programs: &["toolchains", "settings.toml"],
        caches: &["tmp"],
    },
    programs(&[("NVM_DIR", "")], ".nvm", &["versions", "alias", "nvm.sh", "nvm-exec"]),
    cache(&[("npm_config_cache", "")], ".npm", &["_cacache", "_npx"]),
    programs(
        &[("PYENV_ROOT", "")],
        ".pyenv",
        &["bin", "libexec", "plugins", "pyenv.d", "shims", "version", "versions"],
    ),
    programs(&[("XDG_DATA_HOME", "uv")], ".local/share/uv", &["python", "tools"]),
    cache(&[("UV_CACHE_DIR", ""), ("XDG_CACHE_HOME", "uv")], ".cache/uv", ALL),
    cache(&[("PIP_CACHE_DIR", ""), ("XDG_CACHE_HOME", "pip")], ".cache/pip", ALL),
    programs(&[("XDG_DATA_HOME", "pipx")], ".local/share/pipx", &["venvs", "shared"]),
    programs(&[], ".local/share/claude", &["versions"]),
    programs(&[], ".local/bin", ALL),
    programs(&[], ".local/lib", &["python*", "node_modules"]),
    programs(&[("GOROOT", "")], ".local/go", ALL),
    programs(&[("GOBIN", ""), ("GOPATH", "bin")], "go/bin", ALL),
    cache(&[("GOMODCACHE", ""), ("GOPATH", "pkg/mod")], "go/pkg/mod", ALL),
];

const CARGO_CONFIG: &str = "config.toml";

/// They choose among the versions that a toolchain has installed.
const SELECTORS: [&str; 5] = ["RUSTUP_TOOLCHAIN", "PYENV_VERSION", "VIRTUAL_ENV", "JAVA_HOME", "NVM_BIN"];

/// Whether a toolchain needs this variable to find itself.
pub fn is_setting(name: &str) -> bool {
    SELECTORS.contains(&name) || KNOWN.iter().flat_map(|known| known.moved_by).any(|(variable, _)| *variable == name)
}

pub fn find(home: &Path) -> Vec<Toolchain> {
    let found = |known: &Known| {
        let moved = known.moved_by.iter().find_map(|(variable, path)| {
            Some(PathBuf::from(std::env::var_os(variable)?).join(path)).filter(|path| path.is_absolute())
        });
        let folder = Some(moved.unwrap_or_else(|| home.join(known.default))).filter(|folder| folder.is_dir())?;
        let owned = |patterns: &[&str]| patterns.iter().map(|pattern| pattern.to_string()).collect::<Vec<_>>();
        // Cargo finds its cached packages by the registry that its config names.
        let config = (known.default == CARGO.default).then(|| pin_if_harmless(&folder.join(CARGO_CONFIG))).flatten();
        let pins: HashMap<String, _> = config.map(|pin| (CARGO_CONFIG.into(), pin)).into_iter().collect();
        let programs = owned(known.programs).into_iter().chain(pins.keys().cloned()).collect();
        Some(Toolchain {
            folder: folder.into_os_string().into_string().ok()?,
            programs,
            caches: owned(known.caches),
            pins,
        })
    };
    KNOWN.iter().filter_map(found).collect()
}

/// The pin keeps a secret that is added later from being served.
fn pin_if_harmless(cargo_config: &Path) -> Option<String> {
    let suspicious = ["token", "password", "secret", "credential", "auth", "key", "env", "@", "?"];
    let text = std::fs::read_to_string(cargo_config).ok()?;
    let is_harmless = !suspicious.iter().any(|word| text.to_lowercase().contains(word));
    is_harmless.then(|| format!("blake3:{}", blake3::hash(text.as_bytes())))
}
