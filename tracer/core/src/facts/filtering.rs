//! Drops by a firewall or a BPF program.

use std::fmt;

use super::{DropSite, Explanation, Facts, Few, FlowFacts, Subject};
use crate::{
    evidence::Reply,
    flows::Direction,
    model::{
        cause::Cause,
        firewall::{Backend, NetfilterHook, Suspect},
    },
};

/// A netfilter rule, or a chain's policy, that may have dropped a packet.
#[derive(Debug)]
pub struct DropRule {
    backend: Backend,
    family: String,
    table: String,
    chain: String,
    /// None for the chain's policy.
    text: Option<String>,
    hits: Option<u64>,
    /// The command that prints its table.
    command: String,
}

impl From<&Suspect<'_>> for DropRule {
    fn from(Suspect { table, chain, rule, is_default, .. }: &Suspect<'_>) -> Self {
        Self {
            backend: table.backend,
            family: table.family.clone(),
            table: table.name.clone(),
            chain: (*chain).into(),
            text: (!is_default).then(|| rule.text.clone()),
            hits: rule.hits,
            command: table.command(),
        }
    }
}

impl DropRule {
    /// The command that undoes it, if it is the policy that Docker gives iptables' `FORWARD` chain.
    fn accept_forwarding(&self) -> Option<String> {
        let iptables = if self.family == "ip6" { "ip6tables" } else { "iptables" };
        let variant = if self.backend == Backend::IptablesLegacy { "-legacy" } else { "" };
        let is_it = self.backend != Backend::Nftables
            && (&*self.table, &*self.chain, &self.text) == ("filter", "FORWARD", &None);
        is_it.then(|| format!("{iptables}{variant} -P FORWARD ACCEPT"))
    }
}

impl fmt::Display for DropRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { backend, family, table, chain, text, hits, .. } = self;
        write!(f, "{backend} table {family} {table}, chain {chain}: ")?;
        match text {
            Some(text) => write!(f, "rule `{text}`")?,
            None => f.write_str("its policy is drop")?,
        }
        hits.filter(|hits| *hits > 0).map_or(Ok(()), |hits| write!(f, " ({hits} packets)"))
    }
}

/// The result of looking for the rule that dropped a packet.
#[derive(Debug)]
pub enum RuleSearch {
    /// Why the ruleset could not be read.
    Unreadable(String),
    /// The likeliest rules. There may be none.
    Found(Vec<DropRule>),
}

impl RuleSearch {
    pub fn of(suspects: &Reply<Vec<Suspect<'_>>>) -> Self {
        const KEPT: usize = 3;
        match suspects {
            Reply::Known(all) => Self::Found(all.iter().take(KEPT).map(DropRule::from).collect()),
            Reply::Absent => Self::Found(Vec::new()),
            Reply::Unavailable(why) => Self::Unreadable(why.clone()),
        }
    }

    fn rules(&self) -> &[DropRule] {
        if let Self::Found(rules) = self { rules } else { &[] }
    }

    /// The command that prints the likeliest rule's table.
    pub fn command(&self) -> Option<&str> {
        self.rules().first().map(|rule| &*rule.command)
    }

    pub fn lines(&self) -> Vec<String> {
        match (self, self.rules()) {
            (Self::Unreadable(why), _) => {
                vec![format!("not seen: the rule, since the ruleset could not be read: {why}")]
            }
            (_, []) => vec!["not seen: the rule; no drop rule on that hook matches now".into()],
            (_, [only]) => vec![only.to_string()],
            (_, several) => several.iter().map(|rule| format!("possibly {rule}")).collect(),
        }
    }
}

#[derive(Debug)]
pub struct FirewallDrop {
    pub subject: Subject,
    pub drop: DropSite,
    pub hook: Option<NetfilterHook>,
    /// The client was sent an error or a reset.
    pub rejects: bool,
    pub rules: RuleSearch,
}

impl Facts for FirewallDrop {
    const CAUSE: Cause = Cause::FirewallDrop;

    fn explain(&self) -> Explanation {
        let Self { subject, drop, hook, rejects, rules } = self;
        let at = hook.map(|hook| format!(" at the {hook} hook")).unwrap_or_default();
        let by = match rules.rules() {
            [DropRule { chain, text: None, .. }] => format!(", by the policy of chain {chain}"),
            [DropRule { chain, .. }] => format!(", in chain {chain}"),
            _ => String::new(),
        };
        let verb = if *rejects { "rejects" } else { "drops" };
        let what = if drop.direction == Direction::Reply { "replies from" } else { "flows to" };
        let part = if drop.is_later_fragment { "the later fragments of " } else { "" };
        Explanation::new(
            format!("the firewall of {} {verb} {part}{what} {subject}{at}{by}", drop.place),
            drop,
            "netfilter to let it pass",
        )
        .evidence(rules.lines())
        .next(drop.place.run(rules.command().unwrap_or("nft list ruleset; iptables-save -c")))
        .next(match rules.rules() {
            [only] if drop.place.is_node() => only.accept_forwarding().map(|line| {
                drop.place.run(line).changes("lets the node forward whatever no rule drops")
            }),
            _ => None,
        })
    }
}

#[derive(Debug)]
pub struct BpfDrop {
    pub flow: FlowFacts,
    pub drop: DropSite,
    pub hook: DroppingHook,
    /// The node's interface that the hook is on, unless the drop was in a pod.
    pub link: Option<String>,
    pub programs: Option<Few<String>>,
}

#[derive(Clone, Copy, Debug, strum::Display)]
pub enum DroppingHook {
    #[strum(to_string = "XDP")]
    Xdp,
    #[strum(to_string = "tc ingress")]
    TcIngress,
    #[strum(to_string = "tc egress")]
    TcEgress,
    #[strum(to_string = "cgroup ingress")]
    CgroupIngress,
    #[strum(to_string = "cgroup egress")]
    CgroupEgress,
}

impl DroppingHook {
    pub fn is_on_cgroup(self) -> bool {
        matches!(self, Self::CgroupIngress | Self::CgroupEgress)
    }
}

impl Facts for BpfDrop {
    const CAUSE: Cause = Cause::BpfDrop;

    fn explain(&self) -> Explanation {
        let Self { flow, drop, hook, link, programs } = self;
        let (place, command) = if hook.is_on_cgroup() {
            (hook.to_string(), flow.on_node("bpftool cgroup tree"))
        } else {
            let link = link.clone().unwrap_or_else(|| drop.place.to_string());
            // An older bpftool leaves tcx out of its first list.
            let list = "bpftool net show; bpftool prog show | grep -wE 'sched_cls|xdp'";
            (format!("{hook} on {link}"), drop.place.run(list))
        };
        Explanation::new(
            format!("another program drops flows to {} at {place}", flow.subject),
            drop,
            "the programs on its path to let it pass",
        )
        .evidence(programs.iter().map(|names| format!("programs at {place}: {names}")))
        .next(command)
    }
}

/// A `connect()` that had a route and sent nothing.
#[derive(Debug)]
pub struct RefusedCall {
    pub flow: FlowFacts,
    pub programs: Few<String>,
}

impl Facts for RefusedCall {
    const CAUSE: Cause = Cause::BpfDrop;

    fn explain(&self) -> Explanation {
        let Self { flow, programs } = self;
        Explanation::new(
            format!("a cgroup connect program refuses connections to {}", flow.subject),
            format!("connect() to {} has a route, and sent no packet", flow.asked.dst),
            "the call to go ahead",
        )
        .evidence([format!("programs at cgroup connect: {programs}")])
        .next(flow.on_node("bpftool cgroup tree"))
    }
}
