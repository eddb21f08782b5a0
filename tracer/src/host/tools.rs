//! Runs the node's own programs, which match its kernel and its daemons.

use std::{
    ffi::CString,
    io,
    path::{Path, PathBuf},
    process::Stdio,
};

use tokio::process::Command;
use tracer_core::model::net::NetnsId;

use super::netns::Namespaces;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone)]
pub struct Tools {
    pub namespaces: Namespaces,
    /// Where the node's files are.
    pub host_root: PathBuf,
}

impl Tools {
    /// Runs one of the node's programs in a namespace, and returns its output.
    pub async fn run(
        &self,
        netns: NetnsId,
        program: &str,
        arguments: Vec<String>,
    ) -> io::Result<String> {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("PATH", PATH).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        if self.host_root != Path::new("/") {
            let root = CString::new(self.host_root.as_os_str().as_encoded_bytes())?;
            // SAFETY: between fork and exec this makes two system calls, and allocates nothing.
            unsafe {
                command.pre_exec(move || {
                    Ok(nix::unistd::chroot(root.as_c_str())
                        .and_then(|()| nix::unistd::chdir(c"/"))?)
                })
            };
        }
        let output = self.namespaces.enter(netns, || command.spawn())?.wait_with_output().await?;
        if !output.status.success() {
            return Err(io::Error::other(format!("{program} ended with {}", output.status)));
        }
        Ok(String::from_utf8(output.stdout)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
    }
}
