//! Where configuration comes from.

use std::{collections::BTreeSet, path::Path};

use crate::{problem::Place, services};

/// One file, or one key of a ConfigMap.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub origin: Origin,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Origin {
    File {
        path: String,
    },
    ConfigMap {
        namespace: String,
        name: String,
        key: String,
    },
}

impl Origin {
    pub fn place(&self) -> Place {
        match self {
            Self::File { path } => Place {
                file: Some(path.clone()),
                ..Place::default()
            },
            Self::ConfigMap {
                namespace,
                name,
                key,
            } => Place {
                configmap: Some(format!("{namespace}/{name}")),
                key: Some(key.clone()),
                ..Place::default()
            },
        }
    }
}

/// The first half of a route's id: the name of its ConfigMap, or else of its file.
pub(super) fn owner(place: &Place) -> &str {
    if place.service.is_some() {
        return services::OWNER;
    }
    let path = place.configmap.as_ref().or(place.file.as_ref());
    path.and_then(|path| path.rsplit('/').next()).unwrap_or("")
}

/// The file, key or Service that `place` lies in.
pub(super) fn source_of(place: &Place) -> Place {
    Place {
        key: place.key.clone().filter(|_| place.service.is_none()),
        line: None,
        ..place.clone()
    }
}

/// A set of keys, files and directories.
#[derive(Default)]
pub(super) struct SourceSet {
    keys: BTreeSet<Place>,
    paths: BTreeSet<Box<Path>>,
}

impl SourceSet {
    pub fn add(&mut self, place: &Place) {
        match (&place.file, &place.key) {
            (Some(file), None) => self.paths.insert(Path::new(file).into()),
            _ => self.keys.insert(source_of(place)),
        };
    }

    pub fn add_all(&mut self, other: &Self) {
        self.keys.extend(other.keys.iter().cloned());
        self.paths.extend(other.paths.iter().cloned());
    }

    /// The ConfigMap keys and Services among them.
    pub fn keys(&self) -> impl Iterator<Item = &Place> {
        self.keys.iter()
    }

    pub fn covers(&self, place: &Place) -> bool {
        let mut paths = place.file.iter().flat_map(|it| Path::new(it).ancestors());
        paths.any(|path| self.paths.contains(path)) || self.keys.contains(&source_of(place))
    }
}
