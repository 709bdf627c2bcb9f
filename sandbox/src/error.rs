use std::fs;
use std::io;

use leasefs_fuse_client::MountError;

#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    #[error("cannot {step}: {cause}")]
    Step { step: String, cause: io::Error },
    #[error("cannot make the sandbox's namespaces: {0}\n{hint}", hint = namespace_hint(&setting))]
    Namespaces(io::Error),
    #[error(transparent)]
    Mount(#[from] MountError),
    /// Another of the sandbox's processes failed, and this is its message.
    #[error("{0}")]
    Reported(String),
}

pub type Result<T, E = SandboxError> = std::result::Result<T, E>;

pub trait Step<T> {
    fn step(self, step: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: impl Into<String>) -> Result<T> {
        self.map_err(|cause| SandboxError::Step { step: step.into(), cause: cause.into() })
    }
}

fn setting(name: &str) -> Option<String> {
    fs::read_to_string(format!("/proc/sys/{name}")).ok().map(|value| value.trim().to_owned())
}

fn namespace_hint(setting: &dyn Fn(&str) -> Option<String>) -> String {
    let is = |name, value| setting(name).as_deref() == Some(value);
    if is("user/max_user_namespaces", "0") {
        "User namespaces are switched off. Turn them on: sudo sysctl user.max_user_namespaces=15000".into()
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "User namespaces are for root only here. Open them: sudo sysctl kernel.unprivileged_userns_clone=1".into()
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        let program = std::env::current_exe().unwrap_or_else(|_| "/usr/bin/leasefs".into());
        format!(
            "AppArmor restricts user namespaces here, as Ubuntu does since 24.04. Allow them for leasefs:\n  \
             echo 'abi <abi/4.0>, profile leasefs \"{}\" flags=(unconfined) {{ userns, }}' | sudo tee /etc/apparmor.d/leasefs\n  \
             sudo apparmor_parser -r /etc/apparmor.d/leasefs",
            program.display()
        )
    } else {
        "User namespaces are refused here, as in a chroot or a default container. Run leasefs on the host, or start \
         the container with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined \
         --security-opt systempaths=unconfined --device /dev/fuse`."
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_refusing_namespaces_gets_its_own_fix() {
        let cases = [
            ("kernel/apparmor_restrict_unprivileged_userns", "1", "apparmor_parser"),
            ("kernel/unprivileged_userns_clone", "0", "unprivileged_userns_clone=1"),
            ("user/max_user_namespaces", "0", "max_user_namespaces=15000"),
            ("user/max_user_namespaces", "500", "container"),
        ];
        for (name, value, fix) in cases {
            assert!(namespace_hint(&|asked| (asked == name).then(|| value.into())).contains(fix), "{name}");
        }
    }
}
