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
    packet::{Address, TCP, UDP, mapped},
    record::{Call, hook},
};

use crate::{
    backup,
    filter::{self, Tracking},
    flood::DropBuckets,
    kernel::{address_of, field, netns_of_socket},
    maps::{NAMESPACES, copied, emit, epoch, header, setting},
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

#[inline(always)]
fn observe(ctx: &SockAddrContext, hook: u32, words: [u32; 4], level: CgroupLevel) -> Option<()> {
    let netns = if setting!(netns_cookies) != 0 {
        // SAFETY: the context is the helper's argument.
        unsafe { bpf_get_netns_cookie(ctx.as_ptr()) }
    } else {
        netns_of_socket(address_of(field!(ctx.sock_addr, __bindgen_anon_1.sk)))
    };
    let bits = copied(NAMESPACES.get_ptr(netns))?;
    let protocol = field!(ctx.sock_addr, protocol);
    if !matches!(protocol as u8, TCP | UDP) || protocol > u8::MAX.into() {
        return None;
    }
    // SAFETY: the context is the helper's argument.
    let cookie = unsafe { bpf_get_socket_cookie(ctx.as_ptr()) };
    let dst: Address = zerocopy::transmute!(words);
    let port = u16::from_be(field!(ctx.sock_addr, user_port) as u16);
    // A connected socket that sends with control messages comes here with no address at all.
    if hook == hook::SENDMSG && port == 0 {
        return None;
    }
    let address = words[0] ^ words[1].rotate_left(8) ^ words[2].rotate_left(16) ^ words[3];
    let this_call = u64::from(address) << 32 | u64::from(epoch() << 17 | 1 << 16 | u32::from(port));
    let seen_in_child = (level == CgroupLevel::Sub).into();

    let known = SOCKETS.get(cookie).map(|slot| &mut slot.value);
    let was_followed = known.is_some();
    if let Some(entry) = known {
        let is_reported = level == CgroupLevel::Top && entry.seen_in_child != 0;
        entry.seen_in_child = seen_in_child;
        if is_reported || (hook == hook::SENDMSG && this_call == entry.last_call) {
            return None;
        }
    }

    let tracking = filter::match_client(bits, &dst, port, protocol);
    let info = FlowInfo { buckets: DropBuckets::new(netns, &dst, port), dns: tracking.dns() };
    if tracking == Tracking::Ignore || !info.buckets.admits(cookie) {
        // This call is not followed, so neither are the socket's next packets.
        if was_followed {
            SOCKETS.remove(cookie);
        }
        backup::remove_socket(cookie);
        return None;
    }
    backup::add_socket(cookie, info.dns);
    if let Some(entry) = SOCKETS.insert(cookie, PACKET_LIFETIME) {
        *entry = SocketState { netns, last_call: this_call, info, seen_in_child };
    }
    emit(|record: &mut Call| {
        record.header = header(hook, netns, cookie, 0);
        record.dst = dst;
        record.pid = ctx.tgid();
        record.dst_port = port;
        record.protocol = protocol as u16;
        let size = size_of_val(&record.command) as u32;
        // SAFETY: the helper writes `size` bytes.
        unsafe { bpf_get_current_comm(record.command.as_mut_ptr().cast(), size) };
    });
    Some(())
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
