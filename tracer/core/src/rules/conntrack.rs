//! Faults of connection tracking: stale entries, lost entries, a full table and NAT clashes.

use super::{
    Case, NoDiagnosis, RuleResult,
    case::{Loss, OrSkip, require},
    cilium,
    filtering::suspects,
    has_foreign_backend,
};
use crate::{
    facts::{
        Diagnosis,
        conntrack::{
            ConntrackFull, ConntrackInvalid, Holder, LostTranslation, NatClash, ResetBy,
            StaleConntrack,
        },
    },
    flows::{Client, Direction, DropKind, Failure, Path},
    model::{
        firewall::NetfilterHook,
        net::Protocol,
        packet::Kind,
        query::{Conntrack, Setting},
    },
};

/// Finds a flow that conntrack pins to an old backend, or to no translation. An entry lasts for as
/// long as its socket keeps sending, whatever the rules become.
pub fn stale_conntrack(case: &Case<'_>) -> RuleResult {
    let flow = case.flow;
    require(flow.target.is_virtual() && case.is_in_handshake() && case.failure != Failure::Lookup)?;
    let (backend, vip) = (flow.backend(), flow.asked.dst);
    let service = flow.target.service().filter(|service| service.endpoints.is_some());
    let unlisted =
        service.zip(backend).is_some_and(|(service, to)| service.endpoint_at(to.ip()).is_none());
    // A handshake rightly keeps a backend that was listed when it began.
    require(flow.proto() == Protocol::Udp || backend.is_none() || unlisted)?;
    let last_sent = flow.requests().next_back().or_skip()?.started();
    let fresh = case.world.history.served.get(&(flow.proto(), vip));
    let newer = |started| flow.has_old_entry() || started > flow.started;
    let fresh = fresh.filter(|fresh| newer(fresh.started) && fresh.backend != backend);
    // Otherwise the rules were only just restored, or they leave out this one client.
    let working = case.client_whose_new_flows_work();
    let needs_proof = backend.is_none() || flow.proto().has_handshake();
    let fresh = fresh.filter(|_| working.is_some() || !needs_proof);
    require(fresh.is_some() || unlisted)?;

    let ruleset = case
        .ruleset(case.node_netns())?
        .filter(|rules| !rules.nat_tables(flow.family()).is_empty());
    let in_map =
        cilium::service_entry(case)?.zip(backend).map(|(it, to)| it.backends().contains(&to));
    let in_rules = ruleset.zip(backend).map(|(ruleset, to)| ruleset.translates_to(to));
    let in_rules = in_map.or(in_rules);
    let long_lived = flow.has_old_entry() || flow.last_answer().is_some();
    require(match (backend, in_rules) {
        (None, _) => case.request.is_some_and(|request| request.exit().is_some()),
        (Some(_), Some(false)) => fresh.is_some() || long_lived,
        // A leftover rule may still name the old backend. If that backend never answered, or was never
        // the Service's while this flow lasted, the rules themselves are wrong.
        (Some(_), Some(true)) if has_foreign_backend(flow, case.world) && !flow.has_old_entry() => {
            false
        }
        (Some(_), Some(true)) => {
            unlisted && fresh.is_some() && (flow.replied_before || flow.last_answer().is_some())
        }
        (Some(_), None) => {
            unlisted && fresh.as_ref().is_some_and(|fresh| long_lived || last_sent > fresh.started)
        }
    })?;
    let entry = case.ask(Conntrack { tuple: flow.asked })?;
    // A flow that is not tracked at all has no entry to be pinned by.
    require(backend.is_some() || entry != Some(&None))?;
    // A host's packets are translated before any hook, also by netfilter.
    let is_translated_at_call = flow.call.is_some()
        && flow.wire.is_some_and(|wire| Some(wire.dst) == backend)
        && (flow.client != Client::Host || entry == Some(&None));
    let entry = entry.and_then(Option::as_ref);
    let holder = match flow.client_netns(case.world) {
        Some(netns) if is_translated_at_call && entry.is_none() => {
            Holder::Socket(case.place(netns))
        }
        _ if entry.is_some() => Holder::Conntrack,
        _ => case.own_connections()?.map_or(Holder::Conntrack, Holder::Datapath),
    };
    let facts = StaleConntrack {
        holder,
        flow: case.facts(),
        old_backend: backend,
        working_client: fresh.map(|fresh| fresh.src),
        entry: entry.copied(),
        endpoints: case.endpoints(),
    };
    let by_own_client = working.is_some_and(|working| working.client == flow.client);
    Ok(Diagnosis::of(facts).certain(fresh.is_some() && (backend.is_some() || by_own_client)))
}

pub fn conntrack_invalid(case: &Case<'_>) -> RuleResult {
    let flow = case.flow;
    let symptom = match case.failure {
        Failure::Reset => LostTranslation::Packet(flow.lost_translation().or_skip()?.tuple()),
        Failure::Stalled(_) => {
            let backend =
                flow.backend().filter(|_| flow.opened.is_none_or(|own| own.dst == flow.asked.dst));
            let backend = backend.or_skip()?;
            let entry = case.ask(Conntrack { tuple: flow.asked })?.or_skip()?;
            require(entry.is_none_or(|entry| {
                !flow.aliases.contains(&entry.reply.reversed()) || entry.reply.src != backend
            }))?;
            // A datapath that keeps its own state never had an entry to lose.
            let by_netfilter =
                case.ruleset(case.node_netns())?.is_some_and(|rules| rules.translates_to(backend));
            require(by_netfilter || flow.predates_run || entry.is_some())?;
            LostTranslation::Stall(*entry)
        }
        _ => return Err(NoDiagnosis::OtherRule),
    };
    let reset = flow.paths.iter().find(|path| path.kind() == Kind::Rst);
    let reset_by = reset.map(|reset| who_sent(case, reset));
    let connections = case.own_connections()?;
    Ok(Diagnosis::of(ConntrackInvalid { flow: case.facts(), symptom, reset_by, connections }))
}

fn who_sent(case: &Case<'_>, reset: &Path) -> ResetBy {
    let first = reset.first();
    match reset.direction {
        _ if first.is_egress() && case.flow.client != Client::Host => ResetBy::Node,
        Direction::Request => ResetBy::Client(case.named(case.flow.asked.src)),
        Direction::Reply => ResetBy::Backend(case.named(first.tuple().src)),
    }
}

/// Finds a drop for a full conntrack table. The kernel gives it the same reason as a rule's drop.
pub fn conntrack_full(case: &Case<'_>) -> RuleResult {
    let tracks =
        |hook| matches!(hook, None | Some(NetfilterHook::Prerouting | NetfilterHook::Output));
    let loss = case.loss_of(|kind| matches!(kind, DropKind::Netfilter(hook) if tracks(hook)))?;
    require(loss.netns == case.node_netns() && !is_by_nftables(loss))?;
    let setting = |name: &str| {
        case.ask(Setting { path: format!("net/netfilter/nf_conntrack_{name}") })?.copied().or_skip()
    };
    let (count, limit) = (setting("count")?, setting("max")?);
    // Some entries have expired since the drop.
    require(limit > 0 && count >= limit - limit / 10)?;
    let rules = suspects(case, loss)?.known().unwrap_or_default();
    require(
        rules
            .iter()
            .all(|suspect| count >= limit && suspect.rule.hits.is_none_or(|hits| hits == 0)),
    )?;
    let facts = ConntrackFull { drop: case.drop_site(loss), count, limit };
    Ok(Diagnosis::of(facts).certain(count >= limit))
}

fn is_by_nftables(loss: Loss<'_>) -> bool {
    loss.drop.function.as_deref() == Some("nft_do_chain")
}

/// Finds a packet that conntrack dropped because another flow already has its translated tuple.
pub fn nat_clash(case: &Case<'_>) -> RuleResult {
    let confirms =
        |hook| matches!(hook, None | Some(NetfilterHook::Postrouting | NetfilterHook::Input));
    let loss = case.loss_of(|kind| matches!(kind, DropKind::Netfilter(hook) if confirms(hook)))?;
    require(
        loss.netns == case.node_netns()
            && loss.path.direction == Direction::Request
            && case.is_in_handshake(),
    )?;
    let tuple = loss.hop.tuple();

    require(
        tuple.src != case.flow.asked.src
            && !is_by_nftables(loss)
            && loss.hop.seen.packet.tunnel.is_none(),
    )?;
    let holder = case.ask(Conntrack { tuple: tuple.reversed() })?.and_then(Option::as_ref);
    let holder = holder.filter(|entry| entry.original.src != case.flow.asked.src);
    // The other flow may have ended since. Then the evidence is that no rule could have made the
    // drop.
    let no_rule = || Ok(suspects(case, loss)?.known().is_some_and(|rules| rules.is_empty()));
    require(holder.is_some() || (loss.kind != DropKind::Netfilter(None) && no_rule()?))?;
    let facts = NatClash { drop: case.drop_site(loss), holder: holder.copied() };
    Ok(Diagnosis::of(facts).certain(holder.is_some()))
}
