//! Reads configuration from a file, or from the files in a directory.

use std::{
    fs::{self, OpenOptions},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use byway_config::{LastGood, Loaded, Origin, Source, limits, limits::MAX_SOURCE_BYTES};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Files {
    pub sources: Vec<Source>,
    /// Each with the cause and the fix.
    pub unreadable: Vec<(Origin, String)>,
}

impl Files {
    /// Adds what `stream` holds, under the name `path`. Waits for its end.
    pub fn add_stream(&mut self, path: &Path, stream: impl Read) {
        self.add(path, read_text(stream, 0));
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

    fn add(&mut self, path: &Path, text: Result<String, String>) {
        let origin = Origin::File {
            path: path.to_string_lossy().into_owned(),
        };
        match text {
            Ok(text) => self.sources.push(Source { origin, text }),
            Err(why) => self.unreadable.push((origin, why)),
        }
    }
}

/// Reads a file of any name, or a directory's YAML and JSON files. It never waits for a writer.
pub fn read(path: &Path) -> Files {
    let mut files = Files::default();
    if !path.is_dir() {
        files.add(path, read_file(path));
        return files;
    }
    match list(path) {
        Ok(paths) => paths
            .iter()
            .for_each(|path| files.add(path, read_file(path))),
        Err(error) => files.add(path, Err(explain(error))),
    }
    files
}

fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if has_configuration_name(&path) && !path.is_dir() {
            paths.push(path);
        }
    }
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

fn read_file(path: &Path) -> Result<String, String> {
    let metadata = fs::metadata(path).map_err(explain)?;
    if !metadata.is_file() {
        return Err("not a regular file; save the configuration in one".to_owned());
    }
    if metadata.len() > MAX_SOURCE_BYTES as u64 {
        return Err(limits::too_large());
    }
    // A FIFO may have taken the file's place since the check.
    let file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    read_text(file.map_err(explain)?, metadata.len() as usize)
}

fn read_text(stream: impl Read, likely_len: usize) -> Result<String, String> {
    let mut bytes = Vec::with_capacity(likely_len);
    stream
        .take(MAX_SOURCE_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(explain)?;
    if bytes.len() > MAX_SOURCE_BYTES {
        return Err(limits::too_large());
    }
    match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = valid.split(|byte| *byte == b'\n').count();
            format!("line {line} is not UTF-8 text; save the file as UTF-8")
        }),
    }
}

fn decode_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units)
        .ok()
        .filter(|_| odd_byte.is_empty());
    text.ok_or_else(|| "not valid UTF-16 text; save the file as UTF-8".to_owned())
}

pub fn explain(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::NotFound => {
            "no such file or directory; check the path, and any link on it".to_owned()
        }
        io::ErrorKind::PermissionDenied => {
            "permission denied; make it readable for the user that runs byway".to_owned()
        }
        _ => format!("cannot be read ({error}); check the path"),
    }
}
