//! Packets that are lost between this node and a peer.

use std::{net::IpAddr, time::Duration};

use crate::{
    facts::{Command, Explanation, Facts, NamedAddress, some_of},
    model::{
        cause::Cause,
        net::Brief,
        query::LinkCounts,
        text::quoted,
        traffic_report::{Ratio, Remote},
    },
};

#[derive(Debug)]
pub struct PacketLoss {
    pub node: String,
    /// One peer, or all if the loss is common to them.
    pub lossy: Vec<(Remote, Ratio)>,
    pub others: Vec<(Remote, Ratio)>,
    /// Whether another peer got enough, and lost little enough, to clear this node's uplink.
    pub has_clean_peer: bool,
    /// An address that the lost packets were for.
    pub address: Option<IpAddr>,
    /// Set if the peer's other backends lose nothing.
    pub only_backend: Option<NamedAddress>,
    pub round_trip: Option<Duration>,
    /// The median time in the servers, and the longest time that an answer took in all.
    pub server_time: Option<Duration>,
    pub slowest: Option<Duration>,
    pub uplinks: Vec<Uplink>,
}

/// An interface's counters, as they were at the first loss and as they are now.
#[derive(Clone, Debug)]
pub struct Uplink {
    pub name: String,
    pub first: LinkCounts,
    pub latest: LinkCounts,
}

impl Uplink {
    fn describe(&self) -> String {
        let count = |what: &str, of: fn(&LinkCounts) -> u64| {
            let (total, before) = (of(&self.latest), of(&self.first));
            let more = total.checked_sub(before).filter(|more| *more > 0);
            let more = more.map(|more| format!(" ({more} since the first loss)"));
            format!("{total} {what}{}", more.unwrap_or_default())
        };
        format!(
            "the uplink {} has counted {}, {}, {} and {}",
            self.name,
            count("send errors", |counts| counts.send_errors),
            count("send drops", |counts| counts.send_drops),
            count("receive errors", |counts| counts.receive_errors),
            count("receive drops", |counts| counts.receive_drops),
        )
    }
}

fn shares(peers: &[(Remote, Ratio)]) -> String {
    some_of(
        peers.iter().map(|(peer, loss)| format!("{peer} {loss} ({} of {})", loss.part, loss.whole)),
    )
}

impl Facts for PacketLoss {
    const CAUSE: Cause = Cause::PacketLoss;

    fn explain(&self) -> Explanation {
        let Self { node, lossy, others, uplinks, .. } = self;
        let (summary, comparison) = match &lossy[..] {
            [(peer, loss)] => (
                format!("the network loses {loss} of the packets from {node} to {peer}"),
                Some(match self.has_clean_peer {
                    true => "other peers lose far less, so the fault is not on this node's uplink",
                    false => {
                        "no other peer got enough to compare with, so this node's uplink is not cleared"
                    }
                }),
            ),
            _ => (
                format!(
                    "the network loses packets from {node} to all {} peers that got enough to tell, which points at this node's uplink",
                    lossy.len()
                ),
                None,
            ),
        };
        let times = [
            self.round_trip.map(|time| format!("the network's round trip takes {}", Brief(time))),
            self.server_time.map(|time| format!("the servers take {}", Brief(time))),
            self.slowest.map(|time| {
                format!("with the network's losses an answer took up to {}", Brief(time))
            }),
        ];
        let times = Some(itertools::join(times.iter().flatten(), "; ")).filter(|it| !it.is_empty());
        let only_backend = self.only_backend.as_ref().map(|backend| {
            format!("only packets for {backend} are lost, so they may be lost on its own node")
        });
        let counters = uplinks.iter().filter(|_| !self.has_clean_peer);
        let link =
            uplinks.iter().max_by_key(|uplink| uplink.latest.sent).map(|uplink| &uplink.name);
        let on_peer = match &lossy[..] {
            [(Remote::Node(peer), _)] => {
                Some(Command::on(peer, "viptrace trace --duration 30s").note("for drops there"))
            }
            [_] => self.address.map(|ip| Command::on(node, format!("ping -c 200 -i 0.05 -q {ip}"))),
            _ => None,
        };
        Explanation::new(
            summary,
            format!("segments or lookups left this node and were lost: {}", shares(lossy)),
            "next to none, on a path that otherwise works",
        )
        .evidence(only_backend)
        .evidence(
            (!others.is_empty()).then(|| format!("loss to the other peers: {}", shares(others))),
        )
        .evidence(comparison)
        .evidence(counters.map(Uplink::describe))
        .evidence(times)
        .next(on_peer)
        .next(Command::on(
            node,
            format!(
                "ip -s -s link show{}",
                link.map(|it| format!(" dev {}", quoted(it))).unwrap_or_default()
            ),
        ))
    }
}

/// One lookup whose query or answer was lost. Its flow counts towards its peer's [`PacketLoss`].
#[derive(Debug)]
pub struct LostLookup {
    pub resolver: NamedAddress,
}

impl Facts for LostLookup {
    const CAUSE: Cause = Cause::PacketLoss;

    fn explain(&self) -> Explanation {
        Explanation::new(
            format!("a query to {} or its answer was lost", self.resolver),
            "the resolver answers other such queries",
            "an answer to every query",
        )
    }
}
