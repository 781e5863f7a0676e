//! `cargo xtask dist`: a static binary, packed as a tarball and as an image.

mod image;

use std::env::consts::ARCH;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, announce};
use crate::setup::{Need, provide};
use crate::tasks::{built, cargo, workspace};
use crate::tools::{Tools, remove_folder};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

pub enum Profile {
    Release,
    Debug,
}

pub fn build(tools: &Tools, profile: Profile) -> Result<()> {
    provide(tools, &[Need::Build])?;
    let (profile, folder) = match profile {
        Profile::Release => ("release", "release"),
        Profile::Debug => ("dev", "debug"),
    };
    announce("Building a static binary");
    // Only the last step gets the flag, so the dependencies are those of any other build.
    cargo(tools, "rustc --locked --package byway --bin byway")
        .args(["--profile", profile])
        .args(["--", "-Ctarget-feature=+crt-static", "-Cstrip=symbols"])
        .run()?;
    let binary = built(folder, "byway")?;

    let dist = built("dist", "")?;
    let staging = dist.join("staging");
    remove_folder(&dist)?;
    let name = format!("byway-{VERSION}-{ARCH}-linux");
    let (tarball, image) = (format!("{name}.tar.gz"), format!("{name}.image.tar"));

    let contents = staging.join("tarball");
    copy(&binary, &contents.join(&name).join("byway"))?;
    copy_licences(&contents.join(&name))?;
    pack(&contents, &dist.join(&tarball))?;
    image::write(&binary, &staging, &dist.join(&image))?;
    remove_folder(&staging)?;

    let sums = Command::new("sha256sum")
        .args([&tarball, &image])
        .current_dir(&dist)
        .read()?;
    fs::write(dist.join("SHA256SUMS"), sums)?;
    for file in [tarball, image] {
        println!("{}", dist.join(file).display());
    }
    Ok(())
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.with_file_name(""))?;
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    Ok(())
}

fn copy_licences(folder: &Path) -> Result<()> {
    LICENCES
        .iter()
        .try_for_each(|name| copy(&workspace().join(name), &folder.join(name)))
}

/// The same files give the same bytes, whoever packs them and when.
fn pack(folder: &Path, archive: &Path) -> Result<()> {
    let mut names = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<Result<Vec<_>>>()?;
    names.sort();
    Command::new("tar")
        .args(["--create", "--auto-compress", "--sort=name", "--mtime=@0"])
        .args(["--owner=0", "--group=0", "--numeric-owner"])
        .args(["--mode=u=rwX,go=rX", "--file"])
        .arg(archive)
        .args(names)
        .current_dir(folder)
        .run()
}
