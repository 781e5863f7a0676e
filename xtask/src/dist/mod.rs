//! `cargo xtask dist`: static binaries, packed as tarballs and as one image, and the chart.

mod image;

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, announce};
use crate::setup::{Need, aim_at, provide};
use crate::tasks::{built, cargo, workspace};
use crate::tools::{Tools, remove_folder};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

#[derive(Clone, Copy)]
pub struct Options {
    is_debug: bool,
    /// Only for this machine's architecture.
    is_native: bool,
}

impl Options {
    pub fn parse(flags: &[&str]) -> Option<Self> {
        flags
            .iter()
            .all(|it| ["--debug", "--native"].contains(it))
            .then(|| Self {
                is_debug: flags.contains(&"--debug"),
                is_native: flags.contains(&"--native"),
            })
    }
}

pub fn build(tools: &Tools, options: Options) -> Result<()> {
    provide(tools, &[Need::Build])?;
    let others = ARCHITECTURES
        .into_iter()
        .filter(|it| *it != ARCH && !options.is_native);
    let mut binaries = Vec::new();
    for architecture in [ARCH].into_iter().chain(others) {
        binaries.push((architecture, compile(tools, architecture, options)?));
    }

    let dist = built("dist", "")?;
    let staging = dist.join("staging");
    remove_folder(&dist)?;
    let companions = staging.join("companions");
    copy(&binaries[0].1, &companions.join("byway"))?;
    copy_licences(&companions)?;
    add_companions(&companions)?;
    let mut files = vec![
        format!("byway-{VERSION}.image.tar"),
        format!("byway-{VERSION}.tgz"),
    ];
    image::write(&binaries, &staging, &dist.join(&files[0]))?;
    copy_folder(
        &workspace().join("deploy/helm/byway"),
        &staging.join("chart/byway"),
    )?;
    pack(&staging.join("chart"), &dist.join(&files[1]))?;
    for (architecture, binary) in &binaries {
        let name = format!("byway-{VERSION}-{architecture}-linux");
        let (contents, tarball) = (staging.join(&name), format!("{name}.tar.gz"));
        copy_folder(&companions, &contents.join(&name))?;
        copy(binary, &contents.join(&name).join("byway"))?;
        pack(&contents, &dist.join(&tarball))?;
        files.push(tarball);
    }
    remove_folder(&staging)?;

    let sums = Command::new("sha256sum")
        .args(&files)
        .current_dir(&dist)
        .read()?;
    fs::write(dist.join("SHA256SUMS"), sums)?;
    for file in files {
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
fn compile(tools: &Tools, architecture: &str, options: Options) -> Result<PathBuf> {
    announce(&format!("Building a static binary for {architecture}"));
    let mut cargo = cargo(tools, "rustc --locked --package byway --bin byway");
    let mut folder = if options.is_debug { "debug" } else { "release" }.to_owned();
    cargo.args((!options.is_debug).then_some("--release"));
    if architecture != ARCH {
        folder = format!("{}/{folder}", aim_at(architecture, &mut cargo)?);
    }
    cargo
        .args(["--", "-Ctarget-feature=+crt-static", "-Cstrip=symbols"])
        .run()?;
    built(&folder, "byway")
}

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.with_file_name(""))?;
    Command::new("cp").arg("--archive").args([from, to]).run()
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
