//! Large packets that vanish while small ones pass.

use std::net::IpAddr;

use super::{DropSite, Explanation, Facts, FlowFacts, Place, link_layer::Receiver};
use crate::model::cause::Cause;

const ICMP_HEADER: u32 = 8;

#[derive(Debug)]
pub struct MtuBlackHole {
    pub flow: FlowFacts,
    pub toward: IpAddr,
    /// The size of the packets that are lost, and of the largest that passed.
    pub size: u32,
    pub passed: Option<u32>,
    /// None if they are lost beyond this node.
    pub drop: Option<DropSite>,
    /// The smallest MTU near the drop, if the packet is larger.
    pub narrowest: Option<(Receiver, u32)>,
    /// The MTU in an ICMP error that the sender was sent.
    pub announced: Option<u32>,
    /// The end of the flow that is on this node, and the other end's address.
    pub ends: (Place, IpAddr),
}

impl Facts for MtuBlackHole {
    const CAUSE: Cause = Cause::MtuBlackHole;

    fn explain(&self) -> Explanation {
        let Self { flow, toward, size, passed, drop, narrowest, announced, ends: (near, far) } =
            self;
        let (place, seen) = match drop {
            Some(drop) => (format!("on {}", flow.node), drop.to_string()),
            None => (
                "beyond this node".into(),
                format!(
                    "the handshake passed, then one {size}-byte packet was sent again and again"
                ),
            ),
        };
        let passing = passed.map_or("smaller ones".into(), |size| format!("those of {size} bytes"));
        let ip_header = if far.is_ipv4() { 20 } else { 40 };
        let payload = size.saturating_sub(ip_header + ICMP_HEADER);
        Explanation::new(
            format!("packets of {size} bytes to {toward} are lost {place}, while {passing} pass"),
            seen,
            "one MTU along the path, or an ICMP error that tells the sender",
        )
        .evidence(narrowest.iter().map(|(place, mtu)| format!("{place} has MTU {mtu}")))
        .evidence(
            announced.map(|mtu| format!("an ICMP error for MTU {mtu} was sent, and did not help")),
        )
        .next(
            near.run(format!("ping -c1 -W2 -Mdo -s {payload} {far}"))
                .note("it sends a packet of that size"),
        )
        .next(flow.on_node("ip link | grep mtu"))
    }
}
