//! `tcp_send_reset`: why a socket on this node resets a measured connection. Reasons need Linux 6.10.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use tracer_ebpf::{connection::Step, packet::Packet};
use zerocopy::FromZeros;

use crate::{
    connections,
    drops::read_packet,
    kernel::{KernelPtr, tuple_of_socket},
    maps::micros,
    measure::report,
};

/// `skb` is the segment that provoked the reset. It is null if the socket itself aborts.
#[inline(always)]
fn keep_reason(socket: KernelPtr, skb: KernelPtr, reason: u32) -> Option<()> {
    let mut packet = Packet::new_zeroed();
    match skb.0 {
        0 => tuple_of_socket(socket, &mut packet.tuple),
        _ => read_packet(skb, &mut packet).then_some(())?,
    }
    let connection = connections::find(&packet.tuple)?.connection;
    (connection.explain_reset(reason as u8) == Step::Report).then(|| report(connection, micros()))
}

#[raw_tracepoint(tracepoint = "tcp_send_reset")]
fn viptrace_reset(ctx: RawTracePointContext) -> i32 {
    keep_reason(KernelPtr(ctx.arg(0)), KernelPtr(ctx.arg(1)), ctx.arg(2));
    0
}
