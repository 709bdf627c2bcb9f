//! `completions` and `man`.

use std::path::Path;

use clap::CommandFactory;

use crate::args::Args;
use crate::failure::{Failure, Result};
use crate::output::style::print;

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Args::command(), "leasefs", &mut script);
    Ok(print(&String::from_utf8_lossy(&script))?)
}

pub fn pages(folder: &Path) -> Result<()> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Args::command(), folder));
    written.map_err(|error| Failure::new(format!("cannot write the man pages to {}: {error}", folder.display())))
}
