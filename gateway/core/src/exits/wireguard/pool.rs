//! The files of one source, and which of their keys a node may ask for.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use byway_config::{SecretSource, problem::Problem};

use super::{Demand, Key, KeyId, Tunnel};
use crate::codes::{self, warning};

/// So that a pool of thousands cannot fill `status`.
const MAX_FLAWS_SHOWN: usize = 3;

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub file: String,
    /// The source and the file, for messages.
    pub place: String,
    pub key: KeyId,
    pub tunnel: Tunnel,
}

/// The key that an exit's device has, or is about to get.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Held {
    pub key: KeyId,
    /// Not known for a device that an earlier agent left with no record.
    pub file: Option<String>,
}

#[derive(Debug, Default)]
pub struct Pool {
    entries: BTreeMap<KeyId, Arc<Entry>>,
    /// By file.
    broken: BTreeMap<String, Problem>,
    duplicates: Vec<Problem>,
}

impl Pool {
    pub fn read<'a>(
        source: &SecretSource,
        files: impl ExactSizeIterator<Item = (&'a str, &'a [u8])>,
        id_of: fn(&Key) -> KeyId,
    ) -> Result<Self, Problem> {
        if matches!(source, SecretSource::File(_)) && files.len() > 1 {
            let count = files.len();
            let message = format!(
                "{source} holds {count} files, and only a Secret is shared out among nodes"
            );
            let fix = "give the path of this node's file";
            return Err(warning(codes::SECRET_UNUSABLE, message).with_fix(fix));
        }
        let mut pool = Self::default();
        for (file, bytes) in files {
            let (file, place) = (file.to_owned(), place_of(source, file));
            let tunnel = match Tunnel::parse(bytes) {
                Ok(tunnel) => tunnel,
                Err(flaw) => {
                    let message = format!("{place}, line {}: {}", flaw.line, flaw.message);
                    let problem =
                        warning(codes::WIREGUARD_FILE_INVALID, message).with_fix(flaw.fix);
                    pool.broken.insert(file, problem);
                    continue;
                }
            };
            let key = id_of(&tunnel.private_key);
            if let Some(first) = pool.entries.get(&key) {
                let first = &first.file;
                let message = format!("{place} has the same key as {first}, and is not used");
                let problem = warning(codes::WIREGUARD_DUPLICATE_KEY, message);
                (pool.duplicates).push(problem.with_fix("give each file its own"));
                continue;
            }
            let entry = Entry {
                file,
                place,
                key,
                tunnel,
            };
            pool.entries.insert(key, Arc::new(entry));
        }
        Ok(pool)
    }

    pub fn entry(&self, key: KeyId) -> Option<&Arc<Entry>> {
        self.entries.get(&key)
    }

    /// A key whose file is broken stays in use. One whose file was removed or has a new key does not.
    pub fn demand(&self, held: Option<&Held>) -> Demand {
        if self.held_flaw(held).is_some() {
            return Demand::of_unread_pool(held);
        }
        let file = held.and_then(|held| held.file.as_ref());
        let successor = self.entries.values().find(|it| Some(&it.file) == file);
        Demand {
            offered: self.entries.keys().copied().collect(),
            in_use: held.map(|held| held.key),
            successor: successor.map(|entry| entry.key),
            is_whole: true,
        }
    }

    /// The flaw of the file that had the held key.
    fn held_flaw(&self, held: Option<&Held>) -> Option<&Problem> {
        let held = held.filter(|held| !self.entries.contains_key(&held.key))?;
        match &held.file {
            Some(file) => self.broken.get(file),
            None => self.broken.values().next(),
        }
    }

    /// Why it has no key at all.
    pub fn emptiness(&self, source: &SecretSource) -> Option<Problem> {
        let empty = warning(
            codes::WIREGUARD_POOL_EXHAUSTED,
            format!("{source} is empty"),
        );
        let empty = empty.with_fix("add a wg-quick file for each node");
        let first_flaw = self.broken.values().next().cloned();
        (self.entries.is_empty()).then(|| first_flaw.unwrap_or(empty))
    }

    pub fn warnings(&self, held: Option<&Held>) -> Vec<Problem> {
        let held_flaw = self.held_flaw(held);
        let others = self.broken.values().filter(|flaw| Some(*flaw) != held_flaw);
        let mut others = others.chain(&self.duplicates).cloned();
        let mut warnings = Vec::from_iter(held_flaw.map(outdated));
        warnings.extend(others.by_ref().take(MAX_FLAWS_SHOWN));
        if let unshown @ 1.. = others.count() {
            let message = format!("{unshown} more of its files cannot be used");
            warnings.push(warning(codes::WIREGUARD_FILE_INVALID, message));
        }
        warnings
    }
}

/// For a flaw that the device outlasts, since it has its configuration already.
pub fn outdated(flaw: &Problem) -> Problem {
    Problem {
        code: codes::SECRET_OUTDATED,
        message: format!("the last good version stays in use: {}", flaw.message),
        ..flaw.clone()
    }
}

fn place_of(source: &SecretSource, file: &str) -> String {
    match source {
        SecretSource::Secret(_) => format!("{file} in {source}"),
        SecretSource::File(path) if Path::new(path).ends_with(file) => path.clone(),
        SecretSource::File(directory) => Path::new(directory).join(file).display().to_string(),
    }
}

impl Entry {
    /// `has_resolver`: whether the exit has taken up what `DNS` means.
    pub fn warnings(&self, has_resolver: bool) -> Vec<Problem> {
        let dns = self
            .tunnel
            .dns
            .filter(|_| !has_resolver)
            .map(|server| format!("ignored `DNS`: to resolve the names of this exit's routes there, give the exit `resolver: {server}`"));
        let notes = self.tunnel.ignored.iter().chain(&dns);
        let messages = notes.map(|it| format!("{}: {it}", self.place));
        messages
            .map(|it| warning(codes::WIREGUARD_SETTING_IGNORED, it))
            .collect()
    }
}
