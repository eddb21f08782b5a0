//! Drops by a queue or for a checksum.

use std::net::IpAddr;

use super::{Command, DropSite, Explanation, Facts, FlowFacts, Subject};
use crate::model::{cause::Cause, packet::TunnelKind, query::Qdisc, text::quoted};

/// A drop by a qdisc on one of the node's interfaces.
#[derive(Debug)]
pub struct QueueDrop {
    pub flow: FlowFacts,
    pub link: String,
    /// None if the packet is still in the queue.
    pub drop: Option<DropSite>,
    /// The interface's qdisc that has dropped the most.
    pub qdisc: Option<Qdisc>,
}

impl Facts for QueueDrop {
    const CAUSE: Cause = Cause::QueueDrop;

    fn explain(&self) -> Explanation {
        let Self { flow, link, drop, qdisc } = self;
        let kind = qdisc.as_ref().map(|qdisc| format!("{} ", qdisc.kind)).unwrap_or_default();
        Explanation::new(
            format!("the {kind}qdisc on {link} drops flows to {}", flow.subject),
            match drop {
                Some(drop) => drop.to_string(),
                None => format!("the packet went into the queue of {link}, which drops others"),
            },
            "room in the queue",
        )
        .evidence(qdisc.iter().map(|Qdisc { kind, handle, drops, queued }| {
            format!("qdisc {kind} {handle} has dropped {drops} packets and holds {queued}")
        }))
        .next(flow.on_node(format!("tc -s qdisc show dev {}", quoted(link))))
    }
}

/// A drop by a qdisc whose interface is not known, as in a pod.
#[derive(Debug)]
pub struct UnplacedQueueDrop {
    pub subject: Subject,
    pub drop: DropSite,
}

impl Facts for UnplacedQueueDrop {
    const CAUSE: Cause = Cause::QueueDrop;

    fn explain(&self) -> Explanation {
        let Self { subject, drop } = self;
        let summary = format!("a qdisc in {} drops flows to {subject}", drop.place);
        Explanation::new(summary, drop, "room in the queue").next(drop.place.run("tc -s qdisc"))
    }
}

#[derive(Debug)]
pub struct BadChecksum {
    pub drop: DropSite,
    pub arrived_on: String,
    pub tunnel: Option<TunnelKind>,
    /// The source of the outermost header, and the node that has it.
    pub sender: IpAddr,
    pub sender_node: Option<String>,
}

impl Facts for BadChecksum {
    const CAUSE: Cause = Cause::BadChecksum;

    fn explain(&self) -> Explanation {
        let Self { drop, arrived_on, tunnel, sender, sender_node } = self;
        let kind = tunnel.map(|kind| format!("{kind} ")).unwrap_or_default();
        let (from, there) = match sender_node {
            Some(node) => (format!("{sender} (node {node})"), node.clone()),
            None => (sender.to_string(), sender.to_string()),
        };
        let device = format!(
            r"$(ip route get {} | sed -n 's/.* dev \([^ ]*\).*/\1/p')",
            drop.tuple.dst.ip()
        );
        Explanation::new(
            format!("{kind}packets from {from} arrive on {arrived_on} with a bad checksum"),
            drop,
            "a checksum that the sender, or its NIC, has filled in rightly",
        )
        .next(drop.place.run("nstat -as | grep CsumErrors"))
        .next(
            Command::on(there, format!("ethtool -K {device} tx-checksum-ip-generic off"))
                .changes("turns off the offload on the way to this node"),
        )
    }
}
