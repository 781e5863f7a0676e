//! A standby's pods: those that the last agent knew, and those that the NRI plugin was told of.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use anyhow::Result;
use byway_api::stored::{Sandboxes, Stored};
use byway_core::cluster::{ClusterView, Content, Subject, Update};
use byway_io::{runtime::Thread, state::StateDir};
use inotify::Inotify;

use super::watch::{Contents, Watch};

/// Calls `deliver` now and after each change, until it returns false.
pub fn spawn(
    state: &StateDir,
    known: &ClusterView,
    deliver: impl Fn(Update) -> bool + Send + 'static,
) -> Result<()> {
    let path = state.path().join(Sandboxes::FILE);
    let listed = known.pods.clone().unwrap_or_default();
    let version = known
        .versions
        .get(&Subject::Pods)
        .cloned()
        .unwrap_or_default();
    let merge = move |sandboxes: Sandboxes| {
        // A sandbox has the labels that its pod started with. A pod with an address was listed later than that.
        let (running, earlier): (Vec<_>, Vec<_>) =
            listed.iter().partition(|it| !it.addresses.is_empty());
        let pods = earlier.into_iter().chain(&sandboxes.pods).chain(running);
        let pods = BTreeMap::from_iter(pods.map(|pod| (&pod.uid, pod.clone())));
        deliver(Update::Watched(
            Content::Pods(pods.into_values().collect()),
            version.clone(),
        ))
    };
    Ok(Thread::Sources.run(async move || {
        Watch::new(path, |_| true, Inotify::init().ok())
            .follow(merge)
            .await
    })?)
}

impl Contents for Sandboxes {
    const REREAD: Duration = Duration::from_secs(5);

    fn read(path: &Path) -> Self {
        StateDir::new(&path.with_file_name(""))
            .read()
            .unwrap_or_default()
    }

    fn filled(&self) -> BTreeSet<&str> {
        BTreeSet::new()
    }
}
