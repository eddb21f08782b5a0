//! Programs that stand in for a BPF datapath: they balance, redirect, count and drop.
#![no_std]
#![no_main]

use aya_ebpf::{
    Global,
    bindings::{TC_ACT_OK, TC_ACT_SHOT, TC_ACT_STOLEN, TC_ACT_UNSPEC, xdp_action},
    helpers::generated::{bpf_redirect_neigh, bpf_redirect_peer},
    macros::{cgroup_skb, cgroup_sock_addr, classifier, map, xdp},
    maps::Array,
    programs::{SkBuffContext, SockAddrContext, TcContext, XdpContext},
};

const ETHERNET: usize = 14;
const IPV6_HEADER: usize = 40;
const ICMPV6: u8 = 58;

/// The destination that a program acts on, and what the balancer turns it into.
#[unsafe(no_mangle)]
static MATCH4: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static MATCH6: Global<[u32; 4]> = Global::new([0; 4]);
#[unsafe(no_mangle)]
static BACKEND4: Global<u32> = Global::new(0);
#[unsafe(no_mangle)]
static BACKEND6: Global<[u32; 4]> = Global::new([0; 4]);
#[unsafe(no_mangle)]
static BACKEND_PORT: Global<u32> = Global::new(0);
/// Where the redirecting programs send a match.
#[unsafe(no_mangle)]
static IFINDEX: Global<u32> = Global::new(0);

/// How many packets matched.
#[map]
static MATCHED: Array<u64> = Array::with_max_entries(1, 0);

#[inline(always)]
fn is_match4(address: u32) -> bool {
    address == MATCH4.load()
}

#[inline(always)]
fn is_match6(address: [u32; 4]) -> bool {
    let ([a, b, c, d], [e, f, g, h]) = (address, MATCH6.load());
    (a ^ e) | (b ^ f) | (c ^ g) | (d ^ h) == 0
}

/// Whether the IP packet that `word` reads from is for the matched address. Neighbour discovery
/// is left alone.
#[inline(always)]
fn matches(word: impl Fn(usize) -> u32) -> bool {
    let matched = match word(0).to_ne_bytes()[0] >> 4 {
        4 => is_match4(word(16)),
        6 if word(4).to_ne_bytes()[2] == ICMPV6 => false,
        6 => is_match6([word(24), word(28), word(32), word(36)]),
        _ => false,
    };
    if matched && let Some(count) = MATCHED.get_ptr_mut(0) {
        // SAFETY: map values stay allocated while a program runs.
        unsafe { *count += 1 };
    }
    matched
}

#[inline(always)]
fn frame_matches(ctx: &TcContext) -> bool {
    matches(|offset| ctx.load(ETHERNET + offset).unwrap_or(0))
}

/// The least that a tc program can cost.
#[classifier]
fn lab_empty(_: TcContext) -> i32 {
    TC_ACT_UNSPEC
}

#[classifier]
fn lab_pass(ctx: TcContext) -> i32 {
    frame_matches(&ctx);
    TC_ACT_OK
}

#[classifier]
fn lab_drop(ctx: TcContext) -> i32 {
    if frame_matches(&ctx) { TC_ACT_SHOT } else { TC_ACT_OK }
}

/// Takes a packet away without a drop that the kernel would report.
#[classifier]
fn lab_steal(ctx: TcContext) -> i32 {
    if frame_matches(&ctx) { TC_ACT_STOLEN } else { TC_ACT_OK }
}

/// A drop under the name of the program in which Cilium enforces egress policy.
#[classifier]
fn cil_from_container(ctx: TcContext) -> i32 {
    if frame_matches(&ctx) { TC_ACT_SHOT } else { TC_ACT_OK }
}

#[classifier]
fn lab_to_peer(ctx: TcContext) -> i32 {
    if !frame_matches(&ctx) {
        return TC_ACT_OK;
    }
    // SAFETY: the helper takes no pointers.
    unsafe { bpf_redirect_peer(IFINDEX.load(), 0) as i32 }
}

#[classifier]
fn lab_to_neigh(ctx: TcContext) -> i32 {
    if !frame_matches(&ctx) {
        return TC_ACT_OK;
    }
    // SAFETY: null asks the helper to look up the next hop itself.
    unsafe { bpf_redirect_neigh(IFINDEX.load(), core::ptr::null_mut(), 0, 0) as i32 }
}

#[xdp]
fn lab_xdp_drop(ctx: XdpContext) -> u32 {
    let (start, end) = (ctx.data(), ctx.data_end());
    if start + ETHERNET + IPV6_HEADER > end {
        return xdp_action::XDP_PASS;
    }
    // SAFETY: `matches` reads no further than an IPv6 header, which the frame has room for.
    let word =
        |offset: usize| unsafe { ((start + ETHERNET + offset) as *const u32).read_unaligned() };
    if matches(word) { xdp_action::XDP_DROP } else { xdp_action::XDP_PASS }
}

#[cgroup_skb]
fn lab_skb_drop(ctx: SkBuffContext) -> i32 {
    (!matches(|offset| ctx.load(offset).unwrap_or(0))).into()
}

/// Rewrites a call to the matched address, or refuses it if there is no backend.
macro_rules! balancer {
    ($attach:ident, $name:ident, $is_match:ident, $backend:ident, [$($field:tt)+]) => {
        #[cgroup_sock_addr($attach)]
        fn $name(ctx: SockAddrContext) -> i32 {
            // SAFETY: the context is valid while the program runs.
            let call = unsafe { &mut *ctx.sock_addr };
            if !$is_match(call.$($field)+) {
                return 1;
            }
            call.$($field)+ = $backend.load();
            call.user_port = (BACKEND_PORT.load() as u16).to_be().into();
            (BACKEND_PORT.load() != 0).into()
        }
    };
}

balancer!(connect4, lab_connect4, is_match4, BACKEND4, [user_ip4]);
balancer!(connect6, lab_connect6, is_match6, BACKEND6, [user_ip6]);

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
