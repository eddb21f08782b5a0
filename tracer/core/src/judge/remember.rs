//! What a judged flow leaves behind for other flows to be compared with.

use super::Judgement;
use crate::{
    flows::{Client, Direction, DropKind, Flow, Interest, Path},
    model::{
        cause::{Cause, Sign},
        host::Role,
        packet::Kind,
        report::Outcome,
    },
    world::{ClientTraits, Exit, ExitSource, History, PeerAddress},
};

impl Judgement {
    pub fn remember(&self, flow: &Flow, foreign: bool, history: &mut History) {
        let (report, to, started) = (&self.report, flow.destination().ip(), flow.started);
        if let Some((time, _)) = flow.lookups.iter().rev().find_map(|lookup| lookup.answer) {
            history.resolvers.extend_to(to, time);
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
        self.remember_peer(flow, history);
        match report.outcome {
            Outcome::Delivered if !flow.predates_run => {
                if !foreign {
                    history.to_own_endpoints.extend_to(report.dst, started);
                }
                self.remember_success(flow, history);
            }
            outcome if outcome.is_failure() => self.remember_failure(flow, history),
            _ => {}
        }
    }

    /// Whether it left this node, and nothing at all came back.
    pub fn went_unanswered(&self) -> bool {
        let by_silence =
            self.report.cause.is_some_and(|cause| cause.traits().sign == Sign::Silence);
        self.excuse.is_none() && (self.report.outcome == Outcome::Unanswered || by_silence)
    }

    fn remember_peer(&self, flow: &Flow, history: &mut History) {
        let Some(peer) = &self.peer else { return };
        let (pair, results) =
            ((flow.destination(), flow.client.link()), history.peers.entry(peer.path).or_default());
        let from_backend = |path: &&Path| match path.kind() {
            Kind::Icmp(icmp) => icmp.sender == flow.destination().ip(),
            _ => path.first().is_ingress() && path.first().faces_out(),
        };
        let answered = flow.paths(Direction::Reply).rfind(from_backend).map(Path::started);
        answered.max(flow.established).into_iter().for_each(|time| results.add_answer(pair, time));
        let is_tunnelled = flow.requests().any(Path::is_tunnelled);
        let to_wrong_peer = is_tunnelled && self.report.cause == Some(Cause::WrongRoute);
        let is_silent =
            (self.went_unanswered() || to_wrong_peer) && answered < Some(self.failing_since);
        if is_silent && flow.backend_delisted.is_none() {
            results.add_silence(pair, &peer.node, self.report.service.clone(), self.failing_since);
        }
        if peer.path.1 == PeerAddress::Pod && is_tunnelled {
            history.tunnels_pods.insert(flow.family());
        }
    }

    fn remember_success(&self, flow: &Flow, history: &mut History) {
        let (report, to) = (&self.report, flow.destination().ip());
        history.reached.extend_to(to, flow.started);
        let key = (report.proto, report.dst);
        if history.served.get(&key).is_none_or(|known| known.started < flow.started) {
            history.served.insert(key, report.clone());
        }
        if flow.target.is_virtual() {
            history.clients.entry(key).add(flow.client_traits(), flow.started, true);
            history.translations.insert((report.proto, report.dst, flow.destination()), ());
        }
        let Some(hop) = flow.requests().find_map(Path::exit) else { return };
        let tunnel = hop.seen.packet.tunnel;
        Exit::of(flow, hop).into_iter().for_each(|exit| history.working_exits.insert(exit, ()));
        if let Some((tunnel, peer)) = tunnel.zip(self.peer.as_ref()) {
            history.tunnel_leads_to.insert((tunnel.dst, peer.node.clone()), ());
        }
        let endpoint = flow.target.service().and_then(|service| service.endpoint_at(to));
        let to_remote_pod = self.peer.is_some() && endpoint.is_some_and(|e| e.pod.is_some());
        if tunnel.is_none() && hop.role() == Some(Role::Outward) && to_remote_pod {
            hop.index()
                .into_iter()
                .for_each(|link| history.reaches_pods.insert((link, flow.family()), ()));
        }
    }

    fn remember_failure(&self, flow: &Flow, history: &mut History) {
        let (report, to) = (&self.report, flow.destination().ip());
        if matches!(report.outcome, Outcome::Unanswered | Outcome::Dropped) {
            history.silent.extend_to(to, flow.started);
        }
        // A flow that conntrack knew before says nothing of what the rules do with new ones.
        if flow.target.is_virtual() && !flow.has_old_entry() && flow.last_answer().is_none() {
            let clients = history.clients.entry((report.proto, report.dst));
            clients.add(flow.client_traits(), flow.started, false);
        }
        let exit = flow.requests().find_map(Path::exit).and_then(|hop| Exit::of(flow, hop));
        if self.went_unanswered()
            && exit.is_some_and(|e| matches!(e.source, ExitSource::Address(_)))
        {
            history.silent_to_node.insert(to, ());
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
}

impl Flow {
    pub fn client_traits(&self) -> ClientTraits {
        ClientTraits {
            client: self.client,
            pod: self.pod.as_ref().map(|pod| pod.name.clone()),
            source: self.asked.src.ip(),
            mark: self.requests().next().map_or(0, |path| path.last().seen.mark),
            backend: self.backend(),
        }
    }
}
