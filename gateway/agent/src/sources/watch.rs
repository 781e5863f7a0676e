//! Following `--config` as it is saved.
//!
//! A save is not one step: a writer empties the file first, and an editor may move it away. Acting
//! on either would drop routes for a moment, and let their traffic out.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{files, files::Files};

/// For changes that inotify does not report, such as one behind a symbolic link.
const REREAD: Duration = Duration::from_secs(5);
/// How long a file must stay missing or empty before that is believed.
const ABSENCE: Duration = Duration::from_millis(400);
/// How long to wait for a writer to close the file. One that has written nothing is waited for without end.
const PATIENCE: Duration = Duration::from_secs(30);

/// Calls `deliver` with the files now and after each change, until it returns false.
pub fn spawn(path: PathBuf, deliver: impl Fn(Files) -> bool + Send + 'static) -> Result<()> {
    let inotify = Inotify::init()
        .context("cannot watch the configuration; raise fs.inotify.max_user_instances")?;
    let mut watch = Watch {
        path,
        inotify,
        parent: None,
        being_written: BTreeSet::new(),
    };
    thread::spawn(move || {
        let mut delivered: Option<Files> = None;
        loop {
            let files = watch.read_settled(delivered.as_ref());
            if delivered.as_ref() != Some(&files) && !deliver(files.clone()) {
                return;
            }
            delivered = Some(files);
            watch.wait(REREAD);
        }
    });
    Ok(())
}

struct Watch {
    path: PathBuf,
    inotify: Inotify,
    parent: Option<WatchDescriptor>,
    being_written: BTreeSet<Option<OsString>>,
}

impl Watch {
    fn read_settled(&mut self, before: Option<&Files>) -> Files {
        let give_up = Instant::now() + PATIENCE;
        loop {
            self.renew();
            while !self.being_written.is_empty()
                && self.wait(give_up.saturating_duration_since(Instant::now()))
            {}
            let files = files::read(&self.path);
            if let Some(before) = before
                .filter(|before| !self.being_written.is_empty() && has_lost_text(before, &files))
            {
                return before.clone();
            }
            self.being_written.clear();
            let quiet_for = if before.is_some_and(|before| has_lost_text(before, &files)) {
                ABSENCE
            } else {
                Duration::ZERO
            };
            if !self.wait(quiet_for) || (Instant::now() >= give_up && self.being_written.is_empty())
            {
                return files;
            }
        }
    }

    /// A watch follows an inode, and a save may have put another at the path.
    fn renew(&mut self) {
        let mask = WatchMask::MODIFY
            | WatchMask::CLOSE_WRITE
            | WatchMask::MOVE
            | WatchMask::CREATE
            | WatchMask::DELETE;
        let parent = self
            .path
            .parent()
            .filter(|parent| *parent != Path::new(""))
            .unwrap_or(Path::new("."));
        self.parent = self.inotify.watches().add(parent, mask).ok();
        // A path that is missing is reported by the reader, and found by a later pass.
        let _ = self.inotify.watches().add(&self.path, mask);
    }

    /// Returns whether the configuration was touched within `limit`.
    fn wait(&mut self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        loop {
            if self.take_events() {
                return true;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return false;
            }
            let _ = poll(
                &mut [PollFd::new(&self.inotify, PollFlags::IN)],
                Timespec::try_from(left).ok().as_ref(),
            );
        }
    }

    fn take_events(&mut self) -> bool {
        let mut buffer = [0; 4096];
        let mut was_touched = false;
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                // The kubelet swaps a mounted ConfigMap by renaming `..data`.
                let concerns_us = match event.name {
                    Some(name) if name == "..data" => true,
                    name if self.parent.as_ref() == Some(&event.wd) => {
                        name == self.path.file_name()
                    }
                    Some(name) => files::has_configuration_name(Path::new(name)),
                    None => true,
                };
                if !concerns_us {
                    continue;
                }
                was_touched = true;
                let name = event.name.map(OsString::from);
                if event.mask.contains(EventMask::MODIFY) {
                    self.being_written.insert(name);
                } else {
                    self.being_written.remove(&name);
                }
            }
        }
        was_touched
    }
}

fn has_lost_text(before: &Files, after: &Files) -> bool {
    let with_text = |files: &Files| {
        files
            .sources
            .iter()
            .filter(|source| !source.text.is_empty())
            .map(|source| source.origin.clone())
            .collect::<Vec<_>>()
    };
    let remaining = with_text(after);
    with_text(before)
        .iter()
        .any(|origin| !remaining.contains(origin))
}
