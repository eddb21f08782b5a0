//! sock_ops and `tcp_retransmit_skb`: a TCP socket's tuple, the start and end of its handshake, and
//! its retransmissions.

use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB, BPF_SOCK_OPS_TCP_CONNECT_CB},
    helpers::generated::bpf_get_socket_cookie,
    macros::{raw_tracepoint, sock_ops},
    programs::{RawTracePointContext, SockOpsContext},
};
use aya_log_ebpf::debug;
use tracer_ebpf::{
    key,
    packet::Tuple,
    record::{Socket, hook},
};
use zerocopy::FromZeros;

use crate::{
    backup,
    filter::Tracking,
    flood::DropBuckets,
    follow, held,
    kernel::{
        KernelPtr, address_of, field, member, netns_of_socket, set_addresses, tuple_of_socket,
    },
    maps::{NAMESPACES, emit, header, setting},
    state::{FlowInfo, SOCKETS},
};

/// The return value of a sock_ops program that changes nothing.
const OK: u32 = 1;
const TCP_SYN_SENT: u8 = 2;
const TCP_SYN_RECV: u8 = 3;

/// Reads the socket's tuple from the context, which is far cheaper than reading the socket.
#[inline(always)]
fn tuple_of(ctx: &SockOpsContext, tuple: &mut Tuple) {
    macro_rules! words {
        ($name:ident: $($at:literal)+) => { [$(field!(ctx.ops, $name[$at])),+] };
    }
    let kind = (field!(ctx.ops, family) as u16, words!(remote_ip6: 0 1 2));
    let v4 = [field!(ctx.ops, local_ip4), field!(ctx.ops, remote_ip4)];
    set_addresses(tuple, kind, v4, || [words!(local_ip6: 0 1 2 3), words!(remote_ip6: 0 1 2 3)]);
    tuple.src_port = field!(ctx.ops, local_port) as u16;
    tuple.dst_port = u32::from_be(field!(ctx.ops, remote_port)) as u16;
}

#[inline(always)]
fn handshake(ctx: &SockOpsContext) -> Option<()> {
    let hook = match ctx.op() {
        BPF_SOCK_OPS_TCP_CONNECT_CB => hook::OPENED,
        BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB => hook::ESTABLISHED,
        _ => return None,
    };
    // SAFETY: the context is the helper's argument.
    let cookie = unsafe { bpf_get_socket_cookie(ctx.as_ptr()) };
    let socket = || address_of(field!(ctx.ops, __bindgen_anon_2.sk));
    let key_of_syn = || key::segment(member!(socket(), tcp_write_seq));
    match held::is_on().then(|| held::calls::waiting(cookie)).flatten() {
        Some(call) if hook == hook::OPENED => {
            call.set_key(key_of_syn());
            tuple_of(ctx, &mut call.opening.tuple);
            return None;
        }
        // Its handshake has passed no tc hook.
        Some(_) => held::calls::release(cookie),
        None if hook == hook::ESTABLISHED => {
            held::note_established(field!(ctx.ops, snd_una).wrapping_sub(1))
        }
        None => {}
    }
    (backup::find_socket(cookie) != Tracking::Ignore || SOCKETS.get(cookie).is_some())
        .then_some(())?;
    let entry = SOCKETS.get(cookie);
    let mut tuple = Tuple::new_zeroed();
    tuple_of(ctx, &mut tuple);
    let (netns, info) = match entry {
        Some(entry) => {
            if hook == hook::ESTABLISHED {
                entry.release();
            }
            (entry.value.netns, entry.value.info)
        }
        // The entry was evicted during the handshake.
        None => {
            let netns = netns_of_socket(socket());
            (
                netns,
                FlowInfo { buckets: DropBuckets::new(netns, &tuple.dst, tuple.dst_port), dns: 0 },
            )
        }
    };
    let key = if hook == hook::OPENED {
        let key = key_of_syn();
        follow::follow_socket(&tuple, key, &info);
        key
    } else {
        key::syn_of_reply(field!(ctx.ops, snd_una).into())
    };
    emit(|record: &mut Socket| {
        (record.header, record.tuple, record.key) = (header(hook, netns, cookie, 0), tuple, key);
        (record.bytes_acked, record.segments_acked, record.payload) = (0, 0, 0);
    });
    if setting!(logs) != 0 {
        log(ctx, hook, key);
    }
    Some(())
}

/// Only a small program can log. In the tc programs, this takes the verifier past its limit.
#[inline(never)]
fn log(ctx: &SockOpsContext, hook: u32, key: u64) {
    debug!(ctx, "socket hook {}: reported handshake {:x}", hook, key);
}

#[sock_ops]
fn viptrace_sock(ctx: SockOpsContext) -> u32 {
    handshake(&ctx);
    OK
}

#[inline(always)]
fn retransmission(socket: KernelPtr, skb: KernelPtr) -> Option<()> {
    let netns = netns_of_socket(socket);
    NAMESPACES.get_ptr(netns)?;
    // A retransmitted SYN is already reported by the tc hooks.
    if matches!(member!(socket, sk_state), TCP_SYN_SENT | TCP_SYN_RECV) {
        return None;
    }
    let mut tuple = Tuple::new_zeroed();
    tuple_of_socket(socket, &mut tuple);
    let oldest = member!(socket, tcp_snd_una);
    held::disturb_connection(oldest);
    let key = key::segment(oldest);
    // Storing the key lets a drop of this segment be reported even after NAT.
    follow::follow_established(&tuple, key).then_some(())?;
    let (len, mss): (u32, u32) = (member!(skb, skb_len), member!(socket, tcp_mss));
    emit(|record: &mut Socket| {
        record.header = header(hook::RETRANSMIT, netns, member!(socket, sk_cookie), 0);
        record.tuple = tuple;
        record.key = key;
        record.bytes_acked = member!(socket, tcp_bytes_acked);
        record.segments_acked = member!(socket, tcp_delivered);
        record.payload = len.min(mss);
    });
    Some(())
}

#[raw_tracepoint(tracepoint = "tcp_retransmit_skb")]
fn viptrace_retx(ctx: RawTracePointContext) -> i32 {
    retransmission(KernelPtr(ctx.arg(0)), KernelPtr(ctx.arg(1)));
    0
}
