//! The kernels that `cargo xtask setup vm` unpacks.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// One of Debian's cloud kernels.
#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    /// Too old.
    Linux5_10,
    Linux6_1,
    Linux6_12,
    /// With programs of its own in `/usr`.
    Arm64,
}

impl Kernel {
    /// How the kernel's release, as `uname -r` prints it, begins.
    pub fn release_prefix(self) -> &'static str {
        match self {
            Self::Linux5_10 => "5.10.",
            Self::Linux6_1 => "6.1.",
            Self::Linux6_12 | Self::Arm64 => "6.12.",
        }
    }

    pub(super) fn find(self, tools: &Path) -> Result<Image> {
        let (folder, need) = match self {
            Self::Linux5_10 => ("old-kernel", "old-kernel"),
            Self::Arm64 => ("arm64", "arm64"),
            _ => ("kernels", "vm"),
        };
        let root = tools.join(folder);
        let release = fs::read_dir(root.join("lib/modules"))
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .find(|release| release.starts_with(self.release_prefix()))
            .with_context(|| {
                format!(
                    "no {self:?} in {}: run `cargo xtask setup {need}`",
                    root.display()
                )
            })?;
        let usr = matches!(self, Self::Arm64).then(|| root.join("usr"));
        Ok(Image { root, release, usr })
    }
}

pub(super) struct Image {
    root: PathBuf,
    release: String,
    /// In place of the host's, for another architecture.
    pub usr: Option<PathBuf>,
}

impl Image {
    pub fn vmlinuz(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn modules(&self) -> PathBuf {
        self.root.join("lib/modules")
    }

    /// The files to load for `modules`, dependencies first. Built-in modules need none.
    pub fn module_files(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let plan = Command::new("modprobe")
            .args([
                "--show-depends",
                "--config=/dev/null",
                "--set-version",
                &self.release,
                "--dirname",
            ])
            .arg(&self.root)
            .arg("--all")
            .args(modules)
            .output()
            .context("cannot run modprobe")?;
        ensure!(
            plan.status.success(),
            "{}",
            String::from_utf8_lossy(&plan.stderr)
        );
        let mut files = Vec::new();
        for line in String::from_utf8(plan.stdout)?.lines() {
            let file = line
                .strip_prefix("insmod ")
                .map(|path| PathBuf::from(path.trim_end()));
            files.extend(file.filter(|file| !files.contains(file)));
        }
        Ok(files)
    }
}
