//! Following a file or a directory. It is read by its path each time, so a swapped link is followed too.

use std::{
    fs::{self, OpenOptions},
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Duration,
};

use byway_io::secret_data::SecretData;
use tokio::time::sleep;

use crate::sources::files;

const REREAD: Duration = Duration::from_secs(1);
/// Two reads this far apart must agree, or a save may be under way.
const SETTLE: Duration = Duration::from_millis(100);
/// As for a whole Secret.
const MAX_BYTES: u64 = 1 << 20;

pub async fn follow(path: &Path, publish: impl Fn(Result<SecretData, String>)) {
    loop {
        let first = read(path);
        sleep(SETTLE).await;
        if first == read(path) {
            publish(first);
            sleep(REREAD).await;
        }
    }
}

fn read(path: &Path) -> Result<SecretData, String> {
    let at = |path: &Path, error| format!("{}: {}", path.display(), explain(error));
    let paths = if path.is_dir() {
        let entries = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let entries = entries.map_err(|error| at(path, error))?;
        let paths = entries.iter().map(fs::DirEntry::path);
        paths.filter(|path| is_entry(path)).collect()
    } else {
        vec![path.to_owned()]
    };
    let entry = |path: &Path| {
        let bytes = read_file(path).map_err(|error| at(path, error))?;
        Ok((name_of(path), bytes))
    };
    paths.iter().map(|path| entry(path)).collect()
}

fn name_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// Leaves out the kubelet's `..data`, and editors' lock files and backups.
fn is_entry(path: &Path) -> bool {
    let name = name_of(path);
    !name.starts_with(['.', '#']) && !name.ends_with('~') && path.is_file()
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would wait for a writer.
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

fn explain(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::InvalidInput => {
            "not a regular file or a directory; check the path".to_owned()
        }
        io::ErrorKind::FileTooLarge => "larger than 1 MiB; check the path".to_owned(),
        _ => files::explain(error).to_string(),
    }
}
