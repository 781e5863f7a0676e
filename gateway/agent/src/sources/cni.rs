//! The CNI result cache, in which containerd and CRI-O record each pod's interfaces.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result};
use byway_core::endpoints::identity::Attachment;
use inotify::{Inotify, WatchMask};
use ipnet::IpNet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Deserialize;

const MAX_RECORD_BYTES: u64 = 1 << 20;
const RETRY: Timespec = Timespec {
    tv_sec: 2,
    tv_nsec: 0,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    cni_args: Vec<(String, String)>,
    /// The pod's end.
    #[serde(default)]
    if_name: String,
    result: Outcome,
}

#[derive(Deserialize)]
struct Outcome {
    #[serde(default)]
    interfaces: Vec<Interface>,
    ips: Vec<Ip>,
}

#[derive(Deserialize)]
struct Interface {
    name: String,
    /// Empty on the node's side, and in Azure's results on the pod's too.
    #[serde(default)]
    sandbox: String,
}

#[derive(Deserialize)]
struct Ip {
    address: IpNet,
}

/// Calls `deliver` with the records after each change, until it returns false.
pub fn spawn(
    directory: PathBuf,
    deliver: impl Fn(Vec<Attachment>) -> bool + Send + 'static,
) -> Result<()> {
    let mut inotify = Inotify::init()
        .context("cannot watch the CNI results; raise fs.inotify.max_user_instances")?;
    thread::spawn(move || {
        let mut delivered = Vec::new();
        loop {
            // The directory is made with the node's first pod.
            let parent = directory
                .parent()
                .map(|parent| inotify.watches().add(parent, WatchMask::CREATE));
            let mask = WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE;
            let is_watched =
                inotify.watches().add(&directory, mask).is_ok() || matches!(parent, Some(Ok(_)));
            let attachments = read(&directory);
            if attachments != delivered && !deliver(attachments.clone()) {
                return;
            }
            delivered = attachments;
            let _ = poll(
                &mut [PollFd::new(&inotify, PollFlags::IN)],
                (!is_watched).then_some(&RETRY),
            );
            while inotify.read_events(&mut [0; 4096]).is_ok() {}
        }
    });
    Ok(())
}

/// Skips what is not a pod's record, or is half written: the API server still names that pod.
fn read(directory: &Path) -> Vec<Attachment> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| attachment_in(&entry.path()))
        .collect()
}

fn attachment_in(path: &Path) -> Option<Attachment> {
    let metadata = fs::metadata(path)
        .ok()
        .filter(|metadata| metadata.is_file() && metadata.len() <= MAX_RECORD_BYTES)?;
    let Record {
        cni_args,
        if_name,
        result,
    } = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    let on_node = result
        .interfaces
        .into_iter()
        .filter(|interface| interface.sandbox.is_empty() && interface.name != if_name);
    let addresses = result.ips.iter().map(|ip| ip.address.addr());
    Some(Attachment {
        uid: cni_args
            .into_iter()
            .find(|(key, _)| key == "K8S_POD_UID")?
            .1,
        interfaces: on_node.map(|interface| interface.name).collect(),
        addresses: addresses.filter(|address| !address.is_loopback()).collect(),
        written_at: metadata.mtime(),
    })
}
