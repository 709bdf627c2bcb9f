//! The broker's end of a relay. It stands in for a client on this kernel: the adapter gets a socket
//! in place of the FUSE device, and the session another in place of the attach socket.

mod listen;
mod pump;

pub use listen::{Settings, listen};
pub use pump::{Pump, resume};
