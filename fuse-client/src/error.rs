use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error("cannot open /dev/fuse: {0}\n{hint}", hint = device_hint(.0))]
    Device(io::Error),
    #[error("cannot mount at {}: {cause}", .at.display())]
    Mount { at: PathBuf, cause: io::Error },
    #[error("{} overlaps {}, where the task's files come from\nMount on a folder outside it.", .at.display(), .store.display())]
    OverStore { at: PathBuf, store: PathBuf },
    #[error("cannot run fusermount3, which mounts for users other than root: {0}\nInstall the fuse3 package.")]
    NoHelper(io::Error),
    #[error("fusermount3 failed: {0}")]
    Helper(String),
    #[error("cannot read the token in {}: {cause}", .file.display())]
    TokenFile { file: PathBuf, cause: io::Error },
    #[error("cannot talk to the broker: {0}")]
    Broker(#[from] io::Error),
    #[error(
        "cannot reach the broker at {address}: {cause}\nCheck that it runs and listens there. With TLS, its certificate must name that host and be signed by --ca."
    )]
    Unreachable { address: String, cause: io::Error },
    #[error("a broker over TLS has to be checked\nName the authority that signed its certificate, with --ca FILE.")]
    NoAuthority,
    #[error("cannot use {} as the broker's authority: {cause}", .file.display())]
    Authority { file: PathBuf, cause: String },
    /// The broker refused the mount or ended it, for this reason.
    #[error("{0}")]
    Ended(String),
    #[error("the workspace was unmounted")]
    Unmounted,
}

fn device_hint(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => {
            "FUSE is closed to this user. Open it as most systems do, with `sudo chmod 666 /dev/fuse`; \
             start a container with `--device /dev/fuse`."
        }
        _ => {
            "FUSE is not available here. Load it with `sudo modprobe fuse`; \
             start a container with `--device /dev/fuse`."
        }
    }
}
