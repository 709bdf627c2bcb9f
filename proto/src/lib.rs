//! The broker's two protocols: gRPC for control, and framed messages for attaching a mount.

pub mod socket;

pub mod v1 {
    tonic::include_proto!("leasefs.v1");
}

/// For gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The sockets' names in the state folder.
pub const CONTROL_SOCKET: &str = "control.sock";
pub const ATTACH_SOCKET: &str = "attach.sock";
/// The one file in the folder that a task's `notice` names.
pub const RIGHTS_FILE: &str = "rights.txt";
