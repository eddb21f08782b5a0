//! cgroup `connect` and `sendmsg`: the address that an application asked for, and its process.
//!
//! A socket load balancer rewrites that address in a program on the top cgroup, and descendants'
//! programs run before it. So each hook has two programs: `sub` for the child cgroups, and `top`
//! for the cgroup itself. The first one to see a call reports it.

use aya_ebpf::{
    EbpfContext,
    helpers::generated::{bpf_get_current_comm, bpf_get_netns_cookie, bpf_get_socket_cookie},
    macros::cgroup_sock_addr,
    programs::SockAddrContext,
};
use tracer_ebpf::{
    glance::End,
    key::{hash_address, mix},
    packet::{Address, TCP, UDP, mapped},
    record::{Call, Header, hook},
};

use crate::{
    backup,
    filter::{self, Tracking},
    flood::DropBuckets,
    held::{self, gates::Gate},
    kernel::{address_of, field, netns_of_socket},
    maps::{NAMESPACES, copied, emit, epoch, is_probe, now, setting},
    state::{FlowInfo, PACKET_LIFETIME, SOCKETS, SocketState},
};

const ALLOW: i32 = 1;

/// The cgroup that a program is attached to: the top one, or one of its children.
#[derive(PartialEq)]
enum CgroupLevel {
    Top,
    Sub,
}

#[inline(always)]
fn ipv4(ctx: &SockAddrContext) -> [u32; 4] {
    zerocopy::transmute!(mapped(field!(ctx.sock_addr, user_ip4).to_ne_bytes()))
}

#[inline(always)]
fn ipv6(ctx: &SockAddrContext) -> [u32; 4] {
    [
        field!(ctx.sock_addr, user_ip6[0]),
        field!(ctx.sock_addr, user_ip6[1]),
        field!(ctx.sock_addr, user_ip6[2]),
        field!(ctx.sock_addr, user_ip6[3]),
    ]
}

/// A call, as far as it is read before it is known to be wanted.
struct Attempt<'a> {
    ctx: &'a SockAddrContext,
    hook: u32,
    cookie: u64,
    netns: u64,
    dst: Address,
    port: u16,
    protocol: u32,
    /// One in a child cgroup's program.
    seen_in_child: u32,
}

impl Attempt<'_> {
    /// Fills in all of a record but its time.
    #[inline(always)]
    fn fill(&self, record: &mut Call) {
        let Self { hook, cookie: socket, netns, .. } = *self;
        record.header = Header { time: 0, socket, netns, hook, ifindex: 0 };
        record.dst = self.dst;
        record.pid = self.ctx.tgid();
        record.dst_port = self.port;
        record.protocol = self.protocol as u16;
        let size = size_of_val(&record.command) as u32;
        // SAFETY: the helper writes `size` bytes.
        unsafe { bpf_get_current_comm(record.command.as_mut_ptr().cast(), size) };
    }

    #[inline(always)]
    fn gate(&self) -> Gate {
        let server = End { address: hash_address(&self.dst), port: self.port };
        Gate::of_call(self.netns, server, self.protocol)
    }

    /// Holds the call if it is a new socket's first and its gate is open, or finds it held already.
    /// Returns whether that leaves nothing to report. The daemon's own probes are never held.
    #[inline(always)]
    fn is_held(&self) -> bool {
        let (gate, cookie) = (self.gate(), self.cookie);
        let Some(earlier) = held::calls::find(cookie) else {
            return gate.is_open()
                && backup::find_socket(cookie) == Tracking::Ignore
                && !is_probe(cookie)
                && held::calls::hold(cookie, gate, self.seen_in_child, |record| self.fill(record));
        };
        earlier.seen_in_child = self.seen_in_child;
        let is_same = self.hook == hook::SENDMSG && earlier.is_repeated_by(gate);
        if !is_same {
            held::calls::release(cookie);
            earlier.opening.call.header.socket = 0;
        }
        is_same
    }

    #[inline(never)]
    fn report(&self) {
        let Self { hook, cookie, netns, port, protocol, seen_in_child, .. } = *self;
        let Some(bits) = copied(NAMESPACES.get_ptr(netns)) else { return };
        let address = mix(hash_address(&self.dst)) >> 32;
        let this_call = address << 32 | u64::from(epoch() << 17 | 1 << 16 | u32::from(port));

        let known = SOCKETS.get(cookie).map(|slot| &mut slot.value);
        let was_followed = known.is_some();
        if let Some(entry) = known {
            let is_reported = seen_in_child == 0 && entry.seen_in_child != 0;
            entry.seen_in_child = seen_in_child;
            if is_reported || (hook == hook::SENDMSG && this_call == entry.last_call) {
                return;
            }
        }

        let tracking = filter::match_client(bits, &self.dst, port, protocol);
        let buckets = DropBuckets::new(netns, &self.dst, port);
        if tracking == Tracking::Ignore || !buckets.admits(cookie) {
            // This call is not followed, so neither are the socket's next packets.
            if was_followed {
                SOCKETS.remove(cookie);
            }
            return backup::remove_socket(cookie);
        }
        let info = FlowInfo { buckets, dns: tracking.dns() };
        backup::add_socket(cookie, info.dns);
        if let Some(entry) = SOCKETS.insert(cookie, PACKET_LIFETIME) {
            *entry = SocketState { netns, last_call: this_call, info, seen_in_child };
        }
        emit(|record: &mut Call| {
            self.fill(record);
            record.header.time = now();
        });
        if held::is_on() && !was_followed && (protocol == u32::from(TCP) || info.dns != 0) {
            self.gate().note_followed();
        }
    }
}

#[inline(always)]
fn observe(ctx: &SockAddrContext, hook: u32, words: [u32; 4], level: CgroupLevel) {
    let protocol = field!(ctx.sock_addr, protocol);
    let port = u16::from_be(field!(ctx.sock_addr, user_port) as u16);
    // A connected socket that sends with control messages comes here with no address at all.
    let has_address = hook != hook::SENDMSG || port != 0;
    if !matches!(protocol as u8, TCP | UDP) || protocol > u8::MAX.into() || !has_address {
        return;
    }
    let dst: Address = zerocopy::transmute!(words);
    if hook == hook::SENDMSG && held::is_awaited_by(End { address: hash_address(&dst), port }) {
        return;
    }
    // SAFETY: the context is the helper's argument.
    let cookie = unsafe { bpf_get_socket_cookie(ctx.as_ptr()) };
    if level == CgroupLevel::Top
        && held::is_on()
        && held::calls::find(cookie).is_some_and(|it| core::mem::take(&mut it.seen_in_child) != 0)
    {
        return;
    }
    let netns = if setting!(netns_cookies) != 0 {
        // SAFETY: the context is the helper's argument.
        unsafe { bpf_get_netns_cookie(ctx.as_ptr()) }
    } else {
        netns_of_socket(address_of(field!(ctx.sock_addr, __bindgen_anon_1.sk)))
    };
    let seen_in_child = (level == CgroupLevel::Sub).into();
    let attempt = Attempt { ctx, hook, cookie, netns, dst, port, protocol, seen_in_child };
    if !(held::is_on() && attempt.is_held()) {
        attempt.report();
    }
}

macro_rules! programs {
    ($attach:ident, $hook:expr, $address:ident, $top:ident, $sub:ident) => {
        #[cgroup_sock_addr($attach)]
        fn $top(ctx: SockAddrContext) -> i32 {
            observe(&ctx, $hook, $address(&ctx), CgroupLevel::Top);
            ALLOW
        }

        #[cgroup_sock_addr($attach)]
        fn $sub(ctx: SockAddrContext) -> i32 {
            observe(&ctx, $hook, $address(&ctx), CgroupLevel::Sub);
            ALLOW
        }
    };
}

programs!(connect4, hook::CONNECT, ipv4, viptrace_top_c4, viptrace_sub_c4);
programs!(connect6, hook::CONNECT, ipv6, viptrace_top_c6, viptrace_sub_c6);
programs!(sendmsg4, hook::SENDMSG, ipv4, viptrace_top_s4, viptrace_sub_s4);
programs!(sendmsg6, hook::SENDMSG, ipv6, viptrace_top_s6, viptrace_sub_s6);
