//! Grants or withdraws one path in a mount's rules.

use crate::manifest::Mount;
use crate::path::RelPath;
use crate::pattern::Pattern;
use crate::{Operation, Place, Policy, Refusal, Secrecy};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Amendment {
    Read,
    Write,
    Withdraw,
    /// Opening it no longer waits for a person.
    StopAsking,
}

const READ: Operation = Operation::Read { folder: false };

impl Mount {
    /// The error says why the rules cannot be made to have that effect.
    pub fn amend(&mut self, amendment: Amendment, path: &RelPath) -> Result<(), String> {
        if path.is_root() {
            return Err("name a path inside the mount; `leasefs revoke` takes all of it back".into());
        }
        let (literal, place) = (Pattern::literal(path)?, |mount: &Self, path: &RelPath| -> Result<Place, String> {
            Ok(Policy::new(mount).map_err(|error| error.to_string())?.place(path))
        });
        let exception = literal.as_exception();
        if amendment == Amendment::StopAsking {
            self.ask.push(exception);
            let policy = Policy::new(self).map_err(|error| error.to_string())?;
            return policy.cite_ask(&policy.place(path)).map_or(Ok(()), |rule| {
                Err(format!(
                    "`{rule}` is a rule of the task that this one was delegated from; approve without --always"
                ))
            });
        }
        self.withdrawn.retain(|pattern| *pattern != literal);
        if amendment == Amendment::Withdraw {
            self.withdrawn.push(literal);
            return Ok(());
        }

        let wanted = if amendment == Amendment::Write { Operation::Modify } else { READ };
        for outer in &self.within {
            let place = place(outer, path)?;
            if place.decide(wanted).is_err() || place.secrecy(false) == Secrecy::Secret {
                return Err(format!(
                    "the task that this one was delegated from lacks that right to {path}; allow it there first"
                ));
            }
        }
        let before = place(self, path)?;
        if before.decide(READ) == Err(Refusal::Hidden) {
            self.unhide.push(literal.clone());
        }
        let is_secret = before.secrecy(false) != Secrecy::Public;
        let was_readable = before.decide(READ).is_ok() && !is_secret;
        if amendment == Amendment::Write {
            self.writing_lists().for_each(|list| list.retain(|pattern| *pattern != exception));
            self.write.retain(|pattern| *pattern != literal);
            self.write.push(literal);
        } else if !was_readable {
            // A broad write rule must not turn the right to read a secret into the right to change it.
            if before.decide(READ) != Err(Refusal::NotGranted) || is_secret {
                self.writing_lists().filter(|list| !list.is_empty()).for_each(|list| list.push(exception.clone()));
            }
            self.read.push(literal);
        }

        for folder in path.ancestors() {
            if place(self, &folder)?.decide(Operation::Read { folder: true }).is_err() {
                return Err(format!(
                    "{path} lies in {folder}, which is hidden or withdrawn; allow that folder instead"
                ));
            }
        }
        place(self, path)?
            .decide(wanted)
            .map(drop)
            .map_err(|_| format!("an exception in the rules keeps {path} from the task; allow its folder likewise, or grant a new manifest"))
    }

    fn writing_lists(&mut self) -> impl Iterator<Item = &mut Vec<Pattern>> {
        [&mut self.write, &mut self.create, &mut self.modify, &mut self.delete, &mut self.scratch, &mut self.review]
            .into_iter()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn amended(rules: &str, allowed: &str, path: &str) -> Place {
        let mut mount: Mount = toml::from_str(rules).unwrap();
        mount.amend(Amendment::Read, &RelPath::new(allowed.as_bytes()).unwrap()).unwrap();
        Policy::new(&mount).unwrap().place(&RelPath::new(path.as_bytes()).unwrap())
    }

    #[test]
    fn allowing_a_path_takes_no_right_away_and_works_for_any_name() {
        assert!(amended("write = ['src/app']", "src", "src/app/a").decide(Operation::Modify).is_ok());
        assert!(amended("write = ['.aws/*']", ".aws", ".aws/credentials").decide(Operation::Modify).is_err());
        assert_eq!(amended("read = ['**']", "[id]/.env", "[id]/.env").secrecy(false), Secrecy::Public);
    }

    #[test]
    fn an_empty_alternative_counts() {
        assert!(amended("read = ['**']\nhide = ['prod.yml{,.bak}']", "a", "prod.yml").is_hidden());
    }

    #[test]
    fn an_amendment_names_its_path_and_no_other() {
        for name in ["a*", "[a]", "{a,b}", "a\\b", "a ", "!a", "a**b"] {
            let mut mount: Mount = toml::from_str("read = ['**']").unwrap();
            mount.amend(Amendment::Withdraw, &RelPath::new(name.as_bytes()).unwrap()).unwrap();
            let is_visible = |path: &str| {
                Policy::new(&mount).unwrap().place(&RelPath::new(path.as_bytes()).unwrap()).decide(READ).is_ok()
            };
            assert!(
                !is_visible(name) && is_visible("a") && is_visible("ab") && is_visible(&format!("d/{name}")),
                "{name}"
            );
        }
    }
}
