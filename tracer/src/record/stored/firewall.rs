//! A netfilter ruleset.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::RangeInclusive,
};

use ipnet::IpNet;
use tracer_core::model::firewall;

use super::net::{Family, Protocol};

stored! { firewall:
    struct Ruleset {
        tables: Vec<Table>,
    }

    struct Table {
        backend: Backend,
        family: String,
        name: String,
        chains: BTreeMap<String, Chain>,
        nat_targets: BTreeSet<SocketAddr>,
    }

    enum Backend {
        IptablesNft,
        IptablesLegacy,
        Nftables,
    }

    struct Chain {
        hook: Option<NetfilterHook>,
        rules: Vec<Rule>,
        policy: Option<Rule>,
    }

    enum NetfilterHook {
        Ingress,
        Prerouting,
        Input,
        Forward,
        Output,
        Postrouting,
        Egress,
    }

    struct Rule {
        text: String,
        conditions: Vec<Condition>,
        action: Action,
        hits: Option<u64>,
    }

    enum Action {
        Drop,
        Accept,
        Return,
        Jump(chain: String),
        Goto(chain: String),
        Translate(targets: Vec<SocketAddr>),
    }

    enum Condition {
        Source(nets: Vec<IpNet>),
        Destination(nets: Vec<IpNet>),
        SourcePort(ports: Vec<RangeInclusive<u16>>),
        DestinationPort(ports: Vec<RangeInclusive<u16>>),
        Protocol(proto: Option<Protocol>),
        Family(family: Family),
        InputInterface(names: Vec<String>),
        State(states: Vec<String>),
        Not(condition: Box<Condition>),
        Unknown,
        LocalSource,
        LocalDestination,
        Remembered,
    }
}
