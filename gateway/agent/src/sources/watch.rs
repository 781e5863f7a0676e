//! Following a file or a directory as it is saved.
//!
//! A save is not one step: a writer empties the file first, and an editor may move it away. Acting
//! on either would drop routes for a moment, and let their traffic out.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use futures::future::{OptionFuture, pending};
use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use tokio::{
    io::unix::AsyncFd,
    task::yield_now,
    time::{Instant, timeout},
};

/// How long a file must stay missing or empty before that is believed.
const ABSENCE: Duration = Duration::from_millis(400);
/// How long to wait for a writer to close the file. One that has emptied it is waited for without end.
const PATIENCE: Duration = Duration::from_secs(30);

/// What a file or a directory holds.
pub trait Contents: Clone + PartialEq {
    /// For changes that inotify does not report, such as one behind a symbolic link.
    const REREAD: Duration;
    /// Two reads this far apart must agree.
    const SETTLE: Duration = Duration::ZERO;

    fn read(path: &Path) -> Self;
    /// The files that could be read and are not empty.
    fn filled(&self) -> BTreeSet<&str>;
}

pub struct Watch {
    path: PathBuf,
    /// Which of a directory's files count.
    is_entry: fn(&Path) -> bool,
    /// Without it, changes are found only by reading again.
    inotify: Option<AsyncFd<Inotify>>,
    parent: Option<WatchDescriptor>,
    being_written: BTreeSet<Option<OsString>>,
}

impl Watch {
    pub fn new(path: PathBuf, is_entry: fn(&Path) -> bool, inotify: Option<Inotify>) -> Self {
        Self {
            path,
            is_entry,
            // SAFETY: `Inotify` owns its descriptor, and never changes it.
            inotify: inotify.and_then(|it| unsafe { AsyncFd::register(it) }.ok()),
            parent: None,
            being_written: BTreeSet::new(),
        }
    }

    /// Calls `deliver` with the contents now and after each finished save, until it returns false.
    pub async fn follow<T: Contents>(mut self, deliver: impl Fn(T) -> bool) {
        let mut delivered = None;
        loop {
            if let Some(contents) = self.read_settled::<T>(delivered.as_ref()).await {
                if !deliver(contents.clone()) {
                    return;
                }
                delivered = Some(contents);
            }
            self.wait(T::REREAD).await;
        }
    }

    /// `None` if there is nothing new to act on.
    async fn read_settled<T: Contents>(&mut self, before: Option<&T>) -> Option<T> {
        let give_up = Instant::now() + PATIENCE;
        loop {
            self.renew();
            while !self.being_written.is_empty() && self.wait(give_up - Instant::now()).await {}
            let contents = T::read(&self.path);
            let has_lost = before.is_some_and(|it| !it.filled().is_subset(&contents.filled()));
            if has_lost && !self.being_written.is_empty() {
                return None;
            }
            self.being_written.clear();
            if before == Some(&contents) {
                return None;
            }
            let quiet = if has_lost { ABSENCE } else { T::SETTLE };
            let is_settled =
                !self.wait(quiet).await && (quiet.is_zero() || T::read(&self.path) == contents);
            if is_settled || (Instant::now() >= give_up && self.being_written.is_empty()) {
                return Some(contents);
            }
        }
    }

    /// A watch follows an inode, and a save may have put another at the path. False if neither the
    /// path nor its parent is watched.
    pub fn renew(&mut self) -> bool {
        let Some(mut watches) = self.inotify.as_ref().map(|it| it.get_ref().watches()) else {
            return false;
        };
        let mask = WatchMask::MODIFY
            | WatchMask::CLOSE_WRITE
            | WatchMask::MOVE
            | WatchMask::CREATE
            | WatchMask::DELETE;
        let parent = self.path.parent().filter(|it| *it != Path::new(""));
        self.parent = watches.add(parent.unwrap_or(Path::new(".")), mask).ok();
        watches.add(&self.path, mask).is_ok() || self.parent.is_some()
    }

    /// Returns whether the path was touched within `limit`.
    pub async fn wait(&mut self, limit: Duration) -> bool {
        // A busy writer must not keep the thread from its other sources.
        yield_now().await;
        let touched = async {
            while !self.take_events() {
                match OptionFuture::from(self.inotify.as_ref().map(AsyncFd::readable)).await {
                    Some(Ok(mut ready)) => ready.clear_ready(),
                    _ => pending().await,
                }
            }
        };
        timeout(limit, touched).await.is_ok()
    }

    fn take_events(&mut self) -> bool {
        let mut buffer = [0; 4096];
        let mut was_touched = false;
        while let Some(inotify) = &mut self.inotify
            && let Ok(events) = inotify.get_mut().read_events(&mut buffer)
        {
            let ours = events.filter(|event| match event.name {
                // The kubelet swaps a mounted volume by renaming `..data`.
                Some(name) if name == "..data" => true,
                name if self.parent.as_ref() == Some(&event.wd) => name == self.path.file_name(),
                name => name.is_none_or(|name| (self.is_entry)(Path::new(name))),
            });
            for event in ours {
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

#[cfg(test)]
mod tests;
