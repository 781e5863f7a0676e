//! The files of one source, and which of their keys a node may ask for.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use byway_config::SecretSource;

use super::{Demand, Key, KeyId, Tunnel};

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
    broken: BTreeMap<String, String>,
    copies: Vec<String>,
}

impl Pool {
    pub fn read<'a>(
        source: &SecretSource,
        files: impl ExactSizeIterator<Item = (&'a str, &'a [u8])>,
        id_of: fn(&Key) -> KeyId,
    ) -> Result<Self, String> {
        if matches!(source, SecretSource::File(_)) && files.len() > 1 {
            return Err(format!(
                "{source} holds {} files, and only a Secret is shared out among nodes; give the path of this node's file",
                files.len()
            ));
        }
        let mut pool = Self::default();
        for (file, bytes) in files {
            let (file, place) = (file.to_owned(), place_of(source, file));
            let tunnel = match Tunnel::parse(bytes) {
                Ok(tunnel) => tunnel,
                Err(flaw) => {
                    let message = format!("{place}, line {}: {}", flaw.line, flaw.message);
                    pool.broken.insert(file, message);
                    continue;
                }
            };
            let key = id_of(&tunnel.private_key);
            if let Some(first) = pool.entries.get(&key) {
                pool.copies.push(format!(
                    "{place} has the same key as {}, and is not used; give each file its own",
                    first.file
                ));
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
        if self.spoilt(held).is_some() {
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
    fn spoilt(&self, held: Option<&Held>) -> Option<&String> {
        let held = held.filter(|held| !self.entries.contains_key(&held.key))?;
        match &held.file {
            Some(file) => self.broken.get(file),
            None => self.broken.values().next(),
        }
    }

    /// Why it has no key at all.
    pub fn emptiness(&self, source: &SecretSource) -> Option<String> {
        let empty = || format!("{source} is empty; add a wg-quick file for each node");
        let first_flaw = self.broken.values().next().cloned();
        self.entries
            .is_empty()
            .then(|| first_flaw.unwrap_or_else(empty))
    }

    pub fn warnings(&self, held: Option<&Held>) -> Vec<String> {
        let spoilt = self.spoilt(held);
        let others = self.broken.values().filter(|flaw| Some(*flaw) != spoilt);
        let mut others = others.chain(&self.copies).cloned();
        let own = spoilt.map(|flaw| format!("the last good version stays in use: {flaw}"));
        let mut warnings: Vec<_> = own.into_iter().collect();
        warnings.extend(others.by_ref().take(MAX_FLAWS_SHOWN));
        let unshown = others.count();
        warnings
            .extend((unshown > 0).then(|| format!("{unshown} more of its files cannot be used")));
        warnings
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
    pub fn warnings(&self, has_resolver: bool) -> Vec<String> {
        let dns = self.tunnel.dns.filter(|_| !has_resolver).map(|server| {
            format!("ignored `DNS`: to resolve the names of this exit's routes there, give the exit `resolver: {server}`")
        });
        let notes = self.tunnel.ignored.iter().chain(&dns);
        notes.map(|it| format!("{}: {it}", self.place)).collect()
    }
}
