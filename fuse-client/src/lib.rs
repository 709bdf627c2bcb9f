//! The sandbox's side of a mount: mounts FUSE and hands the connection to the broker.
//!
//! It holds no policy. File operations go from the kernel to the broker, or it relays them unread.

mod attachment;
mod device;
mod error;
mod foreground;
mod line;
mod relay;

pub use attachment::{Attachment, News, Owner};
pub use device::Device;
pub use error::MountError;
pub use foreground::{MountArgs, read_token};
pub use leasefs_proto::socket;
pub use leasefs_proto::v1::sandbox_event::Stopped;
pub use line::Line;
