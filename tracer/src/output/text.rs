//! The verdict as text that fits one screen: repeats are collapsed, and `-o json` has the rest.

use std::{net::SocketAddr, time::Duration};

use anstyle::AnsiColor;
use itertools::Itertools;
use tracer_core::model::{
    cause::Scope,
    net::{Brief, Protocol, WithPort},
    report::{
        AuditReport, ClientKind, Finding, FlowReport, HopHook, HopReport, Outcome, Status,
        TargetResult, Verdict,
    },
};

use tracer_fleet::{coloured, status_style};

use super::{Page, gate, measures};

/// Causes shown with their hops and evidence. Further ones get their sentence and next step.
const DETAILED: usize = 2;
const EVIDENCE_LINES: usize = 5;
const HOP_LINES: usize = 8;
/// Addresses shown a line each. More than this are collapsed into a list of names.
const TARGET_LINES: usize = 6;
const NAMES: usize = 24;
const NOTE_LETTERS: usize = 300;

pub(super) fn nanos(ns: u64) -> Brief {
    Brief(Duration::from_nanos(ns))
}

pub fn verdict(verdict: &Verdict) -> String {
    let mut page = Page::default();
    let by_cause = verdict
        .findings
        .iter()
        .into_grouping_map_by(|f| (f.scope as u8, f.cause as u8, f.retried))
        .collect::<Vec<_>>();
    let order = verdict.findings.iter().map(|f| (f.scope as u8, f.cause as u8, f.retried)).unique();
    for (at, key) in order.enumerate() {
        findings(&mut page, &by_cause[&key], at < DETAILED, verdict);
        page.gap();
    }
    targets(&mut page, verdict);
    page.gap();
    measures::tables(&mut page, verdict);
    page.gap();
    gate::lines(&mut page, verdict);
    if verdict.retried.flows > 0 {
        let causes = verdict
            .retried
            .first_packet
            .iter()
            .map(|(cause, count)| format!("{cause} ({count})"))
            .join(", ");
        let (flows, percent) = (verdict.retried.flows, verdict.retried.share * 100.0);
        page.labelled(
            "slow",
            &format!(
                "{flows} flows ({percent:.1}%) succeeded only on a retry; first packet: {causes}"
            ),
        );
    }
    if verdict.failed > verdict.failed_split.in_finding {
        page.labelled("failed", &format!("{} flows: {}", verdict.failed, verdict.failed_split));
    }
    if !verdict.probed_from.is_empty() {
        page.labelled("probes", &format!("from {}", verdict.probed_from.join(", ")));
    }
    if let Some(AuditReport { read, frontends, endpoints }) = &verdict.audit {
        let read = read.join(", ");
        page.labelled(
            "audit",
            &format!("{frontends} frontends and {endpoints} endpoints, in {read}"),
        );
    }
    if let Some(state) = verdict.cluster_state.as_ref() {
        page.labelled("cluster", &format!("from {}", state.from));
    }
    for note in &verdict.not_seen {
        let cut = note
            .char_indices()
            .nth(NOTE_LETTERS)
            .map(|(at, _)| format!("{}... (all in -o json)", &note[..at]));
        page.labelled("not seen", cut.as_ref().unwrap_or(note));
    }
    page.gap();
    // A sound node is not the news while its flows fail.
    let (impaired, failed): (Vec<_>, Vec<_>) = (verdict.findings.iter().filter(|it| !it.retried))
        .partition(|finding| finding.cause.is_of_traffic());
    let (style, word) = match verdict.status {
        Status::Healthy if !failed.is_empty() => {
            (coloured(AnsiColor::Yellow), "FLOWS FAILED".into())
        }
        Status::Healthy if !impaired.is_empty() => {
            (coloured(AnsiColor::Yellow), "TRAFFIC IMPAIRED".into())
        }
        status => (status_style(status), status.to_string().to_uppercase()),
    };
    let word = format!("{}: {word}", verdict.node);
    let tail = format!(
        "({}, {} events lost)",
        nanos(verdict.window_ns.unwrap_or(u64::MAX).min(verdict.duration_ns)),
        verdict.lost
    );
    page.last_line(style, &word, &format!("{}  {tail}", verdict.summary));
    page.finish()
}

/// Such as `shop/web-0 -> default/kubernetes 10.96.0.1:443/tcp`.
pub fn route(flow: &FlowReport) -> String {
    let client = match (&flow.pod, flow.client) {
        (Some(pod), _) => pod.to_string(),
        (None, ClientKind::Host) => "host".into(),
        (None, _) => flow.src.ip().to_string(),
    };
    let service = flow.service.as_ref().map(|name| format!("{name} ")).unwrap_or_default();
    format!("{client} -> {service}{}/{}", WithPort(flow.dst), flow.proto)
}

/// Findings with one cause: the first in full, the others by name.
fn findings(page: &mut Page, group: &[&Finding], detailed: bool, verdict: &Verdict) {
    let first = group[0];
    let style =
        coloured(if first.scope == Scope::Node { AnsiColor::Red } else { AnsiColor::Yellow });
    match &first.example {
        Some(flow) => {
            let same = |target: &&TargetResult| {
                target.service == flow.service && (flow.service.is_some() || target.dst == flow.dst)
            };
            let tried = verdict
                .targets
                .iter()
                .filter(same)
                .map(|target| target.flows)
                .sum::<u64>()
                .max(first.count);
            let word =
                if first.retried { "SLOW".into() } else { flow.outcome.to_string().to_uppercase() };
            page.headed(
                style,
                &word,
                &format!("{}  {} of {tried} flows", route(flow), first.count),
            );
        }
        None if first.cause.is_of_traffic() => page.headed(style, "IMPAIRED", &first.subject()),
        None if first.from_rules => page.headed(style, "RULES", &first.subject()),
        None => page.headed(style, "NODE", &verdict.node),
    }
    let doubt = if first.certain { "" } else { ", not certain" };
    page.labelled(
        "inferred",
        &format!("{} [{}, scope {}{doubt}]", first.summary, first.cause, first.scope),
    );
    let (changing, reading): (Vec<_>, Vec<_>) =
        first.next.iter().partition(|step| step.changes_something);
    let most = if detailed { 2 } else { 1 };
    for (at, step) in reading.iter().take(most).chain(changing.iter().take(most)).enumerate() {
        page.line(&format!("  {:<10}{}", if at == 0 { "next" } else { "" }, step.line));
    }
    if detailed {
        page.labelled("seen", &first.seen);
        page.labelled("expected", &first.expected);
        first.example.iter().for_each(|flow| hops(page, flow));
        for (at, line) in first.evidence.iter().take(EVIDENCE_LINES).enumerate() {
            page.labelled(if at == 0 { "evidence" } else { "" }, line);
        }
    }
    if group.len() > 1 {
        let name = |finding: &&Finding| match (&finding.service, &finding.example) {
            _ if finding.culprit.is_some() => finding.subject(),
            (Some(service), _) => service.to_string(),
            (None, example) => {
                example.as_ref().map_or(verdict.node.clone(), |flow| WithPort(flow.dst).to_string())
            }
        };
        page.labelled("likewise", &group[1..].iter().map(name).join(", "));
    }
}

fn hops(page: &mut Page, flow: &FlowReport) {
    let lead = flow.process.as_ref().map_or(0, |process| process.lead_ns);
    // A call long before the packet is that of an earlier datagram, or of a first try.
    let lead = if lead < 1_000_000_000 { lead } else { 0 };
    let mut rows = Vec::new();
    let mut last: (SocketAddr, SocketAddr) = (flow.src, flow.dst);
    if let Some(process) = &flow.process {
        rows.push((
            0,
            process.call.to_string(),
            "",
            format!("{} (pid {}) -> {}", process.name, process.pid, flow.dst),
        ));
    }
    let mut add = |hop: &HopReport, reply: bool| {
        let side = match (hop.hook, reply) {
            (HopHook::Xdp, _) => "xdp",
            (HopHook::TcIngress, _) => "in",
            (HopHook::TcEgress, _) => "out",
        };
        let now = if reply { (hop.dst, hop.src) } else { (hop.src, hop.dst) };
        let rewritten = match (now.0 != last.0, now.1 != last.1) {
            _ if reply => "  reply",
            (true, true) => "  both rewritten",
            (true, false) => "  source rewritten",
            (false, true) => "  destination rewritten",
            (false, false) => "",
        };
        last = now;
        let to = if flow.proto == Protocol::Icmp {
            hop.dst.ip().to_string()
        } else {
            hop.dst.to_string()
        };
        let tunnel = hop.tunnel.map(|tunnel| format!("  in {}", tunnel.kind)).unwrap_or_default();
        rows.push((
            lead + hop.ns,
            hop.node.iter().chain([&hop.interface]).join(" "),
            side,
            hop.icmp.as_ref().map_or_else(
                || format!("{} -> {to}{rewritten}{tunnel}", hop.src.ip()),
                |icmp| format!("ICMP {icmp}"),
            ),
        ));
    };
    flow.hops.iter().take(HOP_LINES).for_each(|hop| add(hop, false));
    flow.reply.last().into_iter().for_each(|hop| add(hop, true));
    if let Some(drop) = &flow.drop {
        let part = if drop.later_fragment { ", a later fragment" } else { "" };
        let what = [&drop.reason, &drop.function].into_iter().flatten().join(" in ") + part;
        rows.push((
            lead + drop.ns,
            drop.node.iter().map(String::as_str).chain(["dropped"]).join(" "),
            "",
            what,
        ));
    }
    rows.sort_by_key(|(ns, ..)| *ns);
    let width = rows.iter().map(|(_, place, ..)| place.chars().count()).max().unwrap_or(0);
    for (ns, place, side, what) in rows {
        page.row(&format!("{:>10}  {place:<width$} {side:<3}  ", nanos(ns)), &what);
    }
}

/// What no finding covers: the flows that worked, and those without a cause.
fn targets(page: &mut Page, verdict: &Verdict) {
    let shown = verdict
        .targets
        .iter()
        .filter_map(|target| Some((target, target.example.as_ref()?)))
        .collect_vec();
    let (working, other): (Vec<_>, Vec<_>) =
        shown.iter().copied().partition(|(_, flow)| flow.outcome == Outcome::Delivered);
    let collapse = shown.len() > if verdict.findings.is_empty() { TARGET_LINES } else { 2 };
    let lines = other.iter().take(TARGET_LINES).chain(working.iter().filter(|_| !collapse));
    for (at, (target, flow)) in lines.enumerate() {
        let delivered = flow.outcome == Outcome::Delivered;
        let count = if delivered { target.delivered } else { target.flows };
        let time = target
            .handshake_ns
            .map(|spread| format!(" in {}", nanos(spread.mean)))
            .unwrap_or_default();
        let style = coloured(if delivered { AnsiColor::Green } else { AnsiColor::Yellow });
        page.headed(
            style,
            &flow.outcome.to_string().to_uppercase(),
            &format!("{}  {count} of {} flows{time}", route(flow), target.flows),
        );
        if at == 0 && verdict.findings.is_empty() {
            hops(page, flow);
        }
    }
    if other.len() > TARGET_LINES {
        page.labelled(
            "",
            &format!("and {} more addresses (all in -o json)", other.len() - TARGET_LINES),
        );
    }
    if collapse && !working.is_empty() {
        let name = |target: &TargetResult| {
            target.service.as_ref().map_or(WithPort(target.dst).to_string(), ToString::to_string)
        };
        let failing: std::collections::BTreeSet<String> =
            verdict.targets.iter().filter(|target| target.failed > 0).map(name).collect();
        let names = working
            .iter()
            .map(|(target, _)| name(target))
            .dedup()
            .filter(|name| !failing.contains(name))
            .collect_vec();
        let more = names
            .len()
            .checked_sub(NAMES)
            .filter(|more| *more > 0)
            .map(|more| format!(" and {more} more (all in -o json)"));
        if !names.is_empty() {
            page.headed(
                coloured(AnsiColor::Green),
                "WORKING",
                &(names.iter().take(NAMES).join(", ") + &more.unwrap_or_default()),
            );
        }
    }
    backends(page, verdict);
}

/// Where one Service was probed: each backend, with its node.
fn backends(page: &mut Page, verdict: &Verdict) {
    let tried = verdict.targets.iter().filter(|target| target.flows > 0);
    if verdict.probed_from.is_empty() || !tried.clone().map(|target| &target.service).all_equal() {
        return;
    }
    let all = tried
        .flat_map(|target| &target.backends)
        .sorted_by_key(|backend| (&backend.node, backend.address));
    for (at, (address, results)) in all.chunk_by(|backend| backend.address).into_iter().enumerate()
    {
        let results = results.collect_vec();
        let (delivered, failed) = results
            .iter()
            .fold((0, 0), |(ok, bad), result| (ok + result.delivered, bad + result.failed));
        let by_vip = match delivered + failed {
            0 => "never reached".into(),
            tried if failed > 0 => format!("FAILS {failed} of {tried}"),
            tried => format!("works {tried} of {tried}"),
        };
        let directly = match results.iter().filter_map(|result| result.answers_directly).min() {
            Some(true) => ", answers directly",
            Some(false) => ", fails directly",
            None => "",
        };
        let pod = results[0].pod.as_ref().map(|pod| format!("{pod} ")).unwrap_or_default();
        let node = results[0].node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        page.labelled(
            if at == 0 { "backends" } else { "" },
            &format!("{pod}{address}{node}: {by_vip}{directly}"),
        );
    }
}
