//! Packages from conda-forge, for what distributions lack or carry in other versions.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use super::apt;
use crate::process::{Run, announce, find_program};
use crate::tools::{Tools, remove_folder};

const MICROMAMBA_URL: &str = "https://github.com/mamba-org/micromamba-releases/releases/download/2.9.0-0/micromamba-linux-64";
const MICROMAMBA_SHA256: &str = "366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3";

pub enum Dependencies {
    Include,
    Skip,
}

/// Makes `<tools>/<folder>` a prefix that holds `packages`.
pub fn provide(
    tools: &Tools,
    folder: &str,
    packages: &[&str],
    dependencies: Dependencies,
) -> Result<PathBuf> {
    let recipe = packages.join(" ");
    tools.install_once(folder, &recipe, |prefix| {
        let mut create = Command::new(micromamba(tools)?);
        announce(&format!(
            "Fetching from conda-forge into {}: {recipe}",
            prefix.display()
        ));
        let cache = tools.join("conda-cache");
        create
            .args([
                "create",
                "--yes",
                "--quiet",
                "--override-channels",
                "--channel",
                "conda-forge",
            ])
            .arg("--prefix")
            .arg(prefix)
            .args(packages)
            .env("MAMBA_ROOT_PREFIX", &cache)
            // micromamba lists each prefix that it makes under the home folder.
            .env("MAMBA_REGISTER_ENVS", "false");
        if let Dependencies::Skip = dependencies {
            create.arg("--no-deps");
        }
        create.run()?;
        remove_folder(&cache)
    })
}

fn micromamba(tools: &Tools) -> Result<PathBuf> {
    if let Some(installed) = find_program("micromamba") {
        return Ok(installed);
    }
    ensure!(
        cfg!(target_arch = "x86_64"),
        "put micromamba on PATH: set-up fetches it only for x86-64"
    );
    let folder = tools.install_once("micromamba", MICROMAMBA_SHA256, |folder| {
        apt::install(&["ca-certificates", "curl"])?;
        announce(&format!("Fetching {MICROMAMBA_URL}"));
        let program = folder.join("micromamba");
        Command::new("curl")
            .args([
                "--fail",
                "--location",
                "--progress-bar",
                "--create-dirs",
                MICROMAMBA_URL,
                "--output",
            ])
            .arg(&program)
            .run()?;
        let digest = Command::new("sha256sum").arg(&program).read()?;
        ensure!(
            digest.starts_with(MICROMAMBA_SHA256),
            "{MICROMAMBA_URL} has the wrong checksum: put micromamba on PATH instead"
        );
        Ok(fs::set_permissions(program, Permissions::from_mode(0o755))?)
    })?;
    Ok(folder.join("micromamba"))
}
