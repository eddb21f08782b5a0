//! Differences between what the cluster asks for and what the node has programmed.

use std::{fmt, time::Duration};

use itertools::Itertools;

use super::{Explanation, Facts, Few, NamedAddress, service::list_endpoints, some_of};
use crate::{
    datapath::Proxy,
    model::{
        audit::Frontend,
        cause::Cause,
        cluster::FrontendKind,
        net::{Brief, Family},
        report::ClientKind,
    },
};

/// How each of the audit's findings begins to say what was seen.
pub const FROM_RULES: &str = "from the rules, not from a packet";
/// The most mismatches of one Service that are spelt out.
const MOST_LINES: usize = 8;

/// One frontend that is missing, or one backend of it that is missing or should not be there.
#[derive(Debug)]
pub struct Mismatch {
    pub frontend: Frontend,
    pub backend: Option<NamedAddress>,
    /// The clients that it concerns, with their interfaces. Empty if it concerns all.
    pub only_for: Vec<(ClientKind, Few<String>)>,
    pub defects: Vec<String>,
}

/// All mismatches of one Service that have one cause.
#[derive(Debug)]
pub struct RulesDiffer {
    pub node: String,
    pub cause: Cause,
    /// Never empty.
    pub mismatches: Vec<Mismatch>,
    /// What has the first of them.
    pub proxies: Vec<Proxy>,
    /// The ready endpoints of the first frontend. None if there are none, or they are unknown.
    pub endpoints: Option<Few<NamedAddress>>,
    pub file_age: Option<Duration>,
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, proto, address, .. } = self;
        match kind {
            FrontendKind::NodePort => {
                write!(f, "{} {kind} {}/{proto}", Family::of(address.ip()), address.port())
            }
            _ => write!(f, "{kind} {address}/{proto}"),
        }
    }
}

impl Mismatch {
    fn line(&self, cause: Cause) -> String {
        let frontend = &self.frontend;
        let line = match &self.backend {
            None => format!("{frontend} is not translated"),
            Some(backend) if cause == Cause::StaleEndpoint => {
                format!("{frontend} leads to {backend}")
            }
            Some(backend) => format!("{frontend} does not lead to {backend}"),
        };
        let clients = self.only_for.iter().map(|(kind, links)| match links.first() {
            Some(_) => format!("the pods behind {links}"),
            None => format!("{kind} clients"),
        });
        if self.only_for.is_empty() {
            line
        } else {
            format!("{line} for {}", clients.format(" and "))
        }
    }

    /// The word to look for in a listing of the rules.
    fn word(&self, cause: Cause) -> String {
        match (&self.backend, self.frontend.kind) {
            (Some(backend), _) if cause == Cause::StaleEndpoint => backend.address.ip().to_string(),
            (_, FrontendKind::NodePort) => self.frontend.address.port().to_string(),
            _ => self.frontend.address.ip().to_string(),
        }
    }
}

impl Facts for RulesDiffer {
    const CAUSE: Cause = Cause::MissingEndpoint;

    fn explain(&self) -> Explanation {
        let Self { node, cause, mismatches, proxies, endpoints, file_age } = self;
        let (first, cause) = (&mismatches[0], *cause);
        let (service, frontend) = (&first.frontend.service, &first.frontend);
        let backends = mismatches.iter().filter_map(|it| it.backend.as_ref());
        let backends = some_of(backends.unique_by(|backend| backend.address));
        let summary = match cause {
            Cause::MissingEndpoint => {
                format!("{node} has no rule that sends {service} to {backends}")
            }
            Cause::StaleEndpoint => {
                format!(
                    "{node} has a rule that sends {service} to what is no ready endpoint of it: {backends}"
                )
            }
            _ => format!("{node} has no rule that translates {frontend} of {service}"),
        };
        let names = proxies.iter().map(|proxy| &proxy.name).unique().join(" and ");
        let expected = match (endpoints, cause) {
            (Some(all), Cause::MissingEndpoint) => format!("a rule for each ready endpoint: {all}"),
            (Some(all), _) => format!("rules that lead to its ready endpoints: {all}"),
            (None, Cause::StaleEndpoint) => "no backend, since it has no ready endpoint".into(),
            (None, _) => "a rule that leads to its endpoints".into(),
        };
        let more = mismatches.len().checked_sub(MOST_LINES).filter(|more| *more > 0);
        let word = match cause {
            // In netfilter a backend's rule does not have its frontend's address.
            Cause::MissingEndpoint if !proxies.iter().any(|proxy| proxy.kind.comes_first()) => {
                first.backend.iter().map(|backend| backend.address.ip()).join("")
            }
            _ => first.word(cause),
        };
        let commands = proxies.iter().flat_map(|proxy| proxy.inspect(node, &word));
        Explanation::new(
            summary,
            format!("{FROM_RULES}: in {names}, {}", first.line(cause)),
            expected,
        )
        .evidence(mismatches.iter().flat_map(|it| &it.defects).unique().take(MOST_LINES))
        .evidence(mismatches.iter().take(MOST_LINES).skip(1).map(|it| it.line(cause)))
        .evidence(more.map(|more| format!("and {more} more such differences")))
        .evidence(file_age.map(|age| format!("the cluster file was {} old", Brief(age))))
        .commands(commands)
        .next(first.backend.as_ref().map(|_| list_endpoints(service)))
        .next(proxies.first().and_then(|proxy| proxy.restart(node)))
    }
}
