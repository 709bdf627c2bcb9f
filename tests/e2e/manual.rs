//! The examples in the README and the docs, run as they are written.
//!
//! In a `console` block, a line that starts with `$ ` is a command, and the lines after it are what
//! it prints. Each block starts in an empty folder.

use std::fs;
use std::path::PathBuf;

use crate::world::{World, repository};

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn page_paths() -> impl Iterator<Item = PathBuf> {
    let docs = fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    docs.chain(["README.md", "ARCHITECTURE.md", "CHANGELOG.md"].map(|name| repository().join(name)))
}

fn pages() -> Vec<String> {
    page_paths().map(|path| fs::read_to_string(path).unwrap()).collect()
}

#[test]
fn console_examples_print_what_the_manual_says() {
    let mut count = 0;
    for page in pages() {
        for block in blocks(&page, "console") {
            let (commands, output): (Vec<_>, Vec<_>) = block.lines().partition(|line| line.starts_with("$ "));
            let script: String = commands.iter().map(|command| format!("{}\n", &command[2..])).collect();
            let printed = World::new().sh(&format!("set +e; trap - ERR; exec 2>&1\n{script}")).stdout;
            // Digests and ids differ from run to run, so the manual cuts them short.
            let matches = |(found, written): (&str, &str)| {
                written.strip_suffix('…').map_or(found == written, |start| found.starts_with(start))
            };
            assert!(
                printed.lines().count() == output.len() && printed.lines().zip(output).all(matches),
                "{block}\n--- printed\n{printed}"
            );
            count += 1;
        }
    }
    assert!(count >= 10, "only {count} examples were found");
}

#[test]
fn example_manifests_are_granted() {
    let examples = fs::read_dir(repository().join("examples"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|ending| ending == "toml"))
        .map(|path| fs::read_to_string(path).unwrap());
    let pages = pages();
    let in_manual = pages
        .iter()
        .flat_map(|page| blocks(page, "toml"))
        .filter(|block| block.starts_with("version"))
        .map(str::to_owned);
    for manifest in examples.chain(in_manual) {
        let world = World::new();
        world.configure("[stores.app]\nurl = 'git+file:///none'\n[stores.data]\nurl = 's3://none'");
        fs::write(world.root().join("m.toml"), manifest).unwrap();
        world.sh("mkdir ../reference; leasefs grant --name t --manifest $WORLD/m.toml").ok();
    }
}

#[test]
fn example_configs_are_accepted() {
    let pages = pages();
    let is_config = |block: &&str| ["[labels]", "[credentials."].iter().any(|start| block.starts_with(start));
    let configs: Vec<_> = pages.iter().flat_map(|page| blocks(page, "toml")).filter(is_config).collect();
    assert!(!configs.is_empty());
    for config in configs {
        let world = World::new();
        world.configure(config);
        world.sh("leasefs ls").ok();
    }
}

#[test]
fn links_lead_to_pages_and_headings_that_exist() {
    for path in page_paths() {
        let page = fs::read_to_string(&path).unwrap();
        let links = page.split("```").step_by(2).flat_map(|text| text.split("](").skip(1));
        for link in links.filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap().to_lowercase().replace(['`', ',', ':'], "");
                text.lines()
                    .filter_map(|line| line.split_once("# "))
                    .any(|(_, title)| title.replace(' ', "-") == anchor)
            };
            assert!(target.exists() && (anchor.is_empty() || has_heading()), "{}: {link}", path.display());
        }
    }
}
