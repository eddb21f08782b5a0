//! What a drop's reason, function and stack say about it.
//!
//! Reasons differ between kernels and many drops have none, so the functions count as well.

use crate::{
    datapath::Switch,
    model::{
        firewall::NetfilterHook,
        packet::{Drop, frames_from},
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DropKind {
    /// A copy, a duplicate, a queue purged at close, or a packet that was freed once it was sent.
    Harmless,
    /// The packet reached its destination, and no socket was listening.
    NoSocket,
    Netfilter(Option<NetfilterHook>),
    Xdp,
    TcIngress,
    TcEgress,
    CgroupIngress,
    CgroupEgress,
    /// A software switch dropped it.
    Switch,
    Checksum,
    ReversePath,
    Neighbor,
    /// The frame's destination MAC was not the interface's.
    OtherHost,
    TooBig,
    Queue,
    ListenOverflow,
    /// A tunnel, or a socket, had no route for it.
    NoOutputRoute,
    Other,
}

/// Whether no drop for this reason matters, whichever function makes it.
pub fn is_always_harmless(reason: &str) -> bool {
    const HARMFUL_IN_TCP: [&str; 6] = ["CSUM", "LISTEN_OVERFLOW", "MD5", "AO", "AUTH", "MINTTL"];
    match reason.strip_prefix("TCP_") {
        Some(rest) => !HARMFUL_IN_TCP.iter().any(|harmful| rest.starts_with(harmful)),
        None => matches!(reason, "SOCKET_CLOSE" | "QUEUE_PURGE" | "PACKET_SOCK_ERROR" | "DUP_FRAG"),
    }
}

/// Whether a packet that was freed without a reason had been sent, going by where that happened.
///
/// A driver frees a sent packet when its NIC says so, which is in a poll or an interrupt of its own.
/// A packet that is dropped is still in the hands of the kernel's transmit or receive path.
pub fn is_completed_transmission(function: &str, stack: &[String]) -> bool {
    /// Parts of the names of the functions that carry a packet.
    const PACKET_PATH: [&str; 9] = [
        "xmit",
        "qdisc",
        "netif_receive_skb",
        "netif_rx",
        "process_backlog",
        "gro_",
        "xdp",
        "veth_poll",
        "nf_hook",
    ];
    /// The functions that call a driver when its NIC has news.
    const DRIVER_CALLERS: [&str; 6] = [
        "__napi_poll",
        "napi_poll",
        "net_rx_action",
        "napi_busy_loop",
        "__handle_irq_event_percpu",
        "netpoll_poll_dev",
    ];
    // What a driver frees with interrupts off is queued, and really freed here.
    if function == "net_tx_action" {
        return true;
    }
    let callers = frames_from(function, stack).unwrap_or(stack);
    let frames = std::iter::once(function).chain(callers.iter().map(String::as_str));
    let mut inner = frames.take_while(|name| !PACKET_PATH.iter().any(|part| name.contains(part)));
    inner.any(|name| DRIVER_CALLERS.contains(&name))
}

/// Whether a packet was dropped because no entry could be made for its next hop.
pub fn got_no_neighbor_entry(drop: &Drop) -> bool {
    match drop.reason.as_deref() {
        None | Some("NOT_SPECIFIED") => {
            matches!(drop.function.as_deref(), Some("ip_finish_output2" | "ip6_finish_output2"))
        }
        Some(reason) => reason == "NEIGH_CREATEFAIL",
    }
}

/// The function that called `function`.
fn caller_of<'a>(function: &str, stack: &'a [String]) -> Option<&'a str> {
    frames_from(function, stack)?.get(1).map(String::as_str)
}

/// Whether a queueing discipline gives this reason.
fn is_of_queue(reason: &str) -> bool {
    ["QDISC_", "FQ_", "CAKE_", "DUALPI2_"].iter().any(|prefix| reason.starts_with(prefix))
}

impl DropKind {
    pub fn of(drop: &Drop) -> Self {
        const HARMLESS_FUNCTIONS: [&str; 11] = [
            // A route lookup, even our own, makes a packet up and frees it.
            "inet_rtm_getroute",
            "inet6_rtm_getroute",
            "packet_",
            "tpacket_",
            "skb_queue_purge",
            "__skb_queue_purge",
            "inet_sock_destruct",
            "udp_destruct",
            "sk_stream_kill_queues",
            "raw_",
            "rawv6_",
        ];
        let reason = drop.reason.as_deref().unwrap_or("NOT_SPECIFIED");
        let function = drop.function.as_deref().unwrap_or("");
        let begins = |text: &str, prefixes: &[&str]| prefixes.iter().any(|p| text.starts_with(p));
        // The parts that GRO has chained to a packet are freed with it, whether or not it is dropped.
        let is_part = function == "skb_release_data"
            || (function == "kfree_skb_list"
                && caller_of(function, &drop.stack) == Some("skb_release_data"));
        match reason {
            _ if is_part || begins(function, &HARMLESS_FUNCTIONS) => Self::Harmless,
            _ if is_always_harmless(reason) => Self::Harmless,
            "NO_SOCKET" => Self::NoSocket,
            "NETFILTER_DROP" => Self::Netfilter(netfilter_hook(&drop.stack)),
            "XDP" => Self::Xdp,
            "TC_INGRESS" => Self::TcIngress,
            "TC_EGRESS" => Self::TcEgress,
            "SOCKET_FILTER" => Self::CgroupIngress,
            "BPF_CGROUP_EGRESS" => Self::CgroupEgress,
            "UDP_CSUM" | "TCP_CSUM" | "IP_CSUM" => Self::Checksum,
            _ if Switch::of_drop(drop).is_some() => Self::Switch,
            "IP_RPFILTER" => Self::ReversePath,
            "OTHERHOST" => Self::OtherHost,
            "PKT_TOO_BIG" => Self::TooBig,
            "IP_OUTNOROUTES" => Self::NoOutputRoute,
            "TCP_LISTEN_OVERFLOW" => Self::ListenOverflow,
            _ if reason.starts_with("NEIGH_") || got_no_neighbor_entry(drop) => Self::Neighbor,
            _ if is_of_queue(reason) => Self::Queue,
            "NOT_SPECIFIED" if is_completed_transmission(function, &drop.stack) => Self::Harmless,
            "NOT_SPECIFIED" if drop.reason.is_none() => Self::on_old_kernel(function, &drop.stack),
            "NOT_SPECIFIED" => Self::without_reason(function, &drop.stack),
            _ => Self::Other,
        }
    }

    /// Classifies a drop by its function, on a kernel that gives no reasons. A newer kernel gives a
    /// reason for each of these.
    fn on_old_kernel(function: &str, stack: &[String]) -> Self {
        match function {
            "__netif_receive_skb_core" | "sch_handle_ingress" => Self::TcIngress,
            "__dev_queue_xmit" | "sch_handle_egress" => Self::TcEgress,
            // A damaged IP header ends here too, so the rule compares the frame's MAC.
            "ip_rcv_core" | "ip6_rcv_core" => Self::OtherHost,
            // A repeated SYN is freed here too, so this alone does not prove a refusal.
            "tcp_v4_rcv" | "tcp_v6_rcv" => Self::NoSocket,
            // A ping's answer is freed here after a raw socket has got its copy.
            "icmp_rcv" | "icmpv6_rcv" => Self::Harmless,
            "kfree_skb_list" if caller_of(function, stack) == Some("__dev_queue_xmit") => {
                Self::Queue
            }
            _ => Self::without_reason(function, stack),
        }
    }

    fn without_reason(function: &str, stack: &[String]) -> Self {
        match function {
            "nf_hook_slow" | "nft_do_chain" => Self::Netfilter(netfilter_hook(stack)),
            "nf_reinject" | "nfqnl_reinject" => Self::Netfilter(None),
            "arp_error_report" | "ndisc_error_report" => Self::Neighbor,
            "__udp4_lib_rcv" | "__udp6_lib_rcv" => Self::NoSocket,
            "ip_finish_output" | "ip6_finish_output" => Self::CgroupEgress,
            "veth_poll" => Self::Xdp,
            // CoDel drops a packet as it takes it from the queue.
            "drop_func" => Self::Queue,
            _ if function.ends_with("_dequeue") && stack.iter().any(|f| f == "__qdisc_run") => {
                Self::Queue
            }
            _ if function.contains("xdp") => Self::Xdp,
            _ if function.contains("neigh_") && !function.starts_with("bpf_") => Self::Neighbor,
            _ if function.starts_with("tcp_") || function.starts_with("inet_frag") => {
                Self::Harmless
            }
            _ => Self::Other,
        }
    }

    /// Whether the drop kept the packet from reaching its destination.
    pub fn is_fatal(self) -> bool {
        !matches!(self, Self::Harmless | Self::NoSocket)
    }

    pub fn is_by_program(self) -> bool {
        matches!(
            self,
            Self::Xdp | Self::TcIngress | Self::TcEgress | Self::CgroupIngress | Self::CgroupEgress
        )
    }
}

/// Finds the netfilter hook of a drop in its stack. The caller of `nf_hook_slow` identifies the
/// hook.
fn netfilter_hook(stack: &[String]) -> Option<NetfilterHook> {
    let callers = stack.iter().skip_while(|function| !function.starts_with("nf_hook_slow"));
    let caller = callers.map(String::as_str).find(|function| {
        !function.starts_with("nf_hook")
            && !function.starts_with("NF_HOOK")
            && *function != "br_nf_hook_thresh"
    })?;
    Some(match caller {
        "ip_rcv" | "ip_sabotage_in" | "ipv6_rcv" | "ip_sublist_rcv" | "ip6_sublist_rcv" => {
            NetfilterHook::Prerouting
        }
        "ip_local_deliver" | "ip6_input" | "br_pass_frame_up" => NetfilterHook::Input,
        "ip_forward" | "ip6_forward" | "__br_forward" => NetfilterHook::Forward,
        "__ip_local_out" | "__ip6_local_out" | "ip6_xmit" => NetfilterHook::Output,
        "ip_output" | "ip6_output" | "br_forward_finish" | "br_nf_post_routing" => {
            NetfilterHook::Postrouting
        }
        "__dev_queue_xmit" => NetfilterHook::Egress,
        _ if caller.starts_with("br_nf_pre_routing") => NetfilterHook::Prerouting,
        _ if caller.starts_with("br_nf_forward") => NetfilterHook::Forward,
        _ if caller.starts_with("__netif_receive_skb") => NetfilterHook::Ingress,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::net::NetnsId;

    fn kind(reason: Option<&str>, stack: &str) -> DropKind {
        let stack: Vec<String> = stack.split(' ').map(Into::into).collect();
        let (reason, function) = (reason.map(Into::into), stack.first().cloned());
        DropKind::of(&Drop {
            netns: NetnsId(1),
            reason,
            function,
            stack,
            segment_size: None,
            notice: None,
        })
    }

    #[test]
    fn a_packet_that_any_driver_frees_in_its_poll_was_sent() {
        for reason in [None, Some("NOT_SPECIFIED")] {
            for stack in [
                "made_up_reap made_up_poll __napi_poll net_rx_action do_softirq __dev_queue_xmit",
                "__dev_kfree_skb_any made_up_poll net_rx_action",
                "net_tx_action handle_softirqs",
            ] {
                assert_eq!(kind(reason, stack), DropKind::Harmless, "{stack}");
            }
        }
    }

    #[test]
    fn a_packet_that_is_freed_on_its_way_was_dropped() {
        for stack in [
            "made_up_send dev_hard_start_xmit sch_direct_xmit __qdisc_run net_tx_action",
            "made_up_send dev_hard_start_xmit ip_forward __napi_poll net_rx_action",
            "ip_forward __netif_receive_skb_list_core made_up_poll __napi_poll",
            "ip_error process_backlog __napi_poll",
            "ip_expire call_timer_fn",
        ] {
            assert!(kind(Some("NOT_SPECIFIED"), stack).is_fatal(), "{stack}");
        }
    }

    #[test]
    fn a_part_that_is_freed_with_its_packet_is_no_drop() {
        let stack = "skb_release_data __kfree_skb tcp_recvmsg";
        assert_eq!(kind(Some("NOT_SPECIFIED"), stack), DropKind::Harmless);
        assert_eq!(kind(None, &format!("kfree_skb_list {stack}")), DropKind::Harmless);
    }

    #[test]
    fn a_pings_answer_that_an_old_kernel_frees_is_no_drop() {
        for function in ["icmp_rcv", "icmpv6_rcv"] {
            assert_eq!(kind(None, function), DropKind::Harmless);
        }
    }

    #[test]
    fn frames_above_the_dropping_function_change_nothing() {
        let stack = "a b kfree_skb kfree_skb_list __dev_queue_xmit".split(' ').map(Into::into);
        let stack: Vec<String> = stack.collect();
        assert_eq!(DropKind::on_old_kernel("kfree_skb_list", &stack), DropKind::Queue);
        let sent = ["bpf_dispatcher_xdp", "kfree_skb", "made_up_reap", "net_rx_action"];
        assert!(is_completed_transmission("made_up_reap", &sent.map(Into::into)));
    }

    #[test]
    fn every_qdiscs_drop_is_a_queues() {
        for reason in
            ["QDISC_DROP", "QDISC_CONGESTED", "FQ_BAND_LIMIT", "FQ_FLOW_LIMIT", "CAKE_FLOOD"]
        {
            assert_eq!(kind(Some(reason), "__dev_queue_xmit"), DropKind::Queue, "{reason}");
        }
        let codel = "fq_codel_dequeue __qdisc_run net_tx_action";
        assert_eq!(kind(Some("NOT_SPECIFIED"), codel), DropKind::Queue);
    }
}
