//! leasefs as its users meet it: the real binary, real mounts and real tools. Run with `tests/run`.

mod api;
mod approvals;
mod audit;
mod broker;
mod commits;
mod conflicts;
mod crashes;
mod delegation;
mod display;
mod git;
mod host_edits;
mod launcher;
mod leases;
mod manual;
mod model;
mod posix;
mod quotas;
mod rules;
mod signing;
mod terminal;
mod tokens;
mod tools;
mod upgrades;
mod world;
