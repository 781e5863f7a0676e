//! What one file, ConfigMap key or team may hold. Past a limit it is refused, not truncated.

use crate::Diagnostic;

pub const MAX_SOURCE_BYTES: usize = 8 << 20;
pub const MAX_DOCUMENTS: usize = 20_000;
/// Lists and mappings inside one another.
pub const MAX_DEPTH: usize = 64;
/// Keys, values, lists and mappings, with an alias counted as all that it stands for.
pub const MAX_VALUES: usize = 1_000_000;
/// The text of all keys and values, counted likewise.
pub const MAX_EXPANDED_BYTES: usize = 2 * MAX_SOURCE_BYTES;
/// In one label selector: each key, or each of its values where it has several.
pub const MAX_SELECTOR_TERMS: usize = 64;
/// Of each severity. Further ones are only counted.
pub const MAX_PROBLEMS: usize = 100;

// What all the ConfigMaps of one team's namespace may hold together.
pub const MAX_TEAM_KEYS: usize = 64;
pub const MAX_TEAM_BYTES: usize = 64 << 10;
pub const MAX_TEAM_ROUTES: usize = 64;
/// The items of `match`, `except` and `to`.
pub const MAX_TEAM_DESTINATIONS: usize = 256;
/// Those of the destinations that are names.
pub const MAX_TEAM_NAMES: usize = 64;
pub const MAX_TEAM_PORT_RANGES: usize = 128;
/// The total for all teams, in namespaces at their limits. More namespaces share it equally.
pub const FULL_TEAM_SHARES: usize = 64;

/// What to tell the owner of a source that is over [`MAX_SOURCE_BYTES`].
pub fn too_large() -> Diagnostic {
    let mebibytes = MAX_SOURCE_BYTES >> 20;
    diagnostic!(
        OVER_LIMIT: "larger than the limit of {mebibytes} MiB"; "split it into several files"
    )
}
