//! `cargo xtask dist`: a static binary, packed as a tarball and as an image.

mod image;

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::symlink;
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
    compile(tools, profile).run()?;
    let binary = built(folder, "byway")?;

    let dist = built("dist", "")?;
    let staging = dist.join("staging");
    remove_folder(&dist)?;
    let name = format!("byway-{VERSION}-{ARCH}-linux");
    let (tarball, image) = (format!("{name}.tar.gz"), format!("{name}.image.tar"));

    let contents = staging.join("tarball");
    copy(&binary, &contents.join(&name).join("byway"))?;
    copy_licences(&contents.join(&name))?;
    add_companions(&contents.join(&name))?;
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

/// The plugin's links, and what the binary in `folder` writes about itself, laid out as in `/usr/share`.
fn add_companions(folder: &Path) -> Result<()> {
    for link in ["kubectl-byway", "kubectl_complete-byway"] {
        symlink("byway", folder.join(link))?;
    }
    let share = folder.join("share");
    let mut man = Command::new(folder.join("byway"));
    man.arg("man").arg(share.join("man/man1")).run()?;
    for program in ["byway", "kubectl-byway"] {
        for (shell, file) in [
            ("bash", format!("bash-completion/completions/{program}")),
            ("fish", format!("fish/vendor_completions.d/{program}.fish")),
            ("zsh", format!("zsh/site-functions/_{program}")),
        ] {
            let mut completion = Command::new(folder.join(program));
            let script = completion.args(["completion", shell]).read()?;
            let file = share.join(file);
            fs::create_dir_all(file.with_file_name(""))?;
            fs::write(file, format!("{}\n", script.trim_end()))?;
        }
    }
    Ok(())
}

/// Only the last step gets the flag, so the dependencies are those of any other build.
fn compile(tools: &Tools, profile: &str) -> Command {
    let mut cargo = cargo(tools, "rustc --locked --package byway --bin byway");
    cargo.args(["--profile", profile]);
    cargo.args(["--", "-Ctarget-feature=+crt-static", "-Cstrip=symbols"]);
    cargo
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
