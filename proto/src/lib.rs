//! The broker's two protocols: gRPC for control, and framed messages for attaching a mount.

pub mod relay;
pub mod socket;

pub mod v1 {
    tonic::include_proto!("leasefs.v1");
}

pub mod etcd {
    tonic::include_proto!("etcdserverpb");
}

/// For gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// Each answer has the broker's version in this header.
pub const VERSION_HEADER: &str = "leasefs-version";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The sockets' names in the state folder.
pub const CONTROL_SOCKET: &str = "control.sock";
pub const ATTACH_SOCKET: &str = "attach.sock";
/// The one file in the folder that a task's `notice` names.
pub const RIGHTS_FILE: &str = "rights.txt";

/// Where the broker's proxy listens, on a sandbox's loopback. It is above the ports that Linux hands out.
pub const PROXY_PORT: u16 = 61080;
/// In a task's notice folder: the host's certificate authorities, and the sandbox's own.
pub const AUTHORITIES_FILE: &str = "authorities.pem";
/// The `rule` on the record of a connection to a host that the manifest does not list.
pub const UNLISTED_HOST: &str = "no rule allows the host";

impl v1::RevokeResponse {
    /// Adds what another broker did.
    pub fn absorb(&mut self, other: Self) {
        self.tasks.extend(other.tasks);
        self.unstopped.extend(other.unstopped);
        self.exports.extend(other.exports);
    }
}

/// What all of leasefs's TLS runs on.
#[allow(deprecated, reason = "the other provider is a second, far larger C library")]
pub fn cryptography() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
