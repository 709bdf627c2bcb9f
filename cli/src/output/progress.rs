//! A bar for a long commit, on a terminal.

use indicatif::{ProgressFinish, ProgressStyle};
use leasefs_proto::v1::Progress;

/// Many small files take time too, so each counts as this much.
const BYTES_PER_FILE: u64 = 32 << 10;

pub struct ProgressBar(indicatif::ProgressBar, std::time::Instant);

impl ProgressBar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{spinner} [{bar:24}] {wide_msg}")
            .expect("a valid template")
            .progress_chars("=> ");
        Self(
            indicatif::ProgressBar::new(1).with_style(style).with_finish(ProgressFinish::AndClear),
            std::time::Instant::now(),
        )
    }

    pub fn is_visible(&self) -> bool {
        !self.0.is_hidden()
    }

    pub fn show(&self, Progress { files, total_files, bytes, total_bytes }: Progress) {
        self.0.set_length((total_bytes + total_files * BYTES_PER_FILE).max(1));
        self.0.set_position(bytes + files * BYTES_PER_FILE);
        let size = bytesize::ByteSize;
        self.0.set_message(match total_files {
            0 => "checking the changes".into(),
            _ if files == total_files => "putting the files in place".into(),
            _ => {
                let rate = size((bytes as f64 / self.1.elapsed().as_secs_f64()) as u64);
                format!("{files} of {total_files} files, {} of {}, {rate}/s", size(bytes), size(total_bytes))
            }
        });
        self.0.tick();
    }
}
