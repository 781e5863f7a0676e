//! One archive of what a node can tell about byway.

mod parts;

use std::io::Write;

use anyhow::Result;
use byway_api::text::plain;
use byway_io::clock;
use flate2::{Compression, write::GzEncoder};
use serde::Serialize;

pub use self::parts::gather;

const DIRECTORY: &str = "byway-bugreport";
const ADVICE: &str = "\
It holds no Secret, key, password or token, and no text of a ConfigMap or a configuration file.
It does name this node's pods with their labels, the hosts and addresses that they reach by a route,
and the node's interfaces. Read it before you share it.

It lacks the agent's log (`kubectl -n byway logs POD`) and the node's firewall (`nft list ruleset`).";

#[derive(Serialize)]
pub struct Part {
    pub name: &'static str,
    pub holds: &'static str,
    /// Why it could not be gathered.
    pub missing: Option<String>,
    #[serde(skip)]
    content: Vec<u8>,
}

impl Part {
    pub fn new(name: &'static str, holds: &'static str, content: Result<Vec<u8>>) -> Self {
        Self {
            name,
            holds,
            missing: content.as_ref().err().map(|error| format!("{error:#}")),
            content: content.unwrap_or_default(),
        }
    }
}

/// What the archive holds and lacks. It is also the archive's README.
pub fn contents(parts: &[Part]) -> String {
    let line = |part: &Part| match &part.missing {
        None => format!("{:<18}{}\n", part.name, part.holds),
        Some(why) => format!("{:<18}MISSING: {}\n", part.name, plain(why)),
    };
    let list: String = parts.iter().map(line).collect();
    let version = env!("CARGO_PKG_VERSION");
    format!("A bug report of byway {version}\n\n{list}\n{ADVICE}")
}

/// As a tar archive, compressed with gzip.
pub fn write(parts: &[Part], sink: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(sink, Compression::fast()));
    let readme = contents(parts) + "\n";
    let gathered = parts.iter().filter(|part| part.missing.is_none());
    let files = gathered.map(|part| (part.name, &part.content[..]));
    for (name, content) in [("README.txt", readme.as_bytes())].into_iter().chain(files) {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(clock::unix_seconds());
        archive.append_data(&mut header, format!("{DIRECTORY}/{name}"), content)?;
    }
    Ok(archive.into_inner()?.finish()?.flush()?)
}
