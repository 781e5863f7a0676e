//! The contents of one Secret, file or directory.

use std::{collections::BTreeMap, fmt};

use secrecy::{ExposeSecret, SecretSlice};

/// By key, or by file name. A single file is one entry.
#[derive(Default)]
pub struct SecretData(BTreeMap<String, SecretSlice<u8>>);

impl SecretData {
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.get(key).map(ExposeSecret::expose_secret)
    }

    /// In the order of their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &[u8])> {
        (self.0.iter()).map(|(key, value)| (key.as_str(), value.expose_secret()))
    }
}

impl FromIterator<(String, Vec<u8>)> for SecretData {
    fn from_iter<T: IntoIterator<Item = (String, Vec<u8>)>>(entries: T) -> Self {
        let entries = entries.into_iter();
        Self(entries.map(|(key, value)| (key, value.into())).collect())
    }
}

impl PartialEq for SecretData {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl fmt::Debug for SecretData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
