//! The pin directory: what keeps the datapath alive with no agent.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use aya::maps::{Map, MapData};

/// A stored format: see [`byway_ebpf::flow`].
pub const STORED_MAPS: [&str; 3] = ["FLOW_TABLE", "FLOWS", "FLOW_INDEX"];
/// Worth handing on to the next agent, but safe to lose.
pub const KEPT_MAPS: [&str; 22] = [
    "GATEWAY_EXITS",
    "GATEWAY_PATHS",
    "GATEWAY_SERVICES",
    "MOVABLE_ADDRESSES",
    "SYN_RECORDS",
    "ROUTE_COUNTERS",
    "HOLDINGS",
    "DROPS",
    "PROBES_SEEN",
    "FLOW_PORTS",
    "TICKETS",
    "ADMISSIONS",
    "ENDED",
    "STRAYS",
    "INBOUND",
    "NODE_PORTS",
    "FRAGMENTS",
    "OBSERVED",
    "DNS_SERVERS",
    "OWN_SOCKETS",
    "FLOW_EVENTS",
    "FLOW_EVENTS_STATE",
];
/// Each agent fills its own, and pins them for the CLI, the next agent and tests to read.
pub const DERIVED_MAPS: [&str; 10] = [
    "HEARTBEAT",
    "DESTINATIONS",
    "RULES",
    "PATTERNS",
    "ANSWERS",
    "SOURCES",
    "EXITS",
    "NEXT_HOPS",
    "UPLINKS",
    "NODE",
];
pub const CONTROL_PROGRAM: &str = "byway_control";

const KEPT_PREFIX: &str = "kept-";
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

/// The right to change the pins. The kernel releases it when the process ends.
pub struct PinLock {
    pins: Pins,
    /// A removed one stays locked until its replacement is, since another agent may be waiting for it.
    directories: Vec<File>,
}

impl PinLock {
    pub fn new(pins: &Pins) -> Self {
        let (pins, directories) = (pins.clone(), Vec::new());
        Self { pins, directories }
    }

    pub fn release(&mut self) {
        self.directories.clear();
    }

    /// False while another process has it.
    pub fn try_take(&mut self) -> Result<bool> {
        let root = &self.pins.root;
        loop {
            if let Some(directory) = self.directories.last() {
                match directory.try_lock() {
                    Err(TryLockError::WouldBlock) => return Ok(false),
                    locked => locked.with_context(|| format!("cannot lock {}", root.display()))?,
                }
                let identity = |it: fs::Metadata| (it.dev(), it.ino());
                if fs::metadata(root).map(identity).ok() == Some(identity(directory.metadata()?)) {
                    self.directories.drain(..self.directories.len() - 1);
                    return Ok(true);
                }
            }
            self.pins.prepare()?;
            self.directories.push(File::open(root)?);
        }
    }
}

/// Tells whether pins may have come or gone, at the cost of a look at their directories alone.
#[derive(Default)]
pub struct Changes {
    seen: Vec<Option<(u64, i64, i64)>>,
    /// Times are coarse, so a change just after a look can leave one as it was.
    are_settled: bool,
}

impl Changes {
    pub fn may_have_touched(&mut self, directories: &[PathBuf]) -> bool {
        let stamp = |path| {
            fs::metadata(path)
                .ok()
                .map(|it| (it.ino(), it.mtime(), it.mtime_nsec()))
        };
        let stamps = Vec::from_iter(directories.iter().map(stamp));
        let is_same = stamps == self.seen;
        self.seen = stamps;
        !(std::mem::replace(&mut self.are_settled, is_same) && is_same)
    }
}

#[derive(Clone, Debug)]
pub struct Pins {
    root: PathBuf,
}

impl Pins {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
        }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn stored(&self) -> PathBuf {
        self.root.join("flows")
    }

    fn kept(&self) -> PathBuf {
        self.root
            .join(format!("{KEPT_PREFIX}{}", byway_ebpf::KEPT_LAYOUT))
    }

    fn derived(&self) -> PathBuf {
        self.root.join("tables")
    }

    pub fn links(&self) -> PathBuf {
        self.root.join("links")
    }

    /// Where a map or the control program is pinned.
    pub fn path(&self, name: &str) -> PathBuf {
        match name {
            _ if STORED_MAPS.contains(&name) => self.stored(),
            _ if KEPT_MAPS.contains(&name) => self.kept(),
            _ => self.derived(),
        }
        .join(name)
    }

    pub fn open(&self, name: &str) -> Result<Map> {
        let path = self.path(name);
        let data =
            MapData::from_pin(&path).with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Map::from_map_data(data)?)
    }

    /// Whether an agent has put a datapath in force.
    pub fn are_in_use(&self) -> Result<bool> {
        let is_pinned = self.path(CONTROL_PROGRAM).try_exists();
        is_pinned
            .with_context(|| format!("cannot look into {}; run this as root", self.root.display()))
    }

    /// The directory itself, or else the one in which it would be made.
    pub fn nearest_existing(&self) -> &Path {
        let existing = self.root.ancestors().find(|it| it.exists());
        existing.unwrap_or(Path::new("."))
    }

    pub fn check_filesystem(&self) -> Result<()> {
        if !is_on_bpffs(self.nearest_existing()) {
            bail!(
                "{} is not on a BPF filesystem: run `mount -t bpf bpf /sys/fs/bpf` on the node, set the chart's mountBpffs=true, or point --pin-dir into one",
                self.root.display()
            );
        }
        Ok(())
    }

    pub fn directories(&self) -> [PathBuf; 4] {
        [self.stored(), self.kept(), self.derived(), self.links()]
    }

    pub fn prepare(&self) -> Result<()> {
        self.check_filesystem()?;
        for directory in self.directories() {
            fs::create_dir_all(&directory).with_context(|| {
                format!("cannot make {}; run the agent as root", directory.display())
            })?;
        }
        Ok(())
    }

    /// Puts a new pin in the place of an old one, with no moment in which there is neither.
    pub fn replace<E>(path: &Path, pin: impl FnOnce(&Path) -> Result<(), E>) -> Result<()>
    where
        E: std::error::Error + Send + Sync + 'static,
    {
        let mut staged = path.as_os_str().to_owned();
        staged.push("-new");
        ignore_missing(fs::remove_file(&staged))?;
        pin(staged.as_ref()).with_context(|| format!("cannot pin {}", path.display()))?;
        Ok(fs::rename(&staged, path)?)
    }

    pub fn remove_other_layouts(&self) -> Result<()> {
        let is_kept = |pin: &PathBuf| KEPT_MAPS.iter().any(|name| pin.ends_with(name));
        for pin in entries(&self.kept())?.iter().filter(|it| !is_kept(it)) {
            ignore_missing(fs::remove_file(pin))?;
        }
        self.remove_kept(|directory| directory != self.kept())
    }

    fn remove_kept(&self, is_unwanted: impl Fn(&Path) -> bool) -> Result<()> {
        for directory in entries(&self.root)? {
            let is_kept = directory
                .file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with(KEPT_PREFIX));
            if is_kept && is_unwanted(&directory) {
                fs::remove_dir_all(directory)?;
            }
        }
        Ok(())
    }

    /// Leaves what is not byway's, and the directory itself if it holds any of that.
    pub fn remove_all(&self) -> Result<()> {
        if !is_on_bpffs(&self.root) {
            return Ok(());
        }
        self.remove_kept(|_| true)?;
        for directory in [self.links(), self.derived(), self.stored()] {
            ignore_missing(fs::remove_dir_all(&directory))
                .with_context(|| format!("cannot remove {}", directory.display()))?;
        }
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }
}

pub fn is_on_bpffs(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| found.f_type as u32 == BPF_FS_MAGIC)
}

/// What a directory holds; nothing if there is no such directory.
pub fn entries(directory: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing?.map(|entry| Ok(entry?.path())).collect(),
    }
}

fn ignore_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
