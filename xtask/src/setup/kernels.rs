//! qemu, the kernels that the tests boot in it, and the servers that need those kernels.

use std::fs;
use std::os::unix::fs::symlink;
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

const ARM64_BASE: [&str; 9] = [
    "busybox-static",
    "coreutils",
    "dash",
    "grep",
    "kmod",
    "libgcc-s1",
    "linux-image-cloud-arm64",
    "mount",
    "util-linux",
];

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
    index_modules(tools, folder)
}

pub fn provide_old(tools: &Tools) -> Result<()> {
    tools
        .install_once("old-kernel", "bullseye", |folder| {
            apt::extract("bullseye", "linux-image-5.10.0-32-cloud-amd64", folder)?;
            index_modules(tools, folder)
        })
        .map(drop)
}

/// The host's programs cannot run in that guest, so it gets a `/usr` of its own.
pub fn provide_arm64(tools: &Tools) -> Result<()> {
    apt::unpack(tools, &["qemu-system-arm"])?;
    let packages = [&super::LAB_CLIENTS[..], &ARM64_BASE].concat().join(",");
    tools
        .install_once("arm64", &packages, |folder| {
            apt::extract_for("arm64", "trixie", &packages, folder)?;
            // The packages' scripts would make these.
            for (link, target) in [
                ("lib", "usr/lib"),
                ("usr/bin/nc", "nc.openbsd"),
                ("usr/sbin/iptables", "iptables-nft"),
                ("usr/sbin/ip6tables", "ip6tables-nft"),
            ] {
                if !folder.join(link).is_symlink() {
                    symlink(target, folder.join(link))?;
                }
            }
            index_modules(tools, folder)
        })
        .map(drop)
}

fn index_modules(tools: &Tools, folder: &Path) -> Result<()> {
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
