//! Reads configuration from a file, or from the files in a directory.

use std::{
    fs::{self, OpenOptions},
    io::{self, ErrorKind, Read},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use byway_config::{
    Diagnostic, LastGood, Loaded, Origin, Source, diagnostic, limits, limits::MAX_SOURCE_BYTES,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Files {
    pub sources: Vec<Source>,
    pub unreadable: Vec<(Origin, Diagnostic)>,
}

impl Files {
    /// Adds what `stream` holds, under the name `path`. Waits for its end.
    pub fn add_stream(&mut self, path: &Path, stream: impl Read) {
        self.add(path, read_within(stream, MAX_SOURCE_BYTES));
    }

    /// With no last good versions. Given byway's `namespace`, ConfigMaps of others are teams'.
    pub fn load_afresh(&self, namespace: Option<&str>) -> Loaded {
        match namespace {
            Some(namespace) => {
                byway_config::load_as_cluster(&self.sources, &self.unreadable, namespace)
            }
            None => byway_config::load(&self.sources, &self.unreadable, &LastGood::default()),
        }
    }

    fn add(&mut self, path: &Path, bytes: io::Result<Vec<u8>>) {
        let origin = Origin::File {
            path: path.to_string_lossy().into_owned(),
        };
        match bytes.map_err(explain).and_then(|bytes| decode(&bytes)) {
            Ok(text) => self.sources.push(Source { origin, text }),
            Err(why) => self.unreadable.push((origin, why)),
        }
    }
}

/// Reads a file of any name, or a directory's YAML and JSON files. It never waits for a writer.
pub fn read(path: &Path) -> Files {
    let mut files = Files::default();
    match list(path, |it| has_configuration_name(it) && !it.is_dir()) {
        Ok(paths) => paths
            .iter()
            .for_each(|path| files.add(path, read_file(path, MAX_SOURCE_BYTES))),
        Err(error) => files.add(path, Err(error)),
    }
    files
}

/// A directory's entries in order, or else the path itself.
pub(super) fn list(path: &Path, is_entry: fn(&Path) -> bool) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| is_entry(path));
    paths.sort();
    Ok(paths)
}

/// The first character rules out kubelet's `..data` and editors' lock files; the extension, their
/// backups.
pub fn has_configuration_name(path: &Path) -> bool {
    let first = path.file_name().and_then(|name| name.as_bytes().first());
    let extension = path.extension().unwrap_or_default();
    !matches!(first, Some(b'.' | b'#' | b'~'))
        && ["yaml", "yml", "json"]
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known))
}

pub(super) fn read_file(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    if !fs::metadata(path)?.is_file() {
        return Err(ErrorKind::InvalidInput.into());
    }
    // A FIFO may have taken the file's place since the check.
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    read_within(file, limit)
}

fn read_within(stream: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if stream.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

fn decode(bytes: &[u8]) -> Result<String, Diagnostic> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if !is_malformed {
        return Ok(text.into_owned());
    }
    let is_sound = |line: &&str| !line.contains('\u{fffd}');
    let line = text.lines().take_while(is_sound).count() + 1;
    Err(diagnostic!(
        UNREADABLE_FILE: "line {line} is not {} text", encoding.name(); "save the file as UTF-8"
    ))
}

pub(super) fn explain(error: io::Error) -> Diagnostic {
    let (why, fix) = match error.kind() {
        ErrorKind::NotFound => (
            "no such file or directory",
            "check the path, and any link on it",
        ),
        ErrorKind::PermissionDenied => (
            "permission denied",
            "make it readable for the user that runs byway",
        ),
        ErrorKind::InvalidInput => ("not a regular file", "save the configuration in one"),
        ErrorKind::FileTooLarge => return limits::too_large(),
        _ => (&*format!("cannot be read ({error})"), "check the path"),
    };
    diagnostic!(UNREADABLE_FILE: "{why}"; "{fix}")
}
