//! Packets that wait long in one of this node's queues.

use std::time::Duration;

use crate::{
    facts::{Command, Explanation, Facts, Place, some_of},
    model::{
        cause::Cause,
        net::{Brief, Tuple},
        query::Qdisc,
        text::quoted,
        traffic_report::Ratio,
    },
};

#[derive(Debug)]
pub struct QueueDelay {
    pub node: String,
    pub link: String,
    pub qdisc: Option<Qdisc>,
    /// The pod whose own bandwidth limit the queue is.
    pub owner: Option<Place>,
    /// The number of flows that waited longer than `limit`, and the median of those waits.
    pub flows: usize,
    pub limit: Duration,
    pub usual_wait: Duration,
    pub longest_wait: Duration,
    /// Each sender's share of the bytes that waited, the largest first.
    pub fillers: Vec<(String, Ratio)>,
    pub largest_flow: Tuple,
}

impl Facts for QueueDelay {
    const CAUSE: Cause = Cause::QueueDelay;

    fn explain(&self) -> Explanation {
        let Self { node, link, qdisc, owner, flows, fillers, largest_flow, .. } = self;
        let (wait, longest) = (Brief(self.usual_wait), Brief(self.longest_wait));
        let queue = qdisc.as_ref().map_or("queue".into(), |qdisc| format!("{} qdisc", qdisc.kind));
        let limit = owner.as_ref().map(|pod| format!(", the bandwidth limit of {pod}"));
        let filler = fillers.first().map(|(name, _)| format!("; {name} fills it"));
        let state = qdisc.as_ref().map(|Qdisc { kind, handle, drops, queued }| {
            format!(
                "qdisc {kind} {handle} on {link} held {queued} packets, and has dropped {drops}"
            )
        });
        let shares = some_of(fillers.iter().map(|(name, share)| format!("{name} {share}")));
        Explanation::new(
            format!(
                "packets wait {wait} in the {queue} of {link}{}{}",
                limit.unwrap_or_default(),
                filler.unwrap_or_default()
            ),
            format!("sampled packets of {flows} flows waited there for up to {longest}"),
            format!("a wait of under {}", Brief(self.limit)),
        )
        .evidence([
            format!("the bytes that waited were sent by: {shares}"),
            format!("the largest flow is {largest_flow}/{}", largest_flow.proto),
            format!("these {wait} are the network's, on this node, and not the server's"),
        ])
        .evidence(state)
        .next(Command::on(node, format!("tc -s qdisc show dev {}", quoted(link))))
    }
}
