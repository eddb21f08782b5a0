//! Access to kernel structs, by the offsets that the daemon found in the running kernel's BTF.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use tracer_ebpf::packet::{TCP, Tuple, mapped};
use zerocopy::FromBytes;

use crate::maps::setting;

const AF_INET: u16 = 2;

/// The address of a kernel struct. It may be null or stale, and a read that fails returns zeros.
#[derive(Clone, Copy, FromBytes)]
#[repr(transparent)]
pub struct KernelPtr(pub u64);

impl KernelPtr {
    /// Reads a `T` at `offset` bytes into the struct.
    #[inline(always)]
    pub fn read<T: FromBytes>(self, offset: u32) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        let from = self.0.wrapping_add(offset.into()) as *const _;
        // SAFETY: the helper checks the address, and writes all of `value` even when it fails.
        // Not looking at its result spares the verifier a branch for each read.
        unsafe {
            bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, from);
            value.assume_init()
        }
    }

    /// Like [`Self::read`], for a value that is too large to pass through the stack.
    #[inline(always)]
    pub fn read_into<T: FromBytes>(self, offset: u32, value: &mut T) {
        let from = self.0.wrapping_add(offset.into()) as *const _;
        // SAFETY: the helper checks the address, and any bytes are a valid `T`.
        unsafe { bpf_probe_read_kernel((&raw mut *value).cast(), size_of::<T>() as u32, from) };
    }
}

/// Reads the member of `object` that a field of `Offsets` names.
macro_rules! member {
    ($object:expr, $offset:ident) => {
        $object.read($crate::maps::setting!(offsets.$offset))
    };
}
pub(crate) use member;

/// Returns the id of a `struct net`: its cookie, or its inode number on kernels without cookies.
#[inline(always)]
fn netns_id(net: KernelPtr) -> u64 {
    let word: u64 = member!(net, net_cookie);
    // An inode number has 32 bits.
    if setting!(netns_cookies) != 0 { word } else { word & u64::from(u32::MAX) }
}

/// Returns the id of a `net_device`'s network namespace.
#[inline(always)]
pub fn netns_of_device(device: KernelPtr) -> u64 {
    netns_id(member!(device, dev_net))
}

/// Returns the address that a program's context, or a pointer in it, stands for.
#[inline(always)]
pub fn address_of<T>(pointer: *mut T) -> KernelPtr {
    // The verifier allows no arithmetic on that pointer, but a copy made by a helper is a number.
    KernelPtr((&raw const pointer) as u64).read(0)
}

/// Returns the id of a socket's network namespace.
#[inline(always)]
pub fn netns_of_socket(socket: KernelPtr) -> u64 {
    netns_id(member!(socket, sk_net))
}

/// Sets a tuple's addresses and protocol from a TCP socket's local and remote addresses. `v6` is
/// called only if the connection is over IPv6.
#[inline(always)]
pub fn set_addresses(
    tuple: &mut Tuple,
    (family, dst_prefix): (u16, [u32; 3]),
    v4: [u32; 2],
    v6: impl FnOnce() -> [[u32; 4]; 2],
) {
    // An IPv6 socket with an IPv4 peer has no IPv6 source until `connect()` returns.
    let [a, b, c] = dst_prefix;
    if family == AF_INET || (a | b == 0 && c == 0xffff_u32.to_be()) {
        (tuple.src, tuple.dst) = (mapped(v4[0].to_ne_bytes()), mapped(v4[1].to_ne_bytes()));
    } else {
        let [src, dst] = v6();
        (tuple.src, tuple.dst) = (zerocopy::transmute!(src), zerocopy::transmute!(dst));
    }
    tuple.protocol = TCP.into();
}

/// Reads a TCP socket's tuple, with its local address as the source.
#[inline(always)]
pub fn tuple_of_socket(socket: KernelPtr, tuple: &mut Tuple) {
    let kind = (member!(socket, sk_family), member!(socket, sk_dst6));
    let v4 = [member!(socket, sk_src4), member!(socket, sk_dst4)];
    set_addresses(tuple, kind, v4, || [member!(socket, sk_src6), member!(socket, sk_dst6)]);
    tuple.src_port = u16::from_be(member!(socket, sk_src_port));
    tuple.dst_port = u16::from_be(member!(socket, sk_dst_port));
}

/// Reads a field of a program's context in one load of its own size. The verifier rejects loads
/// that the compiler has merged or split.
macro_rules! field {
    ($context:expr, $($path:tt)+) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { core::ptr::read_volatile(&raw const (*$context).$($path)+) }
    };
}
pub(crate) use field;
