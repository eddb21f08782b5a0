//! Packets that end inside a software switch.

use std::fmt;

use super::{Command, DropSite, Explanation, Facts, FlowFacts};
use crate::{
    datapath::{Agent, Switch},
    model::{cause::Cause, net::Tuple, packet::Sighting},
};

/// How a packet ended on this node.
#[derive(Debug)]
pub enum PacketEnd {
    Dropped(DropSite),
    /// It went into a switch by this port, and the kernel reported no drop.
    InSwitch {
        switch: &'static Switch,
        port: String,
        tuple: Tuple,
    },
}

impl fmt::Display for PacketEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dropped(drop) => drop.fmt(f),
            Self::InSwitch { switch: Switch { name, .. }, port, tuple } => {
                write!(f, "the packet {tuple} went into {name} by {port}, and came out of no port")
            }
        }
    }
}

#[derive(Debug)]
pub struct SwitchDrop {
    pub flow: FlowFacts,
    pub switch: &'static Switch,
    pub end: PacketEnd,
    /// The last port that saw the packet, and the packet as it was there.
    pub port: String,
    pub packet: Sighting,
    /// Where the switch's commands are run, if not on the node.
    pub tools: Option<&'static Agent>,
    /// The CNI has kinds of policy that were not read.
    pub may_be_policy: bool,
}

impl Facts for SwitchDrop {
    const CAUSE: Cause = Cause::OvsDrop;

    fn explain(&self) -> Explanation {
        const UNREAD: &str = "it may be intended: cluster state has no AdminNetworkPolicies, \
            nor this CNI's own kinds of policy";
        let Self {
            flow,
            switch: Switch { name, trace, .. },
            end,
            port,
            packet,
            tools,
            may_be_policy,
        } = self;
        let FlowFacts { node, subject, .. } = flow;
        Explanation::new(
            format!(
                "{name} on {node} drops flows to {subject}; the last port that saw them is {port}"
            ),
            end,
            "the switch to send it on",
        )
        .evidence(may_be_policy.then_some(UNREAD))
        .next(match tools {
            Some(agent) => Command::in_agent(agent, node, trace(port, packet)),
            None => flow.on_node(trace(port, packet)),
        })
    }
}
