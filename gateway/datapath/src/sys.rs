//! The `bpf` calls that aya lacks, or makes in a way that needs `CAP_SYS_ADMIN` or an interface's name.

use std::{
    ffi::CString,
    io, mem,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use aya::maps::{MapInfo, MapType};
use aya_obj::generated::{BPF_F_BEFORE, bpf_attach_type::*, bpf_attr, bpf_cmd, bpf_link_info};
use bytemuck::Pod;

use crate::net::{Direction, HookPoint};

/// The kernel's limit for one hook.
const MAX_TCX_PROGRAMS: usize = 64;

#[derive(Clone, Copy)]
pub enum Point {
    Tc(HookPoint),
    /// What the pod sends. The CNI's program there may redirect it past the node's end.
    NetkitPeer(u32),
}

impl Point {
    pub fn ifindex(self) -> u32 {
        match self {
            Self::Tc(HookPoint { ifindex, .. }) | Self::NetkitPeer(ifindex) => ifindex,
        }
    }

    fn attach_type(self) -> u32 {
        match self {
            Self::Tc(point) if point.direction == Direction::Ingress => BPF_TCX_INGRESS as u32,
            Self::Tc(_) => BPF_TCX_EGRESS as u32,
            Self::NetkitPeer(_) => BPF_NETKIT_PEER as u32,
        }
    }
}

fn zeroed() -> bpf_attr {
    // SAFETY: it holds only integers.
    unsafe { mem::zeroed() }
}

/// # Safety
/// Each address in `attr` must be valid for what `command` reads and writes through it.
unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i32> {
    let size = size_of::<bpf_attr>();
    // SAFETY: the kernel stays within `size` bytes of `attr`, and the caller answers for its addresses.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attr, size) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

fn raw(fd: impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

/// The ids of the tcx or netkit programs on a hook, in the order in which they run.
pub fn tcx_programs(point: Point) -> io::Result<Vec<u32>> {
    let mut ids = [0; MAX_TCX_PROGRAMS];
    let count = query(point, &mut ids)?;
    Ok(ids.into_iter().take(count).collect())
}

/// The first of those, or zero. The agent asks this of every hook each second.
pub fn first_tcx_program(point: Point) -> io::Result<u32> {
    let mut id = [0];
    match query(point, &mut id) {
        // There are more.
        Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => Ok(id[0]),
        outcome => outcome.map(|_| id[0]),
    }
}

fn query(point: Point, ids: &mut [u32]) -> io::Result<usize> {
    let mut attr = zeroed();
    attr.query.__bindgen_anon_1.target_ifindex = point.ifindex();
    attr.query.attach_type = point.attach_type();
    attr.query.prog_ids = ids.as_mut_ptr() as u64;
    attr.query.__bindgen_anon_2.count = ids.len() as u32;
    // SAFETY: the kernel writes at most `count` ids, and then their number to `count`.
    unsafe {
        bpf(bpf_cmd::BPF_PROG_QUERY, &mut attr)?;
        Ok(attr.query.__bindgen_anon_2.count as usize)
    }
}

/// A tcx or netkit link. Unless it is pinned, its program is detached when it is dropped.
pub struct Link(OwnedFd);

impl Link {
    pub fn attach_first(program: BorrowedFd<'_>, point: Point) -> io::Result<Self> {
        let mut attr = zeroed();
        attr.link_create.__bindgen_anon_1.prog_fd = raw(program);
        attr.link_create.__bindgen_anon_2.target_ifindex = point.ifindex();
        attr.link_create.attach_type = point.attach_type();
        attr.link_create.flags = BPF_F_BEFORE;
        // SAFETY: there is no address, and the call returns a descriptor that nothing else owns.
        let fd = unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_LINK_CREATE, &mut attr)?) };
        Ok(Self(fd))
    }

    pub fn from_pin(path: &Path) -> io::Result<Self> {
        let (mut attr, path) = (zeroed(), CString::new(path.as_os_str().as_bytes())?);
        attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
        // SAFETY: `path` outlives the call, which returns a descriptor that nothing else owns.
        let fd = unsafe { OwnedFd::from_raw_fd(bpf(bpf_cmd::BPF_OBJ_GET, &mut attr)?) };
        Ok(Self(fd))
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        let (mut attr, path) = (zeroed(), CString::new(path.as_os_str().as_bytes())?);
        attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
        attr.__bindgen_anon_4.bpf_fd = raw(&self.0);
        // SAFETY: `path` outlives the call, which only reads it.
        unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut attr) }.map(drop)
    }

    /// The id of its program, unless it is detached or its interface is gone.
    pub fn attached_program(&self) -> io::Result<Option<u32>> {
        Ok(self.attachment()?.map(|(_, program)| program))
    }

    /// The links of every kind on this machine, or none without `CAP_SYS_ADMIN`.
    pub fn all() -> impl Iterator<Item = Self> {
        let by_id = |command, id| {
            let mut attr = zeroed();
            attr.__bindgen_anon_6.__bindgen_anon_1.start_id = id;
            // SAFETY: there is no address, and the field that is read is an integer.
            unsafe { Some((bpf(command, &mut attr).ok()?, attr.__bindgen_anon_6.next_id)) }
        };
        let next = move |id: &u32| Some(by_id(bpf_cmd::BPF_LINK_GET_NEXT_ID, *id)?.1);
        std::iter::successors(next(&0), next).filter_map(move |id| {
            let (fd, _) = by_id(bpf_cmd::BPF_LINK_GET_FD_BY_ID, id)?;
            // SAFETY: that call returns a descriptor that nothing else owns.
            Some(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
        })
    }

    /// Its hook and its program's id, if it is a tcx or netkit link that is attached.
    pub fn attachment(&self) -> io::Result<Option<(Point, u32)>> {
        let mut attr = zeroed();
        attr.info.bpf_fd = raw(&self.0);
        attr.info.info_len = size_of::<bpf_link_info>() as u32;
        // SAFETY: `info` holds only integers, and the kernel writes at most `info_len` bytes of it.
        unsafe {
            let mut info: bpf_link_info = mem::zeroed();
            attr.info.info = &raw mut info as u64;
            bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr)?;
            // A netkit link's has the same layout.
            let (ifindex, kind) = (
                info.__bindgen_anon_1.tcx.ifindex,
                info.__bindgen_anon_1.tcx.attach_type,
            );
            let [ingress, egress] = [Direction::Ingress, Direction::Egress]
                .map(|direction| Point::Tc(HookPoint { ifindex, direction }));
            let point = [ingress, egress, Point::NetkitPeer(ifindex)]
                .into_iter()
                .find(|it| it.attach_type() == kind);
            Ok(point
                .filter(|_| ifindex != 0)
                .map(|point| (point, info.prog_id)))
        }
    }

    /// Atomic: each packet meets the old program or the new one.
    pub fn swap_program(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        let mut attr = zeroed();
        attr.link_update.link_fd = raw(&self.0);
        attr.link_update.__bindgen_anon_1.new_prog_fd = raw(program);
        // SAFETY: there is no address.
        unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut attr) }.map(drop)
    }

    /// Takes effect before it returns, which removing the pin does not.
    pub fn detach(&self) -> io::Result<()> {
        let mut attr = zeroed();
        attr.link_detach.link_fd = raw(&self.0);
        // SAFETY: there is no address.
        unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut attr) }.map(drop)
    }
}

/// The value under `key` in another program's trie, whose values may have any size.
pub fn look_up(map: BorrowedFd<'_>, info: &MapInfo, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
    if !matches!(info.map_type(), Ok(MapType::LpmTrie)) || info.key_size() as usize != key.len() {
        return Err(io::Error::other("its layout is not the known one"));
    }
    let (mut attr, mut value) = (zeroed(), vec![0; info.value_size() as usize]);
    attr.__bindgen_anon_2.map_fd = raw(map);
    attr.__bindgen_anon_2.key = key.as_ptr() as u64;
    attr.__bindgen_anon_2.__bindgen_anon_1.value = value.as_mut_ptr() as u64;
    // SAFETY: both have the sizes that the map states, and a trie has one value for a key.
    match unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_ELEM, &mut attr) } {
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
    let (mut attr, mut cursor) = (zeroed(), 0u32);
    let cursor = &raw mut cursor as u64;
    attr.batch.map_fd = raw(map);
    attr.batch.out_batch = cursor;
    loop {
        attr.batch.keys = keys.as_mut_ptr() as u64;
        attr.batch.values = values.as_mut_ptr() as u64;
        attr.batch.count = BATCH as u32;
        // SAFETY: for these maps the cursor is one word, and both vectors have room for a batch.
        let is_last = match unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attr) } {
            Ok(_) => false,
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            Err(error) => return Err(error),
        };
        // SAFETY: it is an integer, which the kernel has set to the number of entries.
        let count = unsafe { attr.batch.count } as usize;
        let entries = keys.iter().zip(&values).take(count);
        entries.for_each(|(key, value)| visit(key, value));
        if is_last {
            return Ok(());
        }
        attr.batch.in_batch = cursor;
    }
}

/// Takes the pages of `bytes` out of the process's resident memory. They come back when they are read.
pub fn page_out(bytes: &'static [u8]) {
    let page = rustix::param::page_size();
    let rest = bytes
        .get(bytes.as_ptr().align_offset(page)..)
        .unwrap_or_default();
    // SAFETY: the range is mapped, and this advice changes no content.
    unsafe {
        libc::madvise(
            rest.as_ptr().cast_mut().cast(),
            rest.len() / page * page,
            libc::MADV_PAGEOUT,
        )
    };
}
