//! What people and programs read. Names and contents come from a sandbox, so everything that is
//! meant for a person passes through `leasefs_schema::text`.

pub mod audit;
pub mod changes;
pub mod json;
pub mod pager;
pub mod patch;
pub mod progress;
pub mod style;
pub mod tasks;
