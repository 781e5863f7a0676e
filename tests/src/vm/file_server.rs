//! virtiofsd, which serves the host's files to one guest.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// Passed to the releases that know them. overlayfs cannot cross an announced submount.
const NEWER_FLAGS: [&str; 2] = ["--no-announce-submounts", "--readonly"];

pub struct FileServer(Child);

impl FileServer {
    pub fn start(tools: &Path, socket: &Path, log: File) -> Result<Self> {
        let program = ["root/usr/libexec/virtiofsd", "root/usr/lib/qemu/virtiofsd"]
            .map(|path| tools.join(path))
            .into_iter()
            .find(|path| path.exists())
            .context("no virtiofsd: run `cargo xtask setup vm`")?;
        let help = Command::new(&program).arg("--help").output()?.stdout;
        let help = String::from_utf8_lossy(&help);
        // Handed a socket that already listens, so qemu need not wait for it.
        let listener = OwnedFd::from(UnixListener::bind(socket)?);
        let server = Command::new(program)
            .args([
                "--fd=0",
                "--rlimit-nofile=0",
                "-o",
                "source=/,sandbox=chroot,cache=always",
            ])
            .args(NEWER_FLAGS.iter().filter(|flag| help.contains(**flag)))
            .stdin(listener)
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()?;
        Ok(Self(server))
    }
}

impl Drop for FileServer {
    fn drop(&mut self) {
        // It has usually ended by itself, when qemu hung up.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
