//! Carries FUSE messages between a client and a broker that share no kernel.

mod address;
mod link;
mod wire;

use std::time::Duration;

pub use address::Address;
pub use link::{Kind, Link};
pub use wire::Wire;

/// The most that one read or write moves. It fits a datagram at Linux's default buffer size.
pub const MAX_TRANSFER_BYTES: u32 = 128 << 10;
pub const MAX_MESSAGE_BYTES: usize = MAX_TRANSFER_BYTES as usize + 4096;
pub const PATIENCE: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(600);

/// A notification that no kernel knows: its length, its code, and no request. The client answers
/// it with [`Kind::Caught`] once its kernel has taken all earlier notifications.
pub const CATCH_UP: [u8; 16] = *b"\x10\0\0\0lfs\x7f\0\0\0\0\0\0\0\0";
