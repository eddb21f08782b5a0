//! Large packets that vanish while small ones pass.

use std::net::IpAddr;

use super::{DropSite, Explanation, Facts, FlowFacts, link_layer::Receiver};
use crate::model::cause::Cause;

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
}

impl Facts for MtuBlackHole {
    const CAUSE: Cause = Cause::MtuBlackHole;

    fn explain(&self) -> Explanation {
        let Self { flow, toward, size, passed, drop, narrowest, announced } = self;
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
        let payload = size.saturating_sub(48);
        Explanation::new(
            format!("packets of {size} bytes to {toward} are lost {place}, while {passing} pass"),
            seen,
            "one MTU along the path, or an ICMP error that tells the sender",
        )
        .evidence(narrowest.iter().map(|(place, mtu)| format!("{place} has MTU {mtu}")))
        .evidence(
            announced.map(|mtu| format!("an ICMP error for MTU {mtu} was sent, and did not help")),
        )
        .next(flow.on_node(format!("ip link | grep mtu; ping -c1 -Mdo -s {payload} {toward}")))
    }
}
