//! wg-quick files, and looking for their keys where they must not be.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

pub const SECRET: &str = "pool";

/// A private key, as the kernel would report it.
pub fn key(seed: u8) -> String {
    let mut bytes = [0; 32];
    fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
    (bytes[0], bytes[31]) = (bytes[0] & 0xf8, bytes[31] & 0x7f | 0x40);
    BASE64_STANDARD.encode(bytes)
}

pub fn secret(files: &[(&str, &str)]) -> Value {
    let data = files
        .iter()
        .map(|(name, text)| (name, BASE64_STANDARD.encode(text)));
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"namespace": "byway", "name": SECRET},
        "data": data.collect::<BTreeMap<_, _>>(),
    })
}

#[track_caller]
pub fn assert_no_key(shown: &str, seeds: impl IntoIterator<Item = u8>) {
    for key in seeds.into_iter().map(key) {
        let start = &BASE64_STANDARD.decode(&key).expect("a key")[1..7];
        let hex: String = start.iter().map(|byte| format!("{byte:02x}")).collect();
        let listed = format!("{start:?}").replace(['[', ']'], "");
        for form in [&key[2..14], &hex, &listed, &listed.replace(' ', "")] {
            assert!(!shown.contains(form), "a key shows, as {form}");
        }
    }
}
