//! Flows that left this node, and failed beyond it.

use std::{net::SocketAddr, time::Duration};

use super::{
    Command, Explanation, Facts, FlowFacts, NamedAddress, Place, command::capture, departure::Doubt,
};
use crate::{
    flows::{Direction, Hop},
    model::{
        cause::Cause,
        net::{Brief, Protocol, Tuple, WithPort},
        packet::{Icmp, Tunnel},
        text::quoted,
    },
};

/// The options by which `viptrace trace` follows flows to one address.
pub fn filter_for(address: SocketAddr, proto: Protocol) -> String {
    let to = quoted(WithPort(address));
    if proto.is_followed_by_default() {
        format!("--to {to}")
    } else {
        format!("--to {to} --proto {proto}")
    }
}

fn trace_on(node: &str, flow: &FlowFacts) -> Command {
    Command::on(
        node,
        format!(
            "viptrace trace {} --duration 10s",
            filter_for(flow.destination.address, flow.asked.proto)
        ),
    )
}

#[derive(Debug)]
pub struct RejectedRemotely {
    pub flow: FlowFacts,
    pub error: Icmp,
    /// The node that has the address of the error's sender.
    pub peer: Option<String>,
}

impl Facts for RejectedRemotely {
    const CAUSE: Cause = Cause::RejectedRemotely;

    fn explain(&self) -> Explanation {
        let Self { flow, error: error @ Icmp { sender, .. }, peer } = self;
        let on_peer = peer.as_ref().map(|node| format!(" (on {node})")).unwrap_or_default();
        let ip = flow.destination.address.ip();
        Explanation::new(
            format!("{sender}{on_peer} rejects flows to {} with {error}", flow.destination),
            format!("the packet left this node, and {sender} answered with {error}"),
            "the backend's answer",
        )
        .next(match peer {
            Some(node) => trace_on(node, flow),
            None => Command::on(sender, format!("nft list ruleset; ip route get {ip}")),
        })
    }
}

/// A reply that left for a client elsewhere, which did not get it.
#[derive(Debug)]
pub struct ReplyUnacknowledged {
    pub flow: FlowFacts,
    pub client: NamedAddress,
    pub client_node: Option<String>,
}

impl Facts for ReplyUnacknowledged {
    const CAUSE: Cause = Cause::NoReply;

    fn explain(&self) -> Explanation {
        let Self { flow: flow @ FlowFacts { node, destination, .. }, client, client_node } = self;
        let there = client_node.clone().unwrap_or_else(|| client.address.ip().to_string());
        Explanation::new(
            format!("replies from {destination} leave {node}, and {client} does not get them"),
            "the reply left this node, and had to be sent again",
            "the client to acknowledge it",
        )
        .next(trace_on(&there, flow))
    }
}

#[derive(Debug)]
pub struct NoReply {
    pub flow: FlowFacts,
    pub last_seen: LastSeen,
    /// What is left in doubt once its source, interface and route have been checked.
    pub doubts: Vec<Doubt>,
    /// The backend's node, if that is another one.
    pub peer: Option<String>,
    /// The backend's pod, if that is on this node.
    pub local_pod: Option<Place>,
    /// A program on the way back in, whose drops no hook would see.
    pub xdp_program: Option<String>,
    pub sees_drops: bool,
}

/// How far a packet that got no answer was seen to go.
#[derive(Debug)]
pub enum LastSeen {
    /// An open connection sent the same segment again and again.
    Resent {
        copies: u32,
        during: Duration,
    },
    Leaving(Departure),
    EnteringPod {
        link: String,
    },
}

/// A packet as it left a node.
#[derive(Debug)]
pub struct Departure {
    pub link: String,
    pub tuple: Tuple,
    pub tunnel: Option<Tunnel>,
}

impl Departure {
    pub fn by(exit: &Hop) -> Self {
        Self { link: exit.interface().into(), tuple: exit.tuple(), tunnel: exit.seen.packet.tunnel }
    }

    /// The sentence for a packet that left and got no answer.
    pub fn unanswered(&self) -> String {
        let Self { link, tuple, tunnel } = self;
        let Some(Tunnel { kind, dst, port, .. }) = tunnel else {
            return format!("it left by {link} as {tuple}, and nothing came back");
        };
        let port = port.map(|port| format!(", UDP port {port}")).unwrap_or_default();
        format!("it left by {link} in {kind} to {dst}{port}, and nothing came back")
    }
}

impl Facts for NoReply {
    const CAUSE: Cause = Cause::NoReply;

    fn explain(&self) -> Explanation {
        let Self { flow, last_seen, doubts, peer, local_pod, xdp_program, sees_drops } = self;
        let seen = match last_seen {
            LastSeen::Resent { copies, during } => {
                format!("an open connection sent one segment {copies} times in {}", Brief(*during))
            }
            LastSeen::Leaving(departure) => departure.unanswered(),
            LastSeen::EnteringPod { link } => {
                format!("it went into the pod by {link}, and nothing came back")
            }
        };
        let is_syn =
            flow.asked.proto == Protocol::Tcp && !matches!(last_seen, LastSeen::Resent { .. });
        let (node, named, backend) = (&flow.node, &flow.destination, flow.destination.address);
        let on_peer = peer.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        Explanation::new(
            match last_seen {
                LastSeen::Resent { .. } => {
                    format!("{named}{on_peer} stopped answering an open connection")
                }
                LastSeen::EnteringPod { .. } => {
                    format!("{node} delivered it to {named}, which did not answer")
                }
                LastSeen::Leaving(_) if doubts.is_empty() => {
                    format!("{node} sent it on correctly, and {named}{on_peer} did not answer")
                }
                LastSeen::Leaving(_) => {
                    format!(
                        "{named}{on_peer} did not answer, and {node} may have sent it the wrong way"
                    )
                }
            },
            seen,
            if is_syn { "a SYN-ACK or a reset" } else { "a reply" },
        )
        .evidence(doubts)
        .evidence(xdp_program.iter().map(|program| {
            format!("not seen: what the XDP program {program} drops before any hook")
        }))
        .evidence((!sees_drops).then_some("not seen: drops on this node"))
        .next(match (local_pod, peer) {
            (Some(pod), _) => pod.run("ss -ltun; ip route; nstat -as"),
            (None, Some(node)) => trace_on(node, flow),
            (None, None) => {
                let filter = match flow.asked.proto {
                    Protocol::Icmp => "icmp or icmp6".into(),
                    _ => format!("port {}", backend.port()),
                };
                Command::on(backend.ip(), capture(filter))
            }
        })
    }
}

#[derive(Debug)]
pub struct LostBetweenNodes {
    pub direction: Direction,
    pub departure: Departure,
    pub from: String,
    pub to: String,
    /// For a request, how it is known that the receiver was recording at the time.
    pub clocks: Option<ClockMatch>,
}

/// What lined up two recordings' clocks.
#[derive(Clone, Copy, Debug, strum::Display)]
pub enum ClockMatch {
    #[strum(to_string = "a packet that both saw")]
    SharedPacket,
    #[strum(to_string = "their wall clocks")]
    WallClocks,
}

impl Facts for LostBetweenNodes {
    const CAUSE: Cause = Cause::LostBetweenNodes;

    fn explain(&self) -> Explanation {
        let Self { direction, departure: Departure { link, tuple, tunnel }, from, to, clocks } =
            self;
        let what = if *direction == Direction::Reply { "reply" } else { "packet" };
        let (outer, filter) = match tunnel {
            Some(Tunnel { kind, port: Some(port), .. }) => {
                (format!("{kind} on UDP port {port}"), format!("udp port {port}"))
            }
            Some(Tunnel { kind, dst, .. }) => (kind.to_string(), format!("host {dst}")),
            None => (
                format!("{} port {}", tuple.proto, tuple.dst.port()),
                format!("host {}", tuple.dst.ip()),
            ),
        };
        Explanation::new(
            format!("the network from {from} to {to} loses {outer}"),
            format!("the {what} {tuple} left {from} by {link}, and never arrived on {to}"),
            format!("the network to carry {outer} between the nodes"),
        )
        .evidence(clocks.map(|by| format!("the recordings lost no events, and overlap by {by}")))
        .next(
            Command::on(to, capture(filter))
                .note("then check what lies between the nodes, such as a security group"),
        )
    }
}
