//! The data directory: a copy, on disk, of what the state directory must not lose at a reboot.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::Path,
    time::SystemTime,
};

use anyhow::{Context, Result};
use byway_api::{
    basis::Definitions,
    report::Report,
    stored::{ClusterView, LastGood, Leases, NAMES_LOG, Names, Stored},
};

use crate::state::{StateDir, replace_file};

/// Read in this order and written in reverse, since a snapshot of names must not be older than their log.
const COPIED: [&str; 6] = [
    NAMES_LOG,
    Leases::FILE,
    Names::FILE,
    ClusterView::FILE,
    Definitions::FILE,
    LastGood::FILE,
];

#[derive(Clone, Debug)]
pub struct DataDir(StateDir);

/// When each file that has been copied was last changed.
#[derive(Default)]
pub struct Saved(BTreeMap<&'static str, SystemTime>);

impl DataDir {
    pub fn new(path: &Path) -> Self {
        Self(StateDir::new(path))
    }

    pub fn read<T: Stored>(&self) -> Result<T> {
        self.0.read()
    }

    pub fn write<T: Stored>(&self, value: &T) -> Result<()> {
        self.write_file(T::FILE, &serde_json::to_vec(value)?)
    }

    pub fn remove<T: Stored>(&self) -> io::Result<()> {
        fs::remove_file(self.0.path().join(T::FILE))
    }

    pub fn remove_all(&self) -> Result<()> {
        self.0.remove_all()
    }

    /// Fills a state directory that no agent has used yet. Returns whether there was anything to fill it with.
    pub fn restore(&self, state: &StateDir) -> Result<bool> {
        let holds = |directory: &StateDir, name| directory.path().join(name).exists();
        if holds(state, Report::FILE) || !holds(&self.0, LastGood::FILE) {
            return Ok(false);
        }
        for name in COPIED.into_iter().filter(|name| holds(&self.0, name)) {
            let path = self.0.path().join(name);
            let copied =
                fs::read(&path).and_then(|bytes| replace_file(&state.path().join(name), &bytes));
            copied.with_context(|| format!("cannot restore {}", path.display()))?;
        }
        Ok(true)
    }

    /// Copies the files that have changed, and returns how many bytes those have.
    pub fn save(&self, state: &StateDir, saved: &mut Saved) -> Result<usize> {
        let mut changed = Vec::new();
        for name in COPIED {
            let path = state.path().join(name);
            if let Ok(at) = fs::metadata(&path).and_then(|it| it.modified())
                && saved.0.get(name) != Some(&at)
            {
                changed.push((name, at, fs::read(path)?));
            }
        }
        for (name, at, bytes) in changed.iter().rev() {
            self.write_file(name, bytes)?;
            // A file's time is coarse, so one that is this new may change again and keep it.
            if at.elapsed().is_ok_and(|age| age.as_millis() > 20) {
                saved.0.insert(name, *at);
            }
        }
        Ok(changed.iter().map(|(_, _, bytes)| bytes.len()).sum())
    }

    fn write_file(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.0.path().join(name);
        let write = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(self.0.path())?;
            let staged = path.with_extension("new");
            File::create(&staged)?.write_all(bytes)?;
            rename_durably(&staged, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// After a power cut, `to` is its old self or all of `from`.
pub fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    File::open(from)?.sync_all()?;
    fs::rename(from, to)?;
    File::open(to.with_file_name(""))?.sync_all()
}
