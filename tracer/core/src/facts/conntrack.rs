//! Connection tracking that keeps an old entry, loses one, or has no room.

use std::net::SocketAddr;

use super::{Command, DropSite, Endpoints, Explanation, Facts, FlowFacts, NamedAddress, Place};
use crate::model::{
    cause::Cause,
    net::{Protocol, Tuple},
    query::Connection,
};

fn describe(entry: &Connection) -> String {
    format!("conntrack entry: {} {}, reply {}", entry.original.proto, entry.original, entry.reply)
}

#[derive(Debug)]
pub struct StaleConntrack {
    pub flow: FlowFacts,
    pub holder: Holder,
    /// None if the entry has no translation.
    pub old_backend: Option<SocketAddr>,
    /// The client of a newer flow that was answered.
    pub working_client: Option<SocketAddr>,
    pub entry: Option<Connection>,
    pub endpoints: Endpoints,
}

/// What keeps a flow's backend.
#[derive(Debug)]
pub enum Holder {
    Conntrack,
    /// A socket in this namespace, which a socket load balancer connected to the backend itself.
    Socket(Place),
    /// A datapath's own table. It comes with the command that shows it.
    Datapath(Command),
}

impl Facts for StaleConntrack {
    const CAUSE: Cause = Cause::StaleConntrack;

    fn explain(&self) -> Explanation {
        let Tuple { proto, src, dst: vip } = self.flow.asked;
        let holds = (self.old_backend)
            .map_or("no translation".into(), |backend| format!("the old backend {backend}"));
        let (port, vip_port) = (src.port(), vip.port());
        let entry =
            format!("-p {proto} -s {} --sport {port} -d {} --dport {vip_port}", src.ip(), vip.ip());
        let family = if vip.is_ipv4() { "" } else { " -f ipv6" };
        let (summary, commands) = match &self.holder {
            Holder::Conntrack => (
                format!("a conntrack entry pins the socket {src} to {holds}, while new flows work"),
                vec![
                    self.flow.on_node(format!("conntrack -L {entry}{family}")),
                    self.flow
                        .on_node(format!("conntrack -D {entry}{family}"))
                        .changes("deletes that entry"),
                ],
            ),
            Holder::Socket(place) => (
                format!(
                    "the socket {src} is still connected to {holds}, which a socket load balancer gave it; its program must open a new one"
                ),
                vec![
                    place.run(format!("ss -np --{proto} sport = :{port}")),
                    place
                        .run(format!("ss -K --{proto} sport = :{port}"))
                        .changes("closes that socket")
                        .note("or restart its program"),
                ],
            ),
            Holder::Datapath(connections) => (
                format!(
                    "the datapath's own table pins the socket {src} to {holds}, while new flows work"
                ),
                vec![connections.clone()],
            ),
        };
        Explanation::new(
            summary,
            match proto {
                Protocol::Udp => format!("a long-lived UDP flow to {vip} keeps {holds}"),
                _ => format!("each SYN from that port to {vip} keeps {holds}"),
            },
            &self.endpoints,
        )
        .evidence([match self.working_client {
            Some(client) => format!("new flows work: one from {client} was answered"),
            None => "new flows should work: no rule translates to that address any more".into(),
        }])
        .evidence(self.entry.as_ref().map(describe))
        .commands(commands)
    }
}

#[derive(Debug)]
pub struct ConntrackInvalid {
    pub flow: FlowFacts,
    pub symptom: LostTranslation,
    pub reset_by: Option<ResetBy>,
    /// The command that shows the datapath's own connections, if it keeps its own.
    pub connections: Option<Command>,
}

#[derive(Debug)]
pub enum LostTranslation {
    /// A packet of the connection had these addresses, which were not translated.
    Packet(Tuple),
    /// The connection stalled, and conntrack has a different entry for it, or none.
    Stall(Option<Connection>),
}

#[derive(Debug)]
pub enum ResetBy {
    Node,
    Client(NamedAddress),
    Backend(NamedAddress),
}

impl Facts for ConntrackInvalid {
    const CAUSE: Cause = Cause::ConntrackInvalid;

    fn explain(&self) -> Explanation {
        let FlowFacts { node, subject, asked, destination } = &self.flow;
        let backend = destination.address;
        let ending = match &self.reset_by {
            None => "it hangs, and nobody has reset it yet".into(),
            Some(ResetBy::Node) => format!("the node {node} itself reset it"),
            Some(ResetBy::Client(client)) => format!("the client {client} reset it"),
            Some(ResetBy::Backend(backend)) => format!("the backend {backend} reset it"),
        };
        let (seen, entry) = match &self.symptom {
            LostTranslation::Packet(tuple) => {
                (format!("an open connection's packet went as {tuple}"), None)
            }
            LostTranslation::Stall(entry) => (
                format!("the open connection to {backend} stalled"),
                Some(entry.as_ref().map_or("conntrack has no entry for it".into(), describe)),
            ),
        };
        Explanation::new(
            format!("{node} lost the translation of an open connection to {subject}; {ending}"),
            seen,
            format!("every packet translated between {} and {backend}", asked.dst),
        )
        .evidence(entry)
        .next(match &self.connections {
            Some(connections) => connections.clone(),
            None => {
                self.flow.on_node("conntrack -S; sysctl net.netfilter.nf_conntrack_tcp_be_liberal")
            }
        })
    }
}

#[derive(Debug)]
pub struct ConntrackFull {
    pub drop: DropSite,
    pub count: i64,
    pub limit: i64,
}

impl Facts for ConntrackFull {
    const CAUSE: Cause = Cause::ConntrackFull;

    fn explain(&self) -> Explanation {
        const BY_KIND: &str =
            "conntrack -S; conntrack -L | awk '{print $1, $4}' | sort | uniq -c | sort -rn | head";
        let Self { drop: drop @ DropSite { place: node, .. }, count, limit } = self;
        let doubled = limit.saturating_mul(2);
        Explanation::new(
            format!("the conntrack table of {node} is full, with {count} of {limit} entries, so new flows are dropped"),
            drop,
            "room for each new flow",
        )
        .evidence([format!("net.netfilter.nf_conntrack_count = {count}, net.netfilter.nf_conntrack_max = {limit}")])
        .next(node.run(BY_KIND))
        .next(node.run(format!("sysctl -w net.netfilter.nf_conntrack_max={doubled}")).changes("doubles the limit"))
    }
}

#[derive(Debug)]
pub struct NatClash {
    pub drop: DropSite,
    /// The other flow that has the translated address and port.
    pub holder: Option<Connection>,
}

impl Facts for NatClash {
    const CAUSE: Cause = Cause::NatClash;

    fn explain(&self) -> Explanation {
        let (node, Tuple { src, dst, .. }) = (&self.drop.place, self.drop.tuple);
        Explanation::new(
            format!("source NAT has run out of ports on {} for {dst}", src.ip()),
            &self.drop,
            "a free source port for each connection",
        )
        .evidence(
            self.holder.map(|entry| format!("{src} is taken by another {}", describe(&entry))),
        )
        .next(node.run(format!("conntrack -L --reply-dst {}; conntrack -S", src.ip())))
    }
}
