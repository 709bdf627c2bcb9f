//! What one table of rules and the built-in protections allow at a path.
//!
//! A list names a path when one of its patterns covers it and none of its exceptions does, so
//! order never matters. Whatever restricts also matches other letter cases and Unicode forms;
//! whatever grants matches exact bytes.

use crate::builtin;
use crate::decision::{Allowed, Hold, Landing, Operation, Refusal, Secrecy};
use crate::manifest::Mount;
use crate::matcher::{Cursor, Matcher, Tags, fold};

const READ: Tags = 1 << 0;
const WRITE: Tags = 1 << 1;
const CREATE: Tags = 1 << 2;
const MODIFY: Tags = 1 << 3;
const DELETE: Tags = 1 << 4;
const SCRATCH: Tags = 1 << 5;
const REVIEW: Tags = 1 << 6;
const HIDE: Tags = 1 << 7;
const WITHDRAWN: Tags = 1 << 10;
const ASK: Tags = 1 << 11;
const UNHIDE: Tags = 1 << 12;
/// Granting patterns with no wildcard, to which built-in protections give way.
const LITERAL_READ: Tags = 1 << 8;
const LITERAL_WRITE: Tags = 1 << 9;
/// A list's exceptions carry its tag, shifted by this much.
const EXCEPTION_SHIFT: u32 = 16;

const ANY_CHANGE: Tags = WRITE | SCRATCH | REVIEW;
const WRITING: Tags = ANY_CHANGE | CREATE | MODIFY | DELETE;
const GRANTING: Tags = READ | WRITING;

/// One table of rules, compiled.
pub(crate) struct Rules {
    exact: Matcher,
    folded: Matcher,
    granted: Tags,
    restricts_reading: bool,
    is_uniform: bool,
}

/// What the rules say of one path.
#[derive(Debug, Clone)]
pub(crate) struct Spot {
    exact: Cursor,
    folded: Cursor,
    builtin: Cursor,
    /// The built-in classes in force, after literal rules have lifted theirs.
    classes: Tags,
    /// The folder above has some name that the task may write.
    beside_writable: bool,
    /// Inside a git folder, on a mount where the task may write something.
    in_private_git: bool,
}

impl Rules {
    pub fn new(mount: &Mount) -> Result<Self, globset::Error> {
        let lists = mount
            .lists()
            .into_iter()
            .zip([READ, WRITE, CREATE, MODIFY, DELETE, SCRATCH, REVIEW, HIDE, WITHDRAWN, ASK, UNHIDE]);
        let (mut exact, mut folded, mut granted, mut excepted) = (Vec::new(), Vec::new(), 0, 0);
        for ((key, patterns), list) in lists {
            for pattern in patterns {
                let any_depth = (list & (HIDE | ASK) != 0 && pattern.is_bare()).then_some("**");
                let segments = || any_depth.into_iter().chain(pattern.segments());
                let (tag, restricts) = if pattern.is_exception() {
                    excepted |= list;
                    (list << EXCEPTION_SHIFT, list & (HIDE | ASK) == 0)
                } else {
                    granted |= list;
                    (list, list & (HIDE | WITHDRAWN | ASK | SCRATCH | REVIEW) != 0)
                };
                let literal = match tag {
                    READ if pattern.is_literal() => LITERAL_READ,
                    WRITE | CREATE | MODIFY | DELETE if pattern.is_literal() => LITERAL_WRITE,
                    _ => 0,
                };
                let citation = format!("{key} {}", pattern.as_str());
                exact.push((segments().map(str::to_owned).collect(), tag | literal, citation.clone()));
                if restricts {
                    let fold_text = |text: &str| String::from_utf8_lossy(&fold(text.as_bytes())).into_owned();
                    folded.push((segments().map(fold_text).collect(), tag, citation));
                }
            }
        }
        let (exact, folded) = (Matcher::new(exact)?, Matcher::new(folded)?);
        let everywhere = exact.root().covered & !excepted;
        Ok(Self {
            exact,
            folded,
            granted,
            restricts_reading: granted & (HIDE | WITHDRAWN) != 0 || everywhere & GRANTING == 0,
            is_uniform: everywhere & ANY_CHANGE != 0 && granted & ASK == 0,
        })
    }

    /// Whether the manifest itself, built-in protections aside, keeps some path from the task.
    pub fn restricts_reading(&self) -> bool {
        self.restricts_reading
    }

    pub fn has_asks(&self) -> bool {
        self.granted & ASK != 0
    }

    /// The `ask` rule that makes opening a file at `place` wait for a person.
    pub fn cite_ask(&self, place: &Spot) -> Option<&str> {
        place
            .restricted_by(ASK)
            .then(|| self.exact.cite(&place.exact, ASK).or_else(|| self.folded.cite(&place.folded, ASK)))?
    }

    /// Whether the task may open and change everything that it can see.
    pub fn is_uniformly_writable(&self) -> bool {
        self.is_uniform
    }

    fn is_read_only(&self) -> bool {
        self.granted & WRITING == 0
    }

    /// The rule that led to `decision` on `operation` at `place`.
    pub fn cite(&self, place: &Spot, operation: Operation, decision: Result<Allowed, Refusal>) -> &str {
        let cite = |tags| self.exact.cite(&place.exact, tags).or_else(|| self.folded.cite(&place.folded, tags));
        let lists = match operation {
            Operation::Read { .. } => GRANTING,
            Operation::Create { .. } | Operation::CreateInOwnFolder => ANY_CHANGE | CREATE,
            Operation::Modify => ANY_CHANGE | MODIFY,
            Operation::Delete => ANY_CHANGE | DELETE,
            Operation::UseOwn => WRITING,
        };
        match decision {
            Ok(_) => cite(lists & !place.excepted()).unwrap_or("the task's own file"),
            Err(Refusal::Hidden) => cite(WITHDRAWN).or_else(|| cite(HIDE)).unwrap_or("built-in"),
            Err(_) => cite(lists << EXCEPTION_SHIFT).unwrap_or("no rule grants it"),
        }
    }

    pub fn cite_landing(&self, place: &Spot, operation: Operation) -> &str {
        let cite = |tags| self.exact.cite(&place.exact, tags).or_else(|| self.folded.cite(&place.folded, tags));
        let rule = match place.landing(operation) {
            Landing::Lands => Some(self.cite(place, operation, Ok(Allowed(())))),
            Landing::Scratch => cite(SCRATCH),
            Landing::Held(Hold::Review) => cite(REVIEW),
            Landing::Held(Hold::OutOfScope) => cite(WRITING << EXCEPTION_SHIFT),
            Landing::Held(_) | Landing::Git => builtin::MATCHER.cite(&place.builtin, builtin::HOST_RUNS | builtin::GIT),
        };
        rule.unwrap_or("no rule grants it")
    }

    pub fn root(&self) -> Spot {
        Spot {
            exact: self.exact.root(),
            folded: self.folded.root(),
            builtin: builtin::MATCHER.root(),
            classes: 0,
            beside_writable: false,
            in_private_git: false,
        }
    }

    /// The place of `name` inside `folder`.
    pub fn step(&self, folder: &Spot, name: &[u8]) -> Spot {
        let folded_name = fold(name);
        let (mut exact, mut folded) =
            (self.exact.step(&folder.exact, name), self.folded.step(&folder.folded, &folded_name));
        if exact.here & UNHIDE != 0 {
            exact.covered &= !HIDE;
            folded.covered &= !HIDE;
        }
        let builtin = builtin::MATCHER.step(&folder.builtin, &folded_name);
        let inherited = folder.classes & !(builtin::MAYBE_KEY | builtin::HOLDS_HOST_RUN);
        let mut classes = inherited | builtin.here;
        if exact.here & (LITERAL_READ | LITERAL_WRITE) != 0 {
            classes &= !(builtin::SECRET | builtin::MAYBE_KEY);
        }
        if exact.here & LITERAL_WRITE != 0 {
            classes &= !builtin::HOST_RUNS;
        }
        let writable_here = (folder.exact.next | folder.exact.covered) & !folder.excepted();
        Spot {
            exact,
            folded,
            builtin,
            classes,
            beside_writable: writable_here & WRITING & !DELETE != 0,
            in_private_git: folder.is_git() && !self.is_read_only(),
        }
    }
}

impl Spot {
    /// Without `strays`, only names that a rule grants may be made.
    pub fn decide(&self, operation: Operation, strays: bool) -> Result<Allowed, Refusal> {
        if self.is_hidden() {
            return Err(Refusal::Hidden);
        }
        let may = |list| self.in_private_git || self.granted_by(list | ANY_CHANGE);
        // Editors and compilers make temporary names beside the one they mean to write.
        let may_stray = strays && self.excepted() & WRITING == 0;
        let allowed = match operation {
            Operation::Read { folder } => {
                let visible = self.granted_by(GRANTING) || (folder && self.leads_to(GRANTING));
                return if visible { Ok(Allowed(())) } else { Err(Refusal::NotGranted) };
            }
            Operation::Create { folder } => {
                may(CREATE) || (folder && self.leads_to(CREATE | ANY_CHANGE)) || (self.beside_writable && may_stray)
            }
            Operation::CreateInOwnFolder => may(CREATE) || may_stray,
            Operation::Modify => may(MODIFY),
            Operation::Delete => may(DELETE),
            Operation::UseOwn => true,
        };
        if allowed { Ok(Allowed(())) } else { Err(Refusal::ReadOnly) }
    }

    /// Whether a change made by `operation` may be committed.
    pub fn landing(&self, operation: Operation) -> Landing {
        let in_scope = match operation {
            Operation::Create { folder } => {
                self.granted_by(WRITE | CREATE) || (folder && self.leads_to(WRITE | CREATE))
            }
            Operation::Modify => self.granted_by(WRITE | MODIFY),
            Operation::Delete => self.granted_by(WRITE | DELETE),
            Operation::Read { .. } | Operation::CreateInOwnFolder | Operation::UseOwn => false,
        };
        if self.is_git() {
            Landing::Git
        } else if self.restricted_by(SCRATCH) {
            Landing::Scratch
        } else if self.restricted_by(REVIEW) {
            Landing::Held(Hold::Review)
        } else if !in_scope {
            Landing::Held(Hold::OutOfScope)
        } else if self.classes & builtin::HOST_RUNS != 0 {
            Landing::Held(Hold::HostRuns)
        } else {
            Landing::Lands
        }
    }

    pub fn secrecy(&self, folder: bool) -> Secrecy {
        if self.is_git() || (folder && self.exact.below & (LITERAL_READ | LITERAL_WRITE) != 0) {
            Secrecy::Public
        } else if self.classes & builtin::SECRET != 0 {
            Secrecy::Secret
        } else if self.classes & builtin::MAYBE_KEY != 0 && !folder {
            Secrecy::SecretIfKey
        } else {
            Secrecy::Public
        }
    }

    /// Whether every operation is refused here, even on what the task made itself.
    fn is_hidden(&self) -> bool {
        self.restricted_by(HIDE)
            || (self.exact.covered | self.folded.covered) & WITHDRAWN != 0
            || self.classes & builtin::STAGING != 0
    }

    pub fn cite_secrecy(&self) -> &'static str {
        builtin::MATCHER.cite(&self.builtin, builtin::SECRET | builtin::MAYBE_KEY).unwrap_or("built-in")
    }

    /// Whether the path is a git folder or lies in one.
    pub fn is_git(&self) -> bool {
        self.classes & builtin::GIT != 0
    }

    pub fn is_writable(&self) -> bool {
        self.granted_by(WRITING)
    }

    /// Whether a symlink here would redirect files that the host runs unasked.
    pub fn holds_host_run_files(&self) -> bool {
        self.classes & builtin::HOLDS_HOST_RUN != 0
    }

    fn excepted(&self) -> Tags {
        (self.exact.covered | self.folded.covered) >> EXCEPTION_SHIFT
    }

    fn granted_by(&self, lists: Tags) -> bool {
        self.exact.covered & lists & !self.excepted() != 0
    }

    fn leads_to(&self, lists: Tags) -> bool {
        self.exact.below & lists & !self.excepted() != 0
    }

    fn restricted_by(&self, list: Tags) -> bool {
        let exceptions = self.exact.covered >> EXCEPTION_SHIFT;
        (self.exact.covered | self.folded.covered) & list & !exceptions != 0
    }
}
