//! The broker's own parsers, for the `fuzz` package.

use std::path::Path;

use leasefs_schema::RelPath;

pub use crate::egress::mask::Mask;
pub use crate::egress::proxy::destination;
pub use crate::fuse::is_well_formed;
use crate::overlay::{Body, Overlay, ROOT};
use crate::quota::Meter;
use crate::store::{Entry, Kind};

/// Replays the journal in `folder`, and reads what it describes.
pub fn open_overlay(folder: &Path) {
    let (root, meter) = (
        Entry::plain(Kind::Folder, false, Default::default()),
        Meter::new(Default::default(), Default::default(), None),
    );
    let Ok(overlay) = Overlay::open(folder, &root, meter) else { return };
    for (_, ino) in overlay.journaled_under(ROOT, &RelPath::root()).unwrap_or_default() {
        overlay.path(ino).ok();
        if let Ok(Body::File(content)) = overlay.node(ino).map(|node| &node.body) {
            overlay.reader().read(content, 0, 8192, &mut Vec::new()).expect("a replayed file can be read");
        }
    }
}
