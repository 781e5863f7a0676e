//! qemu, the kernels that the tests boot in it, and the servers that need those kernels.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::apt;
use crate::process::{Run, announce};
use crate::tools::Tools;

/// Debian 12's metapackages for the newest revisions of Linux 6.1 and 6.12.
const KERNELS: &str = "linux-image-cloud-amd64,linux-image-6.12-cloud-amd64";
const QEMU: [&str; 5] = [
    "qemu-system-x86",
    "qemu-system-common",
    "qemu-system-data",
    "seabios",
    "busybox-static",
];
/// For the guests, whose kernels have its datapath.
const OPEN_VSWITCH: [&str; 2] = ["openvswitch-common", "openvswitch-switch"];

pub fn provide(tools: &Tools) -> Result<()> {
    apt::install(&["kmod"])?;
    apt::unpack(tools, &QEMU)?;
    apt::unpack(tools, &OPEN_VSWITCH)?;
    // Part of qemu up to its release 7, and a package of its own since.
    if !tools.join("root/usr/lib/qemu/virtiofsd").exists() {
        apt::unpack(tools, &["virtiofsd"])?;
    }
    tools
        .install_once("kernels", KERNELS, |folder| unpack_kernels(tools, folder))
        .map(drop)
}

fn unpack_kernels(tools: &Tools, folder: &Path) -> Result<()> {
    announce(&format!(
        "Unpacking Debian's 6.1 and 6.12 kernels into {}",
        folder.display()
    ));
    apt::extract("bookworm", KERNELS, folder)?;
    for modules in fs::read_dir(folder.join("lib/modules"))? {
        Command::new("depmod")
            .env("PATH", tools.search_path())
            .arg("--basedir")
            .arg(folder)
            .arg(modules?.file_name())
            .run()?;
    }
    Ok(())
}
