//! Maps and programs as another tool sees them.

use std::{
    collections::BTreeMap,
    ffi::CString,
    fs, io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use super::Host;

// From linux/bpf.h.
const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const MAP_DELETE_ELEM: u32 = 3;
const MAP_GET_NEXT_KEY: u32 = 4;
const OBJ_PIN: u32 = 6;
const OBJ_GET: u32 = 7;
const LRU_HASH: u32 = 9;
const LPM_TRIE: u32 = 11;
const NO_PREALLOC: u32 = 1;

pub struct PinnedMap {
    fd: OwnedFd,
    key_size: usize,
    value_size: usize,
}

impl PinnedMap {
    pub fn new_trie(host: &Host, path: &Path, key_size: u32, value_size: u32) -> Self {
        Self::new(
            host,
            path,
            [LPM_TRIE, key_size, value_size, 1024, NO_PREALLOC],
        )
    }

    pub fn new_lru(host: &Host, path: &Path, key_size: u32, value_size: u32) -> Self {
        Self::new(host, path, [LRU_HASH, key_size, value_size, 1024, 0])
    }

    fn new(host: &Host, path: &Path, mut shape: [u32; 5]) -> Self {
        let name = CString::new(path.as_os_str().as_bytes()).expect("a path");
        // SAFETY: the first call returns a new descriptor, and the second only reads the string.
        let pin = || unsafe {
            let map = OwnedFd::from_raw_fd(bpf(MAP_CREATE, &mut shape)?);
            let [name0, name1] = words(name.as_ptr());
            bpf(
                OBJ_PIN,
                &mut [name0, name1, map.as_raw_fd().cast_unsigned()],
            )
        };
        host.enter(pin).expect("a pinned map");
        Self::open(host, path)
    }

    pub fn open(host: &Host, path: &Path) -> Self {
        let path = CString::new(path.as_os_str().as_bytes()).expect("a path");
        // SAFETY: the kernel only reads the string, and returns a new descriptor.
        let open = || unsafe {
            bpf(OBJ_GET, &mut words(path.as_ptr())).map(|fd| OwnedFd::from_raw_fd(fd))
        };
        let fd = host
            .enter(open)
            .unwrap_or_else(|error| panic!("{path:?}: {error}"));
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", fd.as_raw_fd()));
        let size =
            |name| field(info.as_ref().expect("a descriptor"), name).expect("a map") as usize;
        Self {
            key_size: size("key_size"),
            value_size: size("value_size"),
            fd,
        }
    }

    pub fn keys(&self) -> Vec<Vec<u8>> {
        let mut keys: Vec<Vec<u8>> = Vec::new();
        loop {
            let mut next = vec![0; self.key_size];
            let last = keys.last().map_or(std::ptr::null(), Vec::as_ptr);
            // SAFETY: both have the size of a key, unless there is no last one.
            if unsafe { self.call(MAP_GET_NEXT_KEY, last, next.as_mut_ptr()) }.is_err() {
                return keys;
            }
            keys.push(next);
        }
    }

    /// Of a map that is not per CPU.
    pub fn get(&self, key: &[u8]) -> Vec<u8> {
        assert_eq!(key.len(), self.key_size);
        // The kernel would write a value for each possible CPU if the map were per CPU after all.
        let mut value = vec![0; self.value_size.next_multiple_of(8) * libc::CPU_SETSIZE as usize];
        // SAFETY: `key` has the size of a key, and `value` room for whatever the map holds under it.
        unsafe { self.call(MAP_LOOKUP_ELEM, key.as_ptr(), value.as_mut_ptr()) }.expect("an entry");
        value.truncate(self.value_size);
        value
    }

    pub fn set(&self, key: &[u8], value: &[u8]) {
        assert_eq!((key.len(), value.len()), (self.key_size, self.value_size));
        // SAFETY: the kernel only reads the two, which have their sizes.
        unsafe { self.call(MAP_UPDATE_ELEM, key.as_ptr(), value.as_ptr().cast_mut()) }
            .expect("a write");
    }

    /// Empties a hash map, and gives its keys and values.
    pub fn take_all(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let take = |key: Vec<u8>| {
            let value = self.get(&key);
            self.remove(&key);
            (key, value)
        };
        self.keys().into_iter().map(take).collect()
    }

    fn remove(&self, key: &[u8]) {
        assert_eq!(key.len(), self.key_size);
        // SAFETY: the kernel only reads `key`, which has its size.
        unsafe { self.call(MAP_DELETE_ELEM, key.as_ptr(), std::ptr::null_mut()) }
            .expect("an entry");
    }

    /// # Safety
    ///
    /// The pointers must be valid for what `command` does with them.
    unsafe fn call(&self, command: u32, key: *const u8, other: *mut u8) -> io::Result<i32> {
        let ([key0, key1], [other0, other1]) = (words(key), words(other));
        let map = self.fd.as_raw_fd().cast_unsigned();
        // SAFETY: the caller vouches for the pointers.
        unsafe { bpf(command, &mut [map, 0, key0, key1, other0, other1]) }
    }
}

/// The kernel's memory for all the maps that `process` holds.
pub fn map_bytes(process: u32) -> u64 {
    held(process, "map_id", "memlock").into_values().sum()
}

/// For each program that `process` holds, how many instructions the verifier walked.
pub fn verified_instructions(process: u32) -> Vec<u64> {
    held(process, "prog_id", "verified_insns")
        .into_values()
        .collect()
}

fn held(process: u32, id: &str, wanted: &str) -> BTreeMap<u64, u64> {
    let descriptors = fs::read_dir(format!("/proc/{process}/fdinfo")).expect("a process");
    let infos = descriptors.filter_map(|it| fs::read_to_string(it.ok()?.path()).ok());
    infos
        .filter_map(|info| Some((field(&info, id)?, field(&info, wanted)?)))
        .collect()
}

pub(super) fn field(info: &str, name: &str) -> Option<u64> {
    let value = info
        .lines()
        .find_map(|it| it.strip_prefix(name)?.strip_prefix(':'));
    value?.trim().parse().ok()
}

/// A pointer as it lies in `union bpf_attr`.
pub(super) fn words<T>(pointer: *const T) -> [u32; 2] {
    let [a, b, c, d, e, f, g, h] = (pointer.expose_provenance() as u64).to_ne_bytes();
    [[a, b, c, d], [e, f, g, h]].map(u32::from_ne_bytes)
}

/// # Safety
///
/// `attributes` must be the start of a `union bpf_attr`, with room for what `command` writes to
/// it, and its pointers must be valid for what `command` does with them.
pub(super) unsafe fn bpf(command: u32, attributes: &mut [u32]) -> io::Result<i32> {
    let size = size_of_val(attributes);
    // SAFETY: the caller vouches for the contents, and `size` is their true size.
    match unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}
