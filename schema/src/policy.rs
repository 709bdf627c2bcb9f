//! The one decision function: what a mount may do at a path.
//!
//! A policy is layers of rules: the mount's own, those of each task that it was delegated from, and
//! those of a delegated call. An operation needs the consent of every layer, so no layer that is
//! added can allow anything.

use smallvec::SmallVec;

use crate::decision::{Allowed, Landing, Operation, Refusal, Secrecy};
use crate::manifest::Mount;
use crate::path::RelPath;
use crate::pattern::Pattern;
use crate::rules::{Rules, Spot};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Layer {
    Task,
    /// It has no say in what is committed, since the overlay outlasts it. So nothing would hold
    /// what it left outside its scope, and it may leave nothing there.
    Call {
        /// The task's own commits would show what the call may not read.
        hides_git: bool,
    },
}

pub struct Policy(Vec<(Layer, Rules)>);

/// What the rules say of one path. Made by [`Policy::place`] or [`Policy::step`].
#[derive(Debug, Clone)]
pub struct Place(SmallVec<(Layer, Spot), 1>);

impl Policy {
    pub fn new(mount: &Mount) -> Result<Self, globset::Error> {
        Self::for_call(mount, &[])
    }

    pub fn for_call(mount: &Mount, call: &[Mount]) -> Result<Self, globset::Error> {
        let tasks = mount.layers().map(|mount| Ok((Layer::Task, Rules::new(mount)?)));
        let calls = call.iter().map(|mount| {
            Rules::new(mount)
                .map(|rules| (Layer::Call { hides_git: rules.restricts_reading() || rules.has_asks() }, rules))
        });
        tasks.chain(calls).collect::<Result<_, _>>().map(Self)
    }

    fn rules(&self) -> impl Iterator<Item = &Rules> {
        self.0.iter().map(|(_, rules)| rules)
    }

    /// Under a delegated call, what the task made earlier is judged like the store's files.
    pub fn is_for_call(&self) -> bool {
        self.0.iter().any(|(layer, _)| *layer != Layer::Task)
    }

    /// Whether the manifest itself, built-in protections aside, keeps some path from the task.
    pub fn restricts_reading(&self) -> bool {
        self.rules().any(Rules::restricts_reading) || self.is_for_call()
    }

    pub fn has_asks(&self) -> bool {
        self.rules().any(Rules::has_asks)
    }

    /// Whether the task may open and change everything that it can see.
    pub fn is_uniformly_writable(&self) -> bool {
        self.rules().all(Rules::is_uniformly_writable)
    }

    /// The `ask` rule that makes opening a file at `place` wait for a person.
    pub fn cite_ask(&self, place: &Place) -> Option<&str> {
        self.rules().zip(place.spots()).find_map(|(rules, spot)| rules.cite_ask(spot))
    }

    /// The rule that decides `operation` at `place`.
    pub fn cite(&self, place: &Place, operation: Operation) -> &str {
        let layer = place.deciding_layer(operation);
        self.0[layer].1.cite(&place.0[layer].1, operation, place.decide(operation))
    }

    /// The layer and the rule that decide whether a change at `place` is committed.
    pub fn cite_landing(&self, place: &Place, operation: Operation) -> (usize, &str) {
        let landing = place.landing(operation);
        let layer = place.spots().position(|spot| spot.landing(operation) == landing).unwrap_or_default();
        (layer, self.0[layer].1.cite_landing(&place.0[layer].1, operation))
    }

    /// Whether showing this pattern to the task tells it of no name that it may not see.
    pub fn may_show(&self, pattern: &Pattern) -> bool {
        // After a wildcard, a name could be that of any hidden file.
        let is_nameless = |segment: &str| {
            segment.trim_start_matches('*').is_empty()
                || segment.strip_prefix("*.").is_some_and(|ending| ending.chars().all(char::is_alphanumeric))
        };
        if self.restricts_reading() && !pattern.segments().skip(pattern.fixed_names().count()).all(is_nameless) {
            return false;
        }
        let text = pattern.segments().collect::<Vec<_>>().join("/").replace('\\', "");
        RelPath::new(text.as_bytes()).map(|path| self.place(&path)).is_ok_and(|place| {
            place.decide(Operation::Read { folder: true }).is_ok() && place.secrecy(false) == Secrecy::Public
        })
    }

    /// What keeps the store's entry at `place` from the task, given that something does.
    pub fn cite_hiding(&self, place: &Place) -> &str {
        let read = Operation::Read { folder: false };
        if place.decide(read).is_ok() { place.own().cite_secrecy() } else { self.cite(place, read) }
    }

    pub fn place(&self, path: &RelPath) -> Place {
        let spot = |rules: &Rules| path.components().fold(rules.root(), |folder, name| rules.step(&folder, name));
        Place(self.0.iter().map(|(layer, rules)| (*layer, spot(rules))).collect())
    }

    /// The place of `name` inside `folder`.
    pub fn step(&self, folder: &Place, name: &[u8]) -> Place {
        Place(self.rules().zip(&folder.0).map(|(rules, (layer, spot))| (*layer, rules.step(spot, name))).collect())
    }
}

impl Place {
    fn own(&self) -> &Spot {
        &self.0[0].1
    }

    fn spots(&self) -> impl Iterator<Item = &Spot> {
        self.0.iter().map(|(_, spot)| spot)
    }

    fn task_spots(&self) -> impl Iterator<Item = &Spot> {
        self.0.iter().filter(|(layer, _)| *layer == Layer::Task).map(|(_, spot)| spot)
    }

    fn decisions(&self, operation: Operation) -> impl Iterator<Item = Result<Allowed, Refusal>> {
        self.0.iter().map(move |(layer, spot)| match layer {
            Layer::Call { hides_git: true } if spot.is_git() => Err(Refusal::Hidden),
            _ => spot.decide(operation, *layer == Layer::Task),
        })
    }

    pub fn decide(&self, operation: Operation) -> Result<Allowed, Refusal> {
        let refusal = self.decisions(operation).filter_map(Result::err).min();
        refusal.map_or(Ok(Allowed(())), Err)
    }

    /// 0 for the mount's own rules, 1 for those of the task that it was delegated from, and so on.
    pub fn deciding_layer(&self, operation: Operation) -> usize {
        let decision = self.decide(operation);
        self.decisions(operation).position(|own| own == decision).unwrap_or_default()
    }

    /// Whether a change made by `operation` may be committed.
    pub fn landing(&self, operation: Operation) -> Landing {
        let strictness = |landing: &Landing| match landing {
            Landing::Lands => 0,
            Landing::Held(_) => 1,
            Landing::Scratch | Landing::Git => 2,
        };
        self.task_spots().map(|spot| spot.landing(operation)).max_by_key(strictness).unwrap_or(Landing::Scratch)
    }

    pub fn secrecy(&self, folder: bool) -> Secrecy {
        self.spots().map(|spot| spot.secrecy(folder)).max().unwrap_or(Secrecy::Secret)
    }

    /// Whether every operation is refused here, even on what the task made itself.
    pub fn is_hidden(&self) -> bool {
        self.decide(Operation::UseOwn).is_err()
    }

    /// Whether the path is a git folder or lies in one.
    pub fn is_git(&self) -> bool {
        self.own().is_git()
    }

    /// Whether no change here can ever be committed.
    pub fn is_never_committed(&self) -> bool {
        matches!(self.landing(Operation::Modify), Landing::Git | Landing::Scratch)
    }

    /// Whether the task could change the store's file here, and commit that.
    pub fn could_be_committed(&self) -> bool {
        !self.is_never_committed() && self.task_spots().all(Spot::is_writable)
    }

    /// Whether a symlink here would redirect files that the host runs unasked.
    pub fn holds_host_run_files(&self) -> bool {
        self.own().holds_host_run_files()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Hold;
    use crate::Operation::*;

    const FILE: bool = false;
    const FOLDER: bool = true;

    fn place(rules: &str, path: &str) -> Place {
        let mount: Mount = toml::from_str(&format!("store = '.'\n{}", rules.replace("; ", "\n"))).unwrap();
        Policy::new(&mount).unwrap().place(&RelPath::new(path.as_bytes()).unwrap())
    }

    #[test]
    fn decisions() {
        let scoped =
            "read = ['**']; write = ['src', '!src/generated']; scratch = ['target']; hide = ['*.db', '!ok.db']";
        let narrow = "read = ['docs/api', 'crates/*/README.md']; modify = ['app/main.c']; create = ['out/logs']";
        let cases = [
            (scoped, "README.md", Read { folder: FILE }, Ok(())),
            (scoped, "README.md", Modify, Err(Refusal::ReadOnly)),
            (scoped, "src/a/b.rs", Delete, Ok(())),
            (scoped, "SRC/a.rs", Modify, Err(Refusal::ReadOnly)),
            (scoped, "src2/a.rs", Modify, Err(Refusal::ReadOnly)),
            (scoped, "src/generated/a.rs", Modify, Err(Refusal::ReadOnly)),
            (scoped, "src/Generated/a.rs", Modify, Err(Refusal::ReadOnly)),
            (scoped, "src/generated", Create { folder: FOLDER }, Err(Refusal::ReadOnly)),
            (scoped, "src/generated/new", CreateInOwnFolder, Err(Refusal::ReadOnly)),
            (scoped, "docs/new.md", Create { folder: FILE }, Err(Refusal::ReadOnly)),
            (scoped, "targetXa9", Create { folder: FOLDER }, Ok(())),
            (scoped, "src/deep/x.DB", Read { folder: FILE }, Err(Refusal::Hidden)),
            (scoped, "src/x.db/inside", UseOwn, Err(Refusal::Hidden)),
            (scoped, "src/ok.db", Read { folder: FILE }, Ok(())),
            (scoped, "src/OK.db", Read { folder: FILE }, Err(Refusal::Hidden)),
            (scoped, ".git/index.lock", Create { folder: FILE }, Ok(())),
            (scoped, "docs/.git", Create { folder: FOLDER }, Err(Refusal::ReadOnly)),
            ("read = ['**']", ".git/config", Modify, Err(Refusal::ReadOnly)),
            (narrow, "docs", Read { folder: FOLDER }, Ok(())),
            (narrow, "docs", Read { folder: FILE }, Err(Refusal::NotGranted)),
            (narrow, "docs/other", Read { folder: FOLDER }, Err(Refusal::NotGranted)),
            (narrow, "crates/a/README.md", Read { folder: FILE }, Ok(())),
            (narrow, "crates/a/b/README.md", Read { folder: FILE }, Err(Refusal::NotGranted)),
            (narrow, "app/main.c", Delete, Err(Refusal::ReadOnly)),
            (narrow, "app/.main.c.swp", Create { folder: FILE }, Ok(())),
            (narrow, "out", Create { folder: FOLDER }, Ok(())),
            (narrow, "out/logs/old", Modify, Err(Refusal::ReadOnly)),
            ("read = ['**']; hide = ['caf\u{e9}/']", "a/CAFE\u{301}/x", Read { folder: FILE }, Err(Refusal::Hidden)),
            ("read = ['**']; hide = ['./top']", "a/top", Read { folder: FILE }, Ok(())),
            ("read = ['a/**/z']", "a/z", Read { folder: FILE }, Ok(())),
            ("read = ['**']; hide = ['a*z']", "a\nz", Read { folder: FILE }, Err(Refusal::Hidden)),
            ("read = ['**']; hide = ['a*']", "ab.", Read { folder: FILE }, Err(Refusal::Hidden)),
        ];
        for (rules, path, operation, expected) in cases {
            assert_eq!(place(rules, path).decide(operation).map(drop), expected, "{operation:?} {path} under {rules}");
        }
    }

    #[test]
    fn landings() {
        let all = "write = ['**', '.vscode/settings.json']; scratch = ['target']; review = ['Cargo.toml']";
        let cases = [
            (all, "src/a.rs", Landing::Lands),
            (all, "target/a", Landing::Scratch),
            (all, "cargo.TOML", Landing::Held(Hold::Review)),
            (all, "a/.github/workflows/ci.yml", Landing::Held(Hold::HostRuns)),
            (all, ".github/CODEOWNERS", Landing::Lands),
            (all, ".vscode/settings.json", Landing::Lands),
            (all, ".vscode/tasks.json", Landing::Held(Hold::HostRuns)),
            (all, "a/.GIT/hooks/x", Landing::Git),
            (all, ".g\u{200c}it/config", Landing::Git),
            ("write = ['.git/config']", ".git/config", Landing::Git),
            ("write = ['src']", "src/.envrc", Landing::Held(Hold::HostRuns)),
            ("write = ['src']", "stray", Landing::Held(Hold::OutOfScope)),
        ];
        for (rules, path, expected) in cases {
            assert_eq!(place(rules, path).landing(Modify), expected, "{path} under {rules}");
        }
    }

    #[test]
    fn secrets_give_way_only_to_their_literal_name() {
        let rules = "read = ['**', 'app', '.env.test', '.aws/config', '*.key']";
        let cases = [
            (".env", FILE, Secrecy::Secret),
            ("app/.ENV.local", FILE, Secrecy::Secret),
            ("tls.key", FILE, Secrecy::Secret),
            (".env.test", FILE, Secrecy::Public),
            (".aws", FOLDER, Secrecy::Public),
            (".aws/config", FILE, Secrecy::Public),
            (".aws/credentials", FILE, Secrecy::Secret),
            ("cacert.pem", FILE, Secrecy::SecretIfKey),
            ("environment", FILE, Secrecy::Public),
        ];
        for (path, folder, expected) in cases {
            assert_eq!(place(rules, path).secrecy(folder), expected, "{path}");
        }
    }
}
