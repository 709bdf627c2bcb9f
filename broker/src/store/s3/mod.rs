//! A bucket: plain objects at plain keys, with a hash and the execute bit in their metadata.

mod client;
mod credentials;
mod listing;
mod object;
mod publish;
mod transport;
mod version;
mod view;

pub use client::Client;
pub use view::Bucket;
