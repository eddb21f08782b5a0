//! One address that several pods have.

use std::net::IpAddr;

use itertools::Itertools;

use super::{Command, Explanation, Facts, FlowFacts, Place};
use crate::model::{cause::Cause, service::Name};

#[derive(Debug)]
pub struct DuplicateAddress {
    pub flow: FlowFacts,
    pub address: IpAddr,
    /// The Pod objects that have it, each with its node.
    pub listed: Vec<(Name, Option<String>)>,
    /// The namespaces on this node that have it, each with the node's interface to it.
    pub holders: Vec<(Place, String)>,
    /// The interface by which the packet went into a pod.
    pub entered_by: Option<String>,
}

impl Facts for DuplicateAddress {
    const CAUSE: Cause = Cause::DuplicateAddress;

    fn explain(&self) -> Explanation {
        let Self { flow, address, listed, holders, entered_by } = self;
        let names = match listed.len() < holders.len() {
            true => holders.iter().map(|(place, _)| place.to_string()).join(" and "),
            false => listed.iter().map(|(pod, _)| format!("pod {pod}")).join(" and "),
        };
        let links = holders.iter().map(|(_, link)| link).join(" and ");
        Explanation::new(
            format!(
                "{names} have the same address {address}, so flows to {} can reach the wrong one",
                flow.subject
            ),
            match entered_by {
                Some(link) => format!("packets for {address} went into the pod behind {link}"),
                None => format!("a flow that depends on {address} failed"),
            },
            "one pod for each address",
        )
        .evidence(
            (!links.is_empty()).then(|| format!("the namespaces behind {links} have {address}")),
        )
        .evidence(listed.iter().map(|(pod, node)| {
            let on = node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
            format!("the cluster lists {address} for pod {pod}{on}")
        }))
        .next(Command::kubectl(format!("get pods -A -o wide | grep -wF {address}")))
        .next(flow.on_node(format!("ip route get {address}; ip neigh show {address}")))
    }
}
