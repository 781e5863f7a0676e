//! What one file or ConfigMap key may hold. Past a limit it is refused, not truncated.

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

/// What to tell the owner of a source that is over [`MAX_SOURCE_BYTES`].
pub fn too_large() -> String {
    let mebibytes = MAX_SOURCE_BYTES >> 20;
    format!("larger than the limit of {mebibytes} MiB; split it into several files")
}
