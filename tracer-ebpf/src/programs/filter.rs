//! The user's filter, as the daemon wrote it into the maps. It can match a flow only before NAT.

use aya_ebpf::maps::lpm_trie::Key;
use tracer_ebpf::{
    packet::{Address, DNS_PORT, TCP, Tuple, UDP},
    settings::{Target, source},
};

use crate::maps::{SOURCES, TARGETS, setting};

/// The decision on a packet or a socket: whether it is reported, and whether as DNS.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tracking {
    Ignore,
    Follow,
    FollowDns,
}

impl Tracking {
    /// Returns the decision for a followed flow with this `dns` flag.
    #[inline(always)]
    pub fn from_dns_flag(dns: u32) -> Self {
        if dns == 0 { Self::Follow } else { Self::FollowDns }
    }

    /// Returns the decision for a followed flow to this port.
    #[inline(always)]
    pub fn of(port: u16, protocol: u32) -> Self {
        Self::from_dns_flag((port == DNS_PORT && protocol == u32::from(UDP)).into())
    }

    /// Returns the `dns` flag of records and table entries: one for DNS, and otherwise zero.
    #[inline(always)]
    pub fn dns(self) -> u32 {
        (self == Self::FollowDns).into()
    }
}

/// Matches the filter against a destination, for a client with these [`source`] flags.
#[inline(never)]
pub fn match_client(bits: u8, dst: &Address, port: u16, protocol: u32) -> Tracking {
    let only = setting!(protocol);
    let is_wanted = if only == 0 { matches!(protocol as u8, TCP | UDP) } else { only == protocol };
    if !is_wanted {
        return Tracking::Ignore;
    }
    let is_target = |port| {
        TARGETS.get(Key::new(Target::PORT_BITS + u128::BITS, Target::new(*dst, port))).is_some()
    };
    let tracking = Tracking::of(port, protocol);
    if (bits & source::RESOLVER != 0 && tracking == Tracking::FollowDns)
        || (bits & source::CLIENT != 0 && (is_target(0) || is_target(port)))
    {
        tracking
    } else {
        Tracking::Ignore
    }
}

#[inline(always)]
fn source_bits(address: &Address) -> u8 {
    SOURCES.get(Key::new(u128::BITS, *address)).copied().unwrap_or(0)
}

/// Matches the filter against a tuple whose source is the client.
#[inline(never)]
pub fn match_request(tuple: &Tuple) -> Tracking {
    match_client(source_bits(&tuple.src), &tuple.dst, tuple.dst_port, tuple.protocol)
}

/// Matches the filter against a tuple whose destination is the client.
#[inline(never)]
pub fn match_reply(tuple: &Tuple) -> Tracking {
    match_client(source_bits(&tuple.dst), &tuple.src, tuple.src_port, tuple.protocol)
}

/// Returns whether the filter matches a tuple with either end as the client. It is for connections
/// whose SYN was not seen, or whose entry is gone.
#[inline(always)]
pub fn matches_either_direction(tuple: &Tuple) -> bool {
    match_request(tuple) != Tracking::Ignore || match_reply(tuple) != Tracking::Ignore
}
