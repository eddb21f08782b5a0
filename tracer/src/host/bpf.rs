//! The `bpf()` commands that aya has no suitable call for.

use std::{
    ffi::CString,
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    path::Path,
};

use aya::maps::{MapData, MapType};
pub use aya_obj::generated::bpf_attach_type as AttachType;
use aya_obj::generated::{BPF_F_ALLOW_MULTI, bpf_attr, bpf_cmd};
use nix::{errno::Errno, libc};
use tracer_core::model::net::IfIndex;

const BPF_F_QUERY_EFFECTIVE: u32 = 1;
const BPF_F_RDONLY: u32 = 1 << 3;

/// What a program is attached to.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cgroup(BorrowedFd<'a>),
    Interface(IfIndex),
}

impl Target<'_> {
    fn number(self) -> u32 {
        match self {
            Self::Cgroup(folder) => folder.as_raw_fd() as u32,
            Self::Interface(index) => index.0,
        }
    }
}

/// An attachment of a program. It ends when this is dropped, or when the process ends.
pub struct Link {
    _descriptor: OwnedFd,
}

/// Attaches a program by a link, which never replaces another program.
///
/// aya's own calls fall back to ways that do: for a cgroup if the kernel's version number is below
/// 5.7, and for XDP if the kernel refuses the link.
pub fn link(program: BorrowedFd<'_>, target: Target<'_>, hook: AttachType) -> io::Result<Link> {
    // SAFETY: all zeros is a valid `bpf_attr`, and `link_create` is the member that this command
    // reads. It returns a new descriptor.
    unsafe {
        let mut attr: bpf_attr = std::mem::zeroed();
        attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attr.link_create.__bindgen_anon_2.target_fd = target.number();
        attr.link_create.attach_type = hook as u32;
        let descriptor = call(bpf_cmd::BPF_LINK_CREATE, &mut attr)?;
        Ok(Link { _descriptor: OwnedFd::from_raw_fd(descriptor) })
    }
}

/// The programs at one hook.
pub struct Attached {
    /// Their ids, in the order that they run.
    pub ids: Vec<u32>,
    /// On a cgroup, whether they still run where a cgroup below has programs of its own.
    pub allow_multi: bool,
}

/// Lists the programs that are attached to `target` itself.
pub fn attached(target: Target<'_>, hook: AttachType) -> io::Result<Attached> {
    query(target, hook, 0)
}

/// Lists the ids of the programs that run for a cgroup, its ancestors' among them.
pub fn effective(cgroup: BorrowedFd<'_>, hook: AttachType) -> io::Result<Vec<u32>> {
    Ok(query(Target::Cgroup(cgroup), hook, BPF_F_QUERY_EFFECTIVE)?.ids)
}

fn query(target: Target<'_>, hook: AttachType, flags: u32) -> io::Result<Attached> {
    let mut ids = vec![0_u32; 256];
    // SAFETY: all zeros is a valid `bpf_attr`, and `query` is the member that this command reads.
    // The kernel writes at most `prog_cnt` ids.
    let (count, flags) = unsafe {
        let mut attr: bpf_attr = std::mem::zeroed();
        attr.query.__bindgen_anon_1.target_fd = target.number();
        attr.query.attach_type = hook as u32;
        attr.query.query_flags = flags;
        attr.query.prog_ids = ids.as_mut_ptr() as u64;
        attr.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
        call(bpf_cmd::BPF_PROG_QUERY, &mut attr)?;
        (attr.query.__bindgen_anon_2.prog_cnt, attr.query.attach_flags)
    };
    ids.truncate(count as usize);
    Ok(Attached { ids, allow_multi: flags & BPF_F_ALLOW_MULTI != 0 })
}

/// Another program's pinned map. It is opened so that the kernel refuses any write.
pub struct ReadOnlyMap {
    map: MapData,
    pub kind: MapType,
    pub key_size: usize,
    pub value_size: usize,
}

impl ReadOnlyMap {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let path = CString::new(path.as_os_str().as_encoded_bytes())?;
        // SAFETY: all zeros is a valid `bpf_attr`, and this member is the one that the command reads.
        // The path outlives the call, which returns a new descriptor.
        let descriptor = unsafe {
            let mut attr: bpf_attr = std::mem::zeroed();
            attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
            attr.__bindgen_anon_4.file_flags = BPF_F_RDONLY;
            OwnedFd::from_raw_fd(call(bpf_cmd::BPF_OBJ_GET, &mut attr)?)
        };
        let map = MapData::from_fd(descriptor)?;
        let info = map.info()?;
        let (key_size, value_size) = (info.key_size() as usize, info.value_size() as usize);
        Ok(Self { map, kind: info.map_type()?, key_size, value_size })
    }

    /// Looks a key up in a hash map or a prefix trie.
    pub fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let has_one_value =
            matches!(self.kind, MapType::Hash | MapType::LruHash | MapType::LpmTrie);
        if key.len() != self.key_size || !has_one_value {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut value = vec![0_u8; self.value_size];
        // SAFETY: as above. The kernel reads one key and writes one value, and both have its sizes.
        let result = unsafe {
            let mut attr: bpf_attr = std::mem::zeroed();
            attr.__bindgen_anon_2.map_fd = self.map.fd().as_fd().as_raw_fd() as u32;
            attr.__bindgen_anon_2.key = key.as_ptr() as u64;
            attr.__bindgen_anon_2.__bindgen_anon_1.value = value.as_mut_ptr() as u64;
            call(bpf_cmd::BPF_MAP_LOOKUP_ELEM, &mut attr)
        };
        match result {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            result => result.map(|_| Some(value)),
        }
    }
}

/// # Safety
///
/// Each pointer in `attr` must be valid for what the command does with it.
unsafe fn call(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<libc::c_int> {
    let (command, size) = (command as libc::c_int, size_of::<bpf_attr>());
    // SAFETY: `attr` is as long as is said, and the caller answers for its pointers.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size) };
    Ok(Errno::result(result)? as libc::c_int)
}
