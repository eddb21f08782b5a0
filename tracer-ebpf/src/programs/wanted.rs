//! The user's filter, which holds only where a flow begins.

use aya_ebpf::maps::lpm_trie::Key;
use tracer_ebpf::{
    packet::{Address, DNS_PORT, Tuple, UDP},
    settings::{Target, source},
};

use crate::maps::{SOURCES, TARGETS, setting};

/// Whether to report a packet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    None,
    Plain,
    Dns,
}

impl Interest {
    #[inline(always)]
    pub fn of(dns: u32) -> Self {
        if dns == 0 { Self::Plain } else { Self::Dns }
    }

    #[inline(always)]
    pub fn dns(self) -> u32 {
        (self == Self::Dns).into()
    }
}

/// Whether a client with these [`source`] bits is followed to this destination.
#[inline(never)]
pub fn by_client(bits: u8, dst: &Address, port: u16, protocol: u32) -> Interest {
    let only = setting!(protocol);
    if only != 0 && only != protocol {
        return Interest::None;
    }
    let is_target = |port| {
        TARGETS.get(Key::new(Target::PORT_BITS + u128::BITS, Target::new(*dst, port))).is_some()
    };
    let dns = port == DNS_PORT && protocol == u32::from(UDP);
    if (bits & source::RESOLVER != 0 && dns)
        || (bits & source::CLIENT != 0 && (is_target(0) || is_target(port)))
    {
        Interest::of(dns.into())
    } else {
        Interest::None
    }
}

#[inline(always)]
fn source_bits(address: &Address) -> u8 {
    SOURCES.get(Key::new(u128::BITS, *address)).copied().unwrap_or(0)
}

#[inline(never)]
pub fn forward(tuple: &Tuple) -> Interest {
    by_client(source_bits(&tuple.src), &tuple.dst, tuple.dst_port, tuple.protocol)
}

#[inline(never)]
fn backward(tuple: &Tuple) -> Interest {
    by_client(source_bits(&tuple.dst), &tuple.src, tuple.src_port, tuple.protocol)
}

/// Whether a connection that began before the run, or was forgotten since, is of interest.
#[inline(always)]
pub fn midstream(tuple: &Tuple) -> bool {
    forward(tuple) != Interest::None || backward(tuple) != Interest::None
}
