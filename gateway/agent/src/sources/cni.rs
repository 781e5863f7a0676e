//! The CNI result cache, in which containerd and CRI-O record each pod's interfaces.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use byway_core::endpoints::identity::Attachment;
use byway_io::runtime::Thread;
use inotify::Inotify;
use ipnet::IpNet;
use serde::Deserialize;

use super::{files, watch::Watch};

const MAX_RECORD_BYTES: usize = 1 << 20;
const RETRY: Duration = Duration::from_secs(2);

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
    let inotify = Inotify::init()
        .context("cannot watch the CNI results; raise fs.inotify.max_user_instances")?;
    Thread::Sources.run(async move || {
        let mut watch = Watch::new(directory.clone(), |_| true, Some(inotify));
        let mut delivered = Vec::new();
        // A pod's first packet is near, so one record that is being written must not hold up others.
        loop {
            let is_watched = watch.renew();
            let attachments = read(&directory);
            if attachments != delivered && !deliver(attachments.clone()) {
                return;
            }
            delivered = attachments;
            watch
                .wait(if is_watched { Duration::MAX } else { RETRY })
                .await;
        }
    })?;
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
    let bytes = files::read_file(path, MAX_RECORD_BYTES).ok()?;
    let record: Record = serde_json::from_slice(&bytes).ok()?;
    let mut on_node = record.result.interfaces;
    on_node.retain(|interface| interface.sandbox.is_empty() && interface.name != record.if_name);
    let addresses = record.result.ips.iter().map(|ip| ip.address.addr());
    let mut arguments = record.cni_args.into_iter();
    Some(Attachment {
        uid: arguments.find(|(key, _)| key == "K8S_POD_UID")?.1,
        interfaces: on_node.into_iter().map(|it| it.name).collect(),
        addresses: addresses.filter(|address| !address.is_loopback()).collect(),
        written_at: fs::metadata(path).ok()?.mtime(),
    })
}
