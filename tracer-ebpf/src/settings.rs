//! The interface between the daemon and the kernel programs: load-time settings, and the maps'
//! layouts.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{packet::Address, parse::TunnelPorts};

/// The size of the LRU map for tuples whose array slot is in use by another tuple.
pub const TUPLE_SPILL_CAPACITY: u32 = 88_000;
/// The number of packet keys that the key table's backup can be relied on to hold.
pub const KEY_BACKUP_CAPACITY: u32 = 400_000;
/// The number of sockets that the socket table's backup can be relied on to hold.
pub const SOCKET_BACKUP_CAPACITY: u32 = 1 << 17;

/// The size of the `PROBES` map. It is twice the number of probes that can be in flight.
pub const PROBE_SLOTS: u32 = 1 << 13;

/// Returns the place of a probe's socket cookie among those.
#[inline(always)]
pub fn probe_slot(cookie: u64) -> u32 {
    cookie as u32 % PROBE_SLOTS
}

/// The number of TCP connections that can be measured at once.
pub const CONNECTION_CAPACITY: u32 = 1 << 13;

macro_rules! offsets {
    ($($name:ident = $type:literal . $path:literal,)*) => {
        /// Byte offsets in the running kernel's structs.
        #[repr(C)]
        #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
        pub struct Offsets {
            $(pub $name: u32,)*
        }

        impl Offsets {
            /// Fills in each offset from `lookup(struct name, member path)`.
            pub fn resolve<E>(
                mut lookup: impl FnMut(&str, &str) -> Result<u32, E>,
            ) -> Result<Self, E> {
                Ok(Self { $($name: lookup($type, $path)?,)* })
            }
        }
    };
}

offsets! {
    skb_dev = "sk_buff"."dev",
    skb_sk = "sk_buff"."sk",
    skb_head = "sk_buff"."head",
    skb_data = "sk_buff"."data",
    skb_tail = "sk_buff"."tail",
    skb_end = "sk_buff"."end",
    skb_len = "sk_buff"."len",
    skb_data_len = "sk_buff"."data_len",
    skb_mark = "sk_buff"."mark",
    skb_cb = "sk_buff"."cb",
    skb_iif = "sk_buff"."skb_iif",
    skb_mac_header = "sk_buff"."mac_header",
    skb_network_header = "sk_buff"."network_header",
    shinfo_gso_size = "skb_shared_info"."gso_size",
    shinfo_frags = "skb_shared_info"."frags",
    dev_link_ops = "net_device"."rtnl_link_ops",
    dev_ifindex = "net_device"."ifindex",
    dev_net = "net_device"."nd_net.net",
    net_cookie = "net"."net_cookie",
    sk_net = "sock_common"."skc_net.net",
    sk_cookie = "sock_common"."skc_cookie",
    sk_state = "sock_common"."skc_state",
    sk_family = "sock_common"."skc_family",
    sk_src_port = "inet_sock"."inet_sport",
    sk_dst_port = "sock_common"."skc_dport",
    sk_src4 = "sock_common"."skc_rcv_saddr",
    sk_dst4 = "sock_common"."skc_daddr",
    sk_src6 = "sock_common"."skc_v6_rcv_saddr",
    sk_dst6 = "sock_common"."skc_v6_daddr",
    tcp_write_seq = "tcp_sock"."write_seq",
    tcp_snd_una = "tcp_sock"."snd_una",
    tcp_mss = "tcp_sock"."mss_cache",
    tcp_bytes_acked = "tcp_sock"."bytes_acked",
    tcp_delivered = "tcp_sock"."delivered",
}

/// The settings that the daemon fixes when it loads the programs. They are read-only, so the
/// verifier removes the code that a setting turns off.
#[repr(C)]
#[derive(Clone, Copy, IntoBytes, Immutable)]
pub struct Settings {
    pub offsets: Offsets,
    pub tunnel_ports: TunnelPorts,
    /// The only IP protocol to follow, or zero for TCP and UDP.
    pub protocol: u32,
    /// One if `kfree_skb` has a reason argument.
    pub drop_reasons: u32,
    /// One if `net_cookie` is the offset of a cookie, and zero if of an inode number.
    pub netns_cookies: u32,
    /// One to copy packets' headers into their records.
    pub capture: u32,
    /// The number of payload bytes to copy as well.
    pub snaplen: u32,
    /// The base-2 logarithm of the jiffies in an epoch, which is about a quarter of a second.
    pub epoch_bits: u32,
    /// The number of drops from one client to one address and port that are reported in a burst.
    /// Further requests are suppressed as a flood.
    pub flood_burst: u32,
    /// One to report a FIN at every hop. Zero skips the egress hops of a forwarded FIN.
    pub every_fin: u32,
    /// One to send debug output.
    pub logs: u32,
    /// One unless the kernel is locked down, so that programs may not read its memory.
    pub reads_kernel: u32,
    /// The reason of a drop that has none.
    pub unspecified_reason: u32,
    /// The length of one of the kernel's ticks, in microseconds.
    pub tick_micros: u32,
    /// One to measure only a sample of a busy connection's packets.
    pub samples: u32,
    /// One to hold a busy node's new flows back, and only count those that succeed alike.
    pub holds: u32,
    /// One if the user's filter can depend on a flow's source address.
    pub by_source: u32,
}

/// The key of the `TARGETS` trie. The port is big-endian, and zero for any.
#[repr(C)]
#[derive(Clone, Copy, IntoBytes, Immutable)]
pub struct Target {
    pub port: [u8; 2],
    pub address: Address,
    pub padding: [u8; 2],
}

impl Target {
    /// The bits of a trie prefix that the port takes up, before the address.
    pub const PORT_BITS: u32 = 16;

    /// Returns the trie key for an address and a port in host byte order.
    #[inline(always)]
    pub const fn new(address: Address, port: u16) -> Self {
        Self { port: port.to_be_bytes(), address, padding: [0; 2] }
    }
}

/// Flags that say which traffic of a source is followed, as values of `SOURCES` and `NAMESPACES`.
pub mod source {
    /// The source's flows to addresses in `TARGETS` are followed.
    pub const CLIENT: u8 = 1;
    /// The source's DNS queries are followed, to any address.
    pub const RESOLVER: u8 = 2;
}

/// Indices in the `COUNTERS` map.
pub mod counter {
    /// Records that the ring had no room for.
    pub const RING_FULL: u32 = 0;
    /// Tuples that spilled into the flow table's LRU map.
    pub const TUPLE_SPILLS: u32 = 1;
    /// Requests that were suppressed during a flood of drops.
    pub const UNFOLLOWED: u32 = 2;
    /// Packet keys that were written to the key table's backup.
    pub const KEY_BACKUPS: u32 = 3;
    /// Sockets that spilled into the socket table's LRU map.
    pub const SOCKET_SPILLS: u32 = 4;
    /// Segments of connections that found no room in the table of those that are measured.
    pub const UNMEASURED: u32 = 5;
    /// Times that a hook has met a connection that is so busy that it is sampled.
    pub const RESTS: u32 = 6;
    /// Times that a client's flows to one address have been let be held for a while.
    pub const GATES_OPENED: u32 = 7;
    /// The number of counters.
    pub const COUNT: u32 = 8;
}

/// The size of the `HARMLESS` map. Only drop reasons below this number can be marked as harmless.
pub const MARKED_REASONS: u32 = 256;
