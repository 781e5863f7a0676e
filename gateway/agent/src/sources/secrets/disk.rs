//! A secret in a file, or in a directory with a file for each key.

use std::{collections::BTreeSet, io, path::Path, sync::Arc, time::Duration};

use byway_config::{Diagnostic, diagnostic};
use byway_io::secret_data::SecretData;

use crate::sources::{files, watch::Contents};

/// As for a whole Secret.
const MAX_BYTES: usize = 1 << 20;

impl Contents for Result<Arc<SecretData>, Diagnostic> {
    const REREAD: Duration = Duration::from_secs(1);
    /// A certificate and its key are saved one after the other.
    const SETTLE: Duration = Duration::from_millis(100);

    fn read(path: &Path) -> Self {
        let at = |path: &Path, why: Diagnostic| Diagnostic {
            code: byway_config::codes::SECRET_UNUSABLE,
            ..why.about(path.display())
        };
        let paths = files::list(path, |it| is_entry(it) && it.is_file());
        let paths = paths.map_err(|error| at(path, files::explain(error)))?;
        let entries = paths.iter().map(|path| {
            let bytes = files::read_file(path, MAX_BYTES).map_err(|it| at(path, explain(it)))?;
            Ok((name_of(path), bytes))
        });
        entries.collect::<Result<_, _>>().map(Arc::new)
    }

    fn filled(&self) -> BTreeSet<&str> {
        let entries = self.iter().flat_map(|data| data.iter());
        let filled = entries.filter(|(_, bytes)| !bytes.is_empty());
        filled.map(|(name, _)| name).collect()
    }
}

fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Leaves out the kubelet's `..data`, and editors' lock files and backups.
pub fn is_entry(path: &Path) -> bool {
    let name = name_of(path);
    !name.starts_with(['.', '#']) && !name.ends_with('~')
}

fn explain(error: io::Error) -> Diagnostic {
    let why = match error.kind() {
        io::ErrorKind::InvalidInput => "not a regular file or a directory",
        io::ErrorKind::FileTooLarge => "larger than 1 MiB",
        _ => return files::explain(error),
    };
    diagnostic!(UNREADABLE_FILE: "{why}"; "check the path")
}
