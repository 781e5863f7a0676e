//! Storing names at a cost that follows the change: each is added to a log, which is folded into
//! the snapshots now and then.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result};
use byway_api::stored::{Leases, NAMES_LOG, NameStore, Names, Record, Stored};
use rustix::{fs::fstatvfs, io::Errno};

use crate::state::{StateDir, replace_file, reserve_room};

#[derive(Clone)]
pub struct NameLog {
    state: StateDir,
    /// Held while the log's file is changed. It has where the records of a failed append begin.
    writing: Arc<Mutex<Option<u64>>>,
}

impl NameLog {
    pub fn new(state: &StateDir) -> Self {
        Self {
            state: state.clone(),
            writing: Arc::default(),
        }
    }

    fn path(&self) -> PathBuf {
        self.state.path().join(NAMES_LOG)
    }

    fn bytes(&self) -> Result<Vec<u8>> {
        match fs::read(self.path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            read => read.with_context(|| format!("cannot read {}", self.path().display())),
        }
    }

    pub fn read(&self) -> Result<NameStore> {
        // The log comes first, since a snapshot may be newer than the log and must not be older.
        let log = self.bytes()?;
        Ok(replay(self.state.read()?, self.state.read()?, &log))
    }

    /// For the agent, which goes on whatever it finds.
    pub fn read_or_set_aside(&self) -> NameStore {
        let log = self
            .bytes()
            .inspect_err(|error| tracing::error!("{error:#}"));
        self.replay_on_snapshots(&log.unwrap_or_default())
    }

    fn replay_on_snapshots(&self, log: &[u8]) -> NameStore {
        replay(
            self.state.read_or_set_aside(),
            self.state.read_or_set_aside(),
            log,
        )
    }

    /// It fails in a full directory, even if the file's own room was enough. Give it those records again.
    pub fn append(&self, records: &[Record]) -> Result<()> {
        // A write that was cut off must not spoil the next line.
        let mut lines = Vec::new();
        for record in records {
            lines.push(b'\n');
            serde_json::to_writer(&mut lines, record)?;
        }
        let mut failed_at = crate::lock(&self.writing);
        let mut append = || {
            let file = File::options()
                .create(true)
                .write(true)
                .truncate(false)
                .open(self.path())?;
            let at = *failed_at.get_or_insert(file.metadata()?.len());
            file.write_all_at(&lines, at)?;
            reserve_room(&file, at + lines.len() as u64);
            if fstatvfs(&file)?.f_bavail == 0 {
                return Err(io::Error::from(Errno::NOSPC));
            }
            *failed_at = None;
            Ok(())
        };
        append().with_context(|| format!("cannot write {}", self.path().display()))
    }

    /// Whether the log has grown enough to be worth the cost of [`compact`](Self::compact).
    pub fn is_long(&self) -> bool {
        let len = |path: PathBuf| fs::metadata(path).map_or(0, |it| it.len());
        2 * len(self.path()) > len(self.state.path().join(Names::FILE))
    }

    /// It takes a while, and others may append meanwhile.
    pub fn compact(&self) -> Result<()> {
        let lock = || crate::lock(&self.writing);
        let folded = {
            let _writing = lock();
            self.bytes()?
        };
        let store = self.replay_on_snapshots(&folded);
        self.state.write(&store.leases)?;
        self.state.write(&store.names)?;
        let mut failed_at = lock();
        *failed_at = None;
        let log = self.bytes()?;
        let rest = log.strip_prefix(&folded[..]).unwrap_or(&log);
        replace_file(&self.path(), rest)
            .with_context(|| format!("cannot write {}", self.path().display()))
    }
}

/// A line that cannot be read is left out, and the agent takes what it held back from the kernel.
fn replay(names: Names, leases: Leases, log: &[u8]) -> NameStore {
    let mut store = NameStore { names, leases };
    for record in log
        .split(|byte| *byte == b'\n')
        .flat_map(serde_json::from_slice)
    {
        store.apply(record);
    }
    store
}
