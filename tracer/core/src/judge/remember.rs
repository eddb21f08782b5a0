//! What a judged flow leaves behind for other flows to be compared with.

use super::Judgement;
use crate::{
    flows::{Client, DropKind, Flow, Interest, Path},
    model::{cause::Sign, host::Role, report::Outcome},
    world::History,
};

impl Judgement {
    pub fn remember(&self, flow: &Flow, foreign: bool, history: &mut History) {
        let (report, to, started) = (&self.report, flow.destination().ip(), flow.started);
        if flow.lookups.iter().any(|lookup| lookup.answer.is_some()) {
            history.resolvers.insert(to, ());
        }
        if foreign {
            history.to_foreign_pods.extend_to(report.dst, started);
        }
        let drops = flow.paths.iter().filter_map(Path::fatal_drop);
        for link in
            drops.filter(|hop| hop.dropped == Some(DropKind::Queue)).filter_map(|hop| hop.index())
        {
            history.queue_drops.insert(link, ());
        }
        match report.outcome {
            Outcome::Delivered if !flow.predates_run => {
                history.reached.extend_to(to, started);
                if !foreign {
                    history.to_own_endpoints.extend_to(report.dst, started);
                }
                let key = (report.proto, report.dst);
                if history.served.get(&key).is_none_or(|known| known.started < started) {
                    history.served.insert(key, report.clone());
                }
                let exit = flow
                    .requests()
                    .find_map(Path::exit)
                    .filter(|hop| hop.seen.packet.tunnel.is_none());
                if let Some(hop) =
                    exit.filter(|hop| hop.role() == Some(Role::Outward) && self.peer.is_some())
                    && let Some(link) = hop.index().filter(|_| {
                        flow.target
                            .service()
                            .and_then(|s| s.endpoint_at(to))
                            .is_some_and(|e| e.pod.is_some())
                    })
                {
                    history.reaches_pods.insert((link, flow.family()), ());
                }
            }
            outcome if outcome.is_failure() => {
                if matches!(outcome, Outcome::Unanswered | Outcome::Dropped) {
                    history.silent.extend_to(to, started);
                }
                if flow.client == Client::Host
                    && (report.drop.as_ref().is_some_and(|drop| !drop.in_pod)
                        || report.cause.is_some_and(|cause| cause.traits().sign == Sign::Switch))
                {
                    history.host_dropped.insert(report.dst, ());
                }
                if flow.interest == Interest::Upstream {
                    history.upstream.insert(flow.client.link(), report.clone());
                }
            }
            _ => {}
        }
    }
}
