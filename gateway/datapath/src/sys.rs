//! The `bpf` calls that aya lacks, or makes in a way that needs `CAP_SYS_ADMIN` or an interface's name.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya::maps::{MapInfo, MapType};
use bytemuck::Pod;

use crate::{net::Direction, tcx::Point};

const MAP_LOOKUP_ELEM: i32 = 1;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;
const MAP_LOOKUP_BATCH: i32 = 24;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;
const LINK_DETACH: i32 = 34;
const F_BEFORE: u32 = 1 << 3;
/// The kernel's limit for one hook.
const MAX_TCX_PROGRAMS: usize = 64;

/// `union bpf_attr`, as 32-bit words.
#[repr(C, align(8))]
struct Attributes([u32; 32]);

impl Attributes {
    fn new(words: &[u32]) -> Self {
        let mut attributes = Self([0; 32]);
        attributes.0[..words.len()].copy_from_slice(words);
        attributes
    }

    fn with_pointer<T>(mut self, word: usize, pointer: *const T) -> Self {
        let halves: [u32; 2] = bytemuck::cast(pointer.expose_provenance() as u64);
        self.0[word..word + 2].copy_from_slice(&halves);
        self
    }

    /// # Safety
    /// Each pointer must be valid for what `command` reads and writes through it.
    unsafe fn call(&mut self, command: i32) -> io::Result<i32> {
        // SAFETY: the kernel stays within `self`, and the caller vouches for the pointers.
        match unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *self, size_of::<Self>()) } {
            -1 => Err(io::Error::last_os_error()),
            result => Ok(result as i32),
        }
    }
}

fn word(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

fn attach_type(point: Point) -> u32 {
    match point {
        Point::Tc(point) if point.direction == Direction::Ingress => 46,
        Point::Tc(_) => 47,
        Point::NetkitPeer(_) => 55,
    }
}

/// The ids of the tcx or netkit programs on a hook, in the order in which they run.
pub fn tcx_programs(point: Point) -> io::Result<Vec<u32>> {
    let mut ids = [0u32; MAX_TCX_PROGRAMS];
    let words = [
        point.ifindex(),
        attach_type(point),
        0,
        0,
        0,
        0,
        ids.len() as u32,
    ];
    let mut attributes = Attributes::new(&words).with_pointer(4, ids.as_mut_ptr());
    // SAFETY: the kernel writes at most the stated number of ids.
    unsafe { attributes.call(PROG_QUERY) }?;
    Ok(ids.into_iter().take(attributes.0[6] as usize).collect())
}

/// A tcx or netkit link. Unless it is pinned, its program is detached when it is dropped.
pub struct Link(OwnedFd);

impl Link {
    pub fn attach_first(program: BorrowedFd<'_>, point: Point) -> io::Result<Self> {
        let mut attributes =
            Attributes::new(&[word(program), point.ifindex(), attach_type(point), F_BEFORE]);
        // SAFETY: there is no pointer, and the call returns a descriptor that nothing else owns.
        unsafe { Ok(Self(OwnedFd::from_raw_fd(attributes.call(LINK_CREATE)?))) }
    }

    pub fn from_pin(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        let mut attributes = Attributes::new(&[]).with_pointer(0, path.as_ptr());
        // SAFETY: the kernel reads the string, and returns a descriptor that nothing else owns.
        unsafe { Ok(Self(OwnedFd::from_raw_fd(attributes.call(OBJ_GET)?))) }
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: the kernel only reads the string.
        unsafe {
            Attributes::new(&[0, 0, word(&self.0)])
                .with_pointer(0, path.as_ptr())
                .call(OBJ_PIN)
        }
        .map(drop)
    }

    /// The id of its program, unless it is detached or its interface is gone.
    pub fn attached_program(&self) -> io::Result<Option<u32>> {
        let mut info = [0u32; 6];
        let mut attributes = Attributes::new(&[word(&self.0), size_of_val(&info) as u32])
            .with_pointer(2, info.as_mut_ptr());
        // SAFETY: the kernel writes at most the stated size.
        unsafe { attributes.call(OBJ_GET_INFO_BY_FD) }?;
        let [_, _, program, _, ifindex, _] = info;
        Ok((ifindex != 0).then_some(program))
    }

    /// Atomic: each packet meets the old program or the new one.
    pub fn swap_program(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: there is no pointer.
        unsafe { Attributes::new(&[word(&self.0), word(program)]).call(LINK_UPDATE) }.map(drop)
    }

    /// Takes effect before it returns, which removing the pin does not.
    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: there is no pointer.
        unsafe { Attributes::new(&[word(&self.0)]).call(LINK_DETACH) }.map(drop)
    }
}

/// The value under `key` in another program's trie, whose values may have any size.
pub fn look_up(map: BorrowedFd<'_>, info: &MapInfo, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
    if !matches!(info.map_type(), Ok(MapType::LpmTrie)) || info.key_size() as usize != key.len() {
        return Err(io::Error::other("its layout is not the known one"));
    }
    let mut value = vec![0; info.value_size() as usize];
    let mut attributes = Attributes::new(&[word(map)])
        .with_pointer(2, key.as_ptr())
        .with_pointer(4, value.as_mut_ptr());
    // SAFETY: both have the sizes that the map states, and a trie has one value for a key.
    match unsafe { attributes.call(MAP_LOOKUP_ELEM) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(|_| Some(value)),
    }
}

/// Visits each entry of an array or hash map, a few hundred to a system call.
///
/// # Safety
/// The map's keys and values must have the sizes of `K` and `V`.
pub unsafe fn for_each_entry<K: Pod, V: Pod>(
    map: BorrowedFd<'_>,
    mut visit: impl FnMut(&K, &V),
) -> io::Result<()> {
    const BATCH: usize = 512;
    let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
    let mut cursor = 0u32;
    let mut resume_from: *const u32 = std::ptr::null();
    loop {
        let mut attributes = Attributes::new(&[0, 0, 0, 0, 0, 0, 0, 0, BATCH as u32, word(map)])
            .with_pointer(0, resume_from)
            .with_pointer(2, &raw mut cursor)
            .with_pointer(4, keys.as_mut_ptr())
            .with_pointer(6, values.as_mut_ptr());
        // SAFETY: for these maps the cursor is one word, and both vectors have room for a batch.
        let is_last = match unsafe { attributes.call(MAP_LOOKUP_BATCH) } {
            Ok(_) => false,
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            Err(error) => return Err(error),
        };
        keys.iter()
            .zip(&values)
            .take(attributes.0[8] as usize)
            .for_each(|(key, value)| visit(key, value));
        if is_last {
            return Ok(());
        }
        resume_from = &raw const cursor;
    }
}
