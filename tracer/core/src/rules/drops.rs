//! Drops by a queue or for a checksum.

use super::{
    Case, NoDiagnosis, RuleResult,
    case::{OrSkip, require},
};
use crate::{
    facts::{
        Diagnosis,
        drops::{BadChecksum, QueueDrop, UnplacedQueueDrop},
    },
    flows::{DropKind, Failure},
    model::query::Qdiscs,
};

pub fn queue_drop(case: &Case<'_>) -> RuleResult {
    let path = case.furthest().or_skip()?;
    if let Some(loss) =
        case.loss().filter(|loss| loss.kind == DropKind::Queue && loss.hop.link.is_none())
    {
        let (subject, drop) = (case.subject(), case.drop_site(loss));
        return Ok(Diagnosis::of(UnplacedQueueDrop { subject, drop }));
    }
    let link = match case.loss() {
        Some(loss) if loss.kind == DropKind::Queue => loss.hop.link.as_ref().or_skip()?,
        // The egress hook comes before the queue, so a packet that is stuck in it seems to have left.
        None if case.failure == Failure::Silent => {
            let link = path
                .hops()
                .next_back()
                .filter(|hop| hop.is_egress())
                .and_then(|hop| hop.link.as_ref());
            link.filter(|link| case.world.history.queue_drops.contains(&link.index)).or_skip()?
        }
        _ => return Err(NoDiagnosis::OtherRule),
    };
    let qdiscs = case.ask(Qdiscs { link: link.index })?;
    let worst = qdiscs.and_then(|qdiscs| qdiscs.iter().max_by_key(|qdisc| qdisc.drops));
    require(case.loss().is_some() || worst.is_some_and(|qdisc| qdisc.queued > 0))?;
    Ok(Diagnosis::of(QueueDrop {
        flow: case.facts(),
        link: link.name.clone(),
        drop: case.loss().map(|loss| case.drop_site(loss)),
        qdisc: worst.cloned(),
    }))
}

pub fn bad_checksum(case: &Case<'_>) -> RuleResult {
    let loss = case.loss_of(|kind| kind == DropKind::Checksum)?;
    let first = loss.path.first();
    let tunnel = first.seen.packet.tunnel;
    let sender = tunnel.map_or(first.tuple().src.ip(), |tunnel| tunnel.src);
    Ok(Diagnosis::of(BadChecksum {
        drop: case.drop_site(loss),
        arrived_on: first.interface().into(),
        tunnel: tunnel.map(|tunnel| tunnel.kind),
        sender,
        sender_node: case.node_of(sender).map(Into::into),
    }))
}
