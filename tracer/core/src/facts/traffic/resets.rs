//! Requests that are reset before any answer.

use std::{sync::Arc, time::Duration};

use itertools::Itertools;

use crate::{
    facts::{Command, Explanation, Facts, NamedAddress, Subject, command::capture},
    model::{cause::Cause, net::Brief, traffic::ResetSender, traffic_report::Ratio},
};

#[derive(Debug)]
pub struct ConnectionReset {
    pub subject: Subject,
    pub backend: NamedAddress,
    pub backends_node: Option<Arc<str>>,
    /// This node's name.
    pub node: String,
    pub reset: Ratio,
    /// Who sent how many, the most first.
    pub senders: Vec<(ResetSender, u64)>,
    pub reasons: Vec<String>,
    pub round_trip: Option<Duration>,
    /// The same for the Service's other backends.
    pub others: Ratio,
}

fn who(sender: ResetSender) -> &'static str {
    match sender {
        ResetSender::Backend => "the backend",
        ResetSender::BackendsHost => "the backend's kernel or firewall",
        ResetSender::Node => "this node",
        ResetSender::Between => "something between this node and the backend",
        ResetSender::Client => "the client",
    }
}

fn how_known(sender: ResetSender) -> &'static str {
    match sender {
        ResetSender::Backend | ResetSender::Client => {
            "the resets came the same way as the backend's other packets, with the same TTL, and from an open socket"
        }
        ResetSender::BackendsHost => {
            "the resets came the same way as the backend's other packets, but from no socket: it does not know the connection, or a firewall rejects it"
        }
        ResetSender::Node => "the resets came in by no interface, so this node made them",
        ResetSender::Between => {
            "the resets have the backend's address, but another TTL or interface than its other packets"
        }
    }
}

impl Facts for ConnectionReset {
    const CAUSE: Cause = Cause::ConnectionReset;

    fn explain(&self) -> Explanation {
        let Self { subject, backend, node, reset, senders, reasons, others, .. } = self;
        let by = senders.first().map_or(ResetSender::Between, |(by, _)| *by);
        let counts =
            senders.iter().map(|(by, count)| format!("{count} by {}", who(*by))).join(", ");
        let reasons =
            (!reasons.is_empty()).then(|| format!("the kernel's reason: {}", reasons.join(", ")));
        let network = self.round_trip.map(|time| {
            format!(
                "the network's round trip takes {}, and the server gave no answer to time",
                Brief(time)
            )
        });
        let others = (others.whole > 0).then(|| {
            format!(
                "on the other backends, {} of {} requests were reset",
                others.part, others.whole
            )
        });
        // libpcap finds TCP's flags only in IPv4.
        let flags = if backend.address.is_ipv4() { "tcp[13]" } else { "ip6[53]" };
        let resets = capture(format!("{flags} & 4 > 0 and tcp port {}", backend.address.port()));
        let next = match (by, &backend.pod, &self.backends_node) {
            (ResetSender::Node, ..) => {
                Command::on(node, "nft list ruleset | grep -i reject; iptables-save | grep REJECT")
            }
            (ResetSender::Backend, Some(pod), _) => {
                Command::kubectl(format!("logs {}", pod.as_arguments()))
            }
            (_, _, Some(theirs)) => Command::on(theirs, resets),
            (_, _, None) => Command::on(backend.address.ip(), resets),
        };
        Explanation::new(
            format!("{} resets {reset} of the requests to {backend} of {subject}", who(by)),
            format!(
                "{} of {} requests were reset before any answer: {counts}",
                reset.part, reset.whole
            ),
            "an answer to each request",
        )
        .evidence(reasons)
        .evidence([how_known(by)])
        .evidence(network.into_iter().chain(others))
        .next(next)
    }
}
