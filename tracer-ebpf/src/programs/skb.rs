//! The two ways in which a tc program reads its packet.

use core::{arch::asm, mem::MaybeUninit};

use aya_ebpf::{
    bindings::bpf_hdr_start_off::BPF_HDR_START_NET,
    helpers::generated::{bpf_skb_load_bytes, bpf_skb_load_bytes_relative},
    programs::TcContext,
};
use tracer_ebpf::parse::{AnyBitPattern, Bytes};

use crate::kernel::field;

/// A reader that uses `bpf_skb_load_bytes`, which also reads the non-linear parts of an skb.
pub struct Skb<'a> {
    pub ctx: &'a TcContext,
    /// The offset in the skb that reading starts from.
    pub start: u32,
}

impl Bytes for Skb<'_> {
    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let (skb, len) = (self.ctx.skb.skb.cast(), size_of::<T>() as u32);
        // SAFETY: the helper fills all of `value` when it returns zero.
        unsafe {
            (bpf_skb_load_bytes(
                skb,
                self.start.wrapping_add(offset as u32),
                value.as_mut_ptr().cast(),
                len,
            ) == 0)
                .then(|| value.assume_init())
        }
    }
}

/// A reader of an skb's linear part by direct packet access. It avoids helper calls, each of which
/// costs as much as an empty program.
pub struct LinearData {
    start: usize,
    end: usize,
}

impl LinearData {
    /// The reads are volatile. The compiler could otherwise move them to a caller and pass them as
    /// 32-bit numbers, and the verifier refuses to widen a packet pointer.
    #[inline(always)]
    pub fn of(ctx: &TcContext) -> Self {
        let skb = ctx.skb.skb;
        Self { start: field!(skb, data) as usize, end: field!(skb, data_end) as usize }
    }

    /// Returns whether some of the skb is in pages.
    #[inline(always)]
    pub fn ends_before(&self, ctx: &TcContext) -> bool {
        (self.end.wrapping_sub(self.start) as u32) < field!(ctx.skb.skb, len)
    }

    /// Returns the address of the `len` bytes at `offset`, if the packet has them.
    #[inline(always)]
    fn address(&self, offset: usize, len: usize) -> Option<*const u8> {
        let mut from = self.start;
        // SAFETY: the instruction only adds. As assembly, it makes the compiler read through the
        // same register that it bounds-checks, which is the only one that the verifier trusts.
        unsafe { asm!("{} += {}", inout(reg) from, in(reg) offset, options(nomem, nostack)) };
        (from + len <= self.end).then_some(from as *const u8)
    }

    /// Copies the first `len` bytes, in whole blocks of which the last may overlap the one before.
    /// `to` must be aligned for words.
    #[inline(always)]
    pub fn copy_start<const ROOM: usize>(&self, len: usize, to: &mut [u8; ROOM]) -> Option<()> {
        const BLOCK: usize = 32;
        let mut copy = |offset: usize| {
            let (from, to) = (self.address(offset, BLOCK)?.cast::<u64>(), to.as_mut_ptr());
            for word in 0..BLOCK / 8 {
                // SAFETY: the block is within both, and BPF reads and writes at any alignment.
                unsafe {
                    to.add(offset)
                        .cast::<u64>()
                        .add(word)
                        .write_volatile(from.add(word).read_volatile())
                };
            }
            Some(())
        };
        let last = core::hint::black_box(len.wrapping_sub(BLOCK));
        (last <= ROOM - BLOCK).then(|| copy(last))??;
        (0..ROOM - BLOCK).step_by(BLOCK).take_while(|offset| *offset < last).try_for_each(copy)
    }
}

impl Bytes for LinearData {
    const DIRECT: bool = true;

    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        // SAFETY: the bytes are within the packet.
        self.address(offset, size_of::<T>()).map(|from| unsafe { load_words(from) })
    }
}

/// Reads a `T` in words. Left to the compiler, a header would be copied byte by byte.
///
/// # Safety
///
/// There must be a `T`'s bytes at `from`.
#[inline(always)]
pub unsafe fn load_words<T: AnyBitPattern>(from: *const u8) -> T {
    let mut words = [0_u32; 10];
    const { assert!(size_of::<T>() <= 40 && (size_of::<T>() <= 2 || size_of::<T>().is_multiple_of(4))) };
    // SAFETY: BPF reads at any alignment, and any bytes are a valid `T`.
    unsafe {
        if size_of::<T>() <= 2 {
            return from.cast::<T>().read_volatile();
        }
        for (at, word) in words.iter_mut().take(size_of::<T>() / 4).enumerate() {
            *word = from.cast::<u32>().add(at).read_volatile();
        }
        core::mem::transmute_copy(&words)
    }
}

/// Returns the offset of the IP header on a link that is not Ethernet. Most have no header of their
/// own, but InfiniBand and some tunnels do, and its length differs between the two directions.
#[inline(never)]
pub fn ip_offset(ctx: &TcContext) -> u32 {
    const IPV6_HEADER: u32 = 40;
    let mut start = [0_u8; 6];
    let (skb, to) = (ctx.skb.skb.cast(), start.as_mut_ptr().cast());
    // SAFETY: the helper writes the six bytes of `start`, zeros if it fails.
    unsafe { bpf_skb_load_bytes_relative(skb, 0, to, 6, BPF_HDR_START_NET) };
    let len = match start {
        [first, _, high, low, ..] if first >> 4 == 4 => u16::from_be_bytes([high, low]).into(),
        [first, .., high, low] if first >> 4 == 6 => {
            IPV6_HEADER + u32::from(u16::from_be_bytes([high, low]))
        }
        _ => return 0,
    };
    // Only Ethernet pads a packet, so what is not the IP packet comes before it.
    field!(ctx.skb.skb, len).saturating_sub(len)
}
