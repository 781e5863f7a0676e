//! The folder, outside the checkout, that holds fetched tools.

use std::env;
use std::fs::{self, File};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};

/// Folders with programs, in the order that they take on `PATH`.
const PROGRAM_FOLDERS: [&str; 14] = [
    "bin",
    "bpf-linker/bin",
    "coredns/bin",
    "resolvers/bin",
    "c-ares/bin",
    "kubernetes/bin",
    "helm/bin",
    "node/bin",
    "tailscale/bin",
    "kube-router/bin",
    "root/usr/bin",
    "root/usr/sbin",
    "root/bin",
    "root/usr/lib/openvswitch-switch",
];

pub struct Tools {
    folder: PathBuf,
}

impl Tools {
    pub fn locate() -> Result<Self> {
        let variable = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let folder = variable("BYWAY_TOOLS")
            .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("byway")))
            .or_else(|| Some(variable("HOME")?.join(".cache/byway")))
            .context("no home folder: set BYWAY_TOOLS to a folder for the tools")?;
        Ok(Self {
            folder: path::absolute(folder)?,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn join(&self, path: &str) -> PathBuf {
        self.folder.join(path)
    }

    /// `PATH` with the tools first, and with the `sbin` folders that a user's `PATH` may lack.
    pub fn search_path(&self) -> String {
        let own = PROGRAM_FOLDERS.map(|folder| self.join(folder).display().to_string());
        let inherited = env::var("PATH").unwrap_or_default();
        format!("{}:{inherited}:/usr/sbin:/sbin", own.join(":"))
    }

    /// Keeps other checkouts from installing until the result is dropped.
    pub fn lock(&self) -> Result<File> {
        fs::create_dir_all(&self.folder)
            .with_context(|| format!("cannot create {}", self.folder.display()))?;
        let lock = File::create(self.join("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    /// Runs `install` on an emptied `folder`, unless it has finished there for this `recipe`.
    pub fn install_once(
        &self,
        folder: &str,
        recipe: &str,
        install: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = self.join(folder);
        let stamp = folder.join(".recipe");
        if !fs::read_to_string(&stamp).is_ok_and(|done| done == recipe) {
            remove_folder(&folder)?;
            install(&folder)?;
            fs::write(stamp, recipe)?;
        }
        Ok(folder)
    }
}

pub fn remove_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)
            .with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(())
}
