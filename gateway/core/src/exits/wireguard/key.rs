//! Keys, and the names that stand for them in public.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_STANDARD};
use derive_more::Display;

/// A private, public or preshared key. It has no `Display`, and its `Debug` shows nothing.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key([u8; 32]);

impl Key {
    pub fn from_base64(text: &str) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(text).ok()?;
        bytes.try_into().ok().map(Self)
    }

    pub fn expose_base64(&self) -> String {
        BASE64_STANDARD.encode(self.0)
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Curve25519 ignores five bits of a private key, and the kernel reports it with those fixed.
    pub(super) fn clamped(mut self) -> Self {
        self.0[0] &= 0b1111_1000;
        self.0[31] = self.0[31] & 0b0111_1111 | 0b0100_0000;
        self
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key")
    }
}

/// A one-way hash of a private key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[display("{_0:032x}")]
pub struct KeyId(pub u128);

impl FromStr for KeyId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(Self)
    }
}
