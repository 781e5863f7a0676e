//! The state directory: what an agent leaves for the next one, for `cleanup`, and for the CLI.

use std::{
    fs::{self, DirBuilder, File},
    io,
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result};
use byway_api::stored::{FILES, Stored};
use rustix::{
    fs::{FallocateFlags, FlockOperation, fallocate, fcntl_lock},
    io::Errno,
    process::{Flock, FlockType, fcntl_getlk},
};
/// Reserved for each file, so that it can still be written when others have filled `/run`.
const SPARE_BYTES: u64 = 16 << 10;
/// Held by an agent or by `cleanup`, so that only one of them changes the node.
const OWNER_LOCK: &str = "lock";
/// Held by an agent once the report is its own.
const RUNNING_LOCK: &str = "running";
/// Where a newer agent asks the running one to hand over.
pub const HANDOVER_SOCKET: &str = "handover";
pub const STANDBY_LOG: &str = "standby.log";

#[derive(Clone, Debug)]
pub struct StateDir {
    path: PathBuf,
    /// A process cannot see its own lock, and would lose it by closing the file after a look.
    is_own: Arc<AtomicBool>,
}

/// The kernel releases it when the process ends, however it ends.
pub struct Lock {
    _file: File,
}

impl StateDir {
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            is_own: Arc::default(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The default value if the file is not there.
    pub fn read<T: Stored>(&self) -> Result<T> {
        let path = self.path.join(T::FILE);
        match fs::read(&path) {
            Ok(bytes) => serde_json::from_slice(&bytes)
                .with_context(|| format!("{} is damaged; move it away", path.display())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error)
                .with_context(|| format!("cannot read {}; run this as root", path.display())),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    /// For the agent, which must start whatever it finds. A damaged file is kept beside the new one.
    pub fn read_or_set_aside<T: Stored>(&self) -> T {
        self.read().unwrap_or_else(|error| {
            let aside = self.path.join(T::FILE).with_extension("damaged");
            tracing::error!(
                "starting without {}, now at {}: {}",
                T::FILE,
                aside.display(),
                error.root_cause()
            );
            let _ = fs::rename(self.path.join(T::FILE), aside);
            T::default()
        })
    }

    /// It fails in a full directory, even if the file's own room was enough.
    pub fn write<T: Stored>(&self, value: &T) -> Result<()> {
        self.store(value, false)
    }

    pub fn update<T: Stored>(&self, change: impl FnOnce(&mut T)) -> Result<()> {
        let mut value = self.read()?;
        change(&mut value);
        self.store(&value, true)
    }

    fn store<T: Stored>(&self, value: &T, may_be_full: bool) -> Result<()> {
        let (path, bytes) = (self.path.join(T::FILE), serde_json::to_vec(value)?);
        let written = replace_file(&path, &bytes).or_else(|error| {
            let fits =
                error.kind() == io::ErrorKind::StorageFull && overwrite_file(&path, &bytes).is_ok();
            if fits && may_be_full {
                Ok(())
            } else {
                Err(error)
            }
        });
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// `None` if another process holds the directory.
    pub fn try_own(&self) -> Result<Option<Lock>> {
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.path);
        made.with_context(|| {
            format!(
                "cannot make {}; run this as root, or give another --state-dir",
                self.path.display()
            )
        })?;
        self.try_lock(OWNER_LOCK)
    }

    /// False if someone has removed the directory, and with it the locks.
    pub fn is_intact(&self) -> bool {
        self.path.join(OWNER_LOCK).exists()
    }

    pub fn announce_running(&self) -> Result<Option<Lock>> {
        self.is_own.store(true, Ordering::SeqCst);
        self.try_lock(RUNNING_LOCK)
    }

    /// Whether this process is the directory's running agent.
    pub fn is_own(&self) -> bool {
        self.is_own.load(Ordering::SeqCst)
    }

    pub fn is_agent_running(&self) -> bool {
        if self.is_own() {
            return true;
        }
        let holder = File::open(self.path.join(RUNNING_LOCK))
            .ok()
            .and_then(|file| fcntl_getlk(file, &Flock::from(FlockType::WriteLock)).ok());
        holder.flatten().is_some()
    }

    fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        let path = self.path.join(name);
        let file = File::create(&path)
            .with_context(|| format!("cannot write {}; run this as root", path.display()))?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Some(Lock { _file: file })),
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    /// Leaves what is not byway's, and the directory itself if it holds any of that.
    pub fn remove_all(&self) -> Result<()> {
        let files = FILES.iter().map(|file| self.path.join(file));
        let variants = files
            .flat_map(|it| ["new", "damaged", "json", "jsonl"].map(|end| it.with_extension(end)));
        let others =
            [HANDOVER_SOCKET, STANDBY_LOG, RUNNING_LOCK, OWNER_LOCK].map(|it| self.path.join(it));
        for path in variants.chain(others).filter(|path| path.exists()) {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        let _ = fs::remove_dir(&self.path);
        Ok(())
    }
}

/// For a file of `len` bytes. Not every filesystem can.
pub(crate) fn reserve_room(file: &File, len: u64) {
    let _ = fallocate(file, FallocateFlags::KEEP_SIZE, len, SPARE_BYTES);
}

pub(crate) fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let staged = path.with_extension("new");
    let mut file = File::create(&staged)?;
    reserve_room(&file, bytes.len() as u64);
    let written = file
        .write_all(bytes)
        .and_then(|()| fs::rename(&staged, path));
    written.inspect_err(|_| drop(fs::remove_file(&staged)))
}

/// Within the room that the file has already. JSON may end in spaces, so it need not shrink.
fn overwrite_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    let mut padded = bytes.to_vec();
    padded.resize(bytes.len().max(file.metadata()?.len() as usize), b' ');
    fallocate(&file, FallocateFlags::KEEP_SIZE, 0, padded.len() as u64)?;
    file.write_all(&padded)
}
