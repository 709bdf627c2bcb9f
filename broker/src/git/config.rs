//! The config of a task's private git folder: only settings that are known to hold no credential
//! and to start no program.

use std::io;

use super::Repository;

/// A `*` stands for a subsection. A key that ends in `url` loses its credentials.
const COPIED: &str = "
    core.filemode core.symlinks core.ignorecase core.precomposeunicode core.autocrlf core.eol
    core.safecrlf core.whitespace core.quotepath core.commentchar core.abbrev
    core.sparsecheckout core.sparsecheckoutcone index.sparse user.name user.email
    init.defaultbranch diff.renames diff.algorithm diff.ignoresubmodules merge.conflictstyle merge.ff
    pull.rebase pull.ff push.default rebase.autosquash rebase.autostash status.showuntrackedfiles
    remote.*.url remote.*.pushurl remote.*.fetch branch.*.remote branch.*.merge branch.*.rebase
    submodule.active submodule.*.url submodule.*.active submodule.*.ignore";

/// What any repository of this hash kind needs in its config.
pub fn format_section(hash: gix_hash::Kind) -> &'static str {
    match hash {
        gix_hash::Kind::Sha256 => "[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n",
        _ => "[core]\n\trepositoryformatversion = 0\n",
    }
}

pub fn private_config(repository: &Repository) -> io::Result<String> {
    // A collection in the background would be killed with the sandbox and leave its locks behind.
    let mut config =
        format_section(repository.hash_kind()).to_owned() + "[gc]\n\tauto = 0\n[maintenance]\n\tauto = false\n";
    let listing = repository.git().output(&["config", "--list", "-z"])?;
    for setting in String::from_utf8_lossy(&listing).split('\0') {
        let (key, value) = setting.split_once('\n').unwrap_or((setting, "true"));
        config.extend(copy_setting(key, value));
    }
    Ok(config)
}

fn copy_setting(key: &str, value: &str) -> Option<String> {
    let (section, rest) = key.split_once('.')?;
    let (header, name, pattern) = match rest.rsplit_once('.') {
        Some((subsection, name)) if !subsection.contains("://") => {
            (format!("{section} {}", quoted(subsection)), name, format!("{section}.*.{name}"))
        }
        Some(_) => return None,
        None => (section.to_owned(), rest, key.to_owned()),
    };
    // `branch.*.remote` may be a URL too.
    let value = if name.ends_with("url") || name == "remote" { without_credentials(value) } else { value.to_owned() };
    COPIED
        .split_whitespace()
        .any(|copied| copied == pattern)
        .then(|| format!("[{header}]\n\t{name} = {}\n", quoted(&value)))
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

fn without_credentials(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        // A path, or `git@host:path`. Anything with spaces is a helper's command line.
        let hides_more = url.contains(char::is_whitespace) && url.contains("::");
        let has_password = url.split_once('@').is_some_and(|(user, _)| user.contains(':'));
        return if hides_more || has_password { String::new() } else { url.to_owned() };
    };
    // People paste passwords with a bare `/` or `?`, so cut at the last `@`, wherever it is.
    let (user, address) = rest.rsplit_once('@').unwrap_or(("", rest));
    let address = address.split(['?', '#']).next().unwrap_or_default();
    if scheme == "ssh" && user == "git" { format!("ssh://git@{address}") } else { format!("{scheme}://{address}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_of_url_keeps_its_secret() {
        let cases = [
            ("https://user:SECRET@example.com/a.git", "https://example.com/a.git"),
            ("https://SECRET@example.com/a.git", "https://example.com/a.git"),
            ("https://u:SEC/RET@example.com/a.git", "https://example.com/a.git"),
            ("https://example.com/a.git?token=SECRET", "https://example.com/a.git"),
            ("ssh://git@example.com/a.git", "ssh://git@example.com/a.git"),
            ("git@example.com:a.git", "git@example.com:a.git"),
            ("u:SECRET@example.com:a.git", ""),
            ("ext::helper --token SECRET", ""),
        ];
        for (url, expected) in cases {
            assert_eq!(without_credentials(url), expected);
        }
    }

    #[test]
    fn only_listed_settings_are_copied() {
        for key in [
            "http.https://example.com/.extraheader",
            "http.extraheader",
            "core.fsmonitor",
            "credential.helper",
            "alias.x",
        ] {
            assert_eq!(copy_setting(key, "SECRET"), None);
        }
        assert_eq!(copy_setting("branch.a.b.merge", "x\"\n").unwrap(), "[branch \"a.b\"]\n\tmerge = \"x\\\"\\n\"\n");
    }
}
