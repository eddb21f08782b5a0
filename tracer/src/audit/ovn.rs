//! Reads OVN's load balancers from the flows and groups that it has put on its bridge.
//!
//! Each logical switch and router is a value of the flows' `metadata`. A balancer is a flow that
//! matches a destination and translates it, itself or through the buckets of a group.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use tracer_core::{
    datapath::ovn::BRIDGE,
    model::{
        audit::{ClientGroup, Entry, View},
        net::Protocol,
        report::ClientKind,
    },
};

use super::{Destination, Request};
use crate::host::tools::Tools;

/// The number of a logical switch or router.
type Datapath = u64;
/// An address, and its protocol and port unless the balancer takes all of them.
type Vip = (IpAddr, Option<(Protocol, u16)>);

#[derive(Debug, Default)]
pub struct Bridge {
    /// The datapath that each port's packets enter, by the port's name.
    ports: HashMap<String, Datapath>,
    balancers: HashMap<Vip, BTreeMap<Datapath, Vec<SocketAddr>>>,
    /// The datapaths that choose among backends by a match that cannot be read.
    unfamiliar: BTreeSet<Datapath>,
}

impl Bridge {
    pub async fn read(tools: &Tools) -> Result<Self> {
        let socket = format!("unix:{}", management_socket()?);
        let dump = |what: &str| {
            let arguments = ["-O", "OpenFlow15", "--names", "--no-stats", what, &socket];
            tools.run(tools.namespaces.node, "ovs-ofctl", arguments.map(Into::into).into())
        };
        let failure = || format!("ovs-ofctl does not run under {}", tools.host_root.display());
        let flows = dump("dump-flows").await.with_context(failure)?;
        Ok(Self::parse(&flows, &dump("dump-groups").await.with_context(failure)?))
    }

    fn parse(flows: &str, groups: &str) -> Self {
        let groups: HashMap<u64, Vec<SocketAddr>> = (groups.lines())
            .filter_map(|line| Some((number_after(line, "group_id=")?, nat_targets(line))))
            .collect();
        let mut bridge = Self::default();
        for (conditions, actions) in flows.lines().filter_map(|line| line.split_once("actions=")) {
            let group = number_after(actions, "group:").and_then(|id| groups.get(&id));
            let backends = group.cloned().unwrap_or_else(|| nat_targets(actions));
            if backends.is_empty() && !conditions.contains("in_port=") {
                continue;
            }
            let flow = Match::of(conditions);
            match (flow.text("in_port"), flow.number("metadata")) {
                (Some(port), None) => {
                    let port = port.trim_matches('"').to_string();
                    bridge.ports.extend(datapath_set_by(actions).map(|datapath| (port, datapath)));
                }
                (_, Some((datapath, _))) if !backends.is_empty() && !flow.is_affinity() => {
                    match flow.vip() {
                        Some(vip) => bridge
                            .balancers
                            .entry(vip)
                            .or_default()
                            .entry(datapath)
                            .or_default()
                            .extend(backends),
                        None => bridge.unfamiliar.extend(group.map(|_| datapath)),
                    }
                }
                _ => {}
            }
        }
        bridge
    }

    /// A view for each switch that has pods. The host's and outsiders' packets meet the routers.
    pub fn views(&self, request: &Request, clients: &[ClientKind]) -> Result<Vec<View>> {
        let datapath_of = |link| Some((*self.ports.get(&request.host.link_name(link))?, link));
        let switches = request.pod_links.iter().copied().filter_map(datapath_of).into_group_map();
        ensure!(!self.ports.is_empty(), "{BRIDGE} has no flows for its ports");
        let mut views = Vec::new();
        for (switch, links) in switches.iter().sorted() {
            let pods = ClientGroup { kind: ClientKind::Pod, links: links.clone() };
            views.push(
                request.view(pods, |to| Ok(self.look_up(to, |datapath| datapath == *switch)))?,
            );
        }
        let has_routers =
            self.balancers.values().flat_map(BTreeMap::keys).any(|it| !switches.contains_key(it));
        for kind in clients.iter().filter(|kind| **kind != ClientKind::Pod && has_routers) {
            views.push(
                request.view(*kind, |to| Ok(self.look_up(to, |it| !switches.contains_key(&it))))?,
            );
        }
        Ok(views)
    }

    fn look_up(&self, to: Destination, is_met: impl Fn(Datapath) -> bool) -> Option<Entry> {
        let (ip, port) = (to.address.ip(), to.address.port());
        let found = [Some((to.proto, port)), None].into_iter().find_map(|ports| {
            let met =
                self.balancers.get(&(ip, ports))?.iter().filter(|(datapath, _)| is_met(**datapath));
            let backends = met.flat_map(|(_, backends)| backends);
            let backends = backends
                .map(|it| SocketAddr::new(it.ip(), if it.port() == 0 { port } else { it.port() }));
            Some(backends.unique().collect_vec()).filter(|backends| !backends.is_empty())
        });
        found
            .map(Entry::of)
            .or_else(|| self.unfamiliar.iter().copied().any(&is_met).then_some(Entry::Unknown))
    }
}

/// The path of the bridge's OpenFlow socket, which differs between installations.
fn management_socket() -> Result<String> {
    let name = format!("{BRIDGE}.mgmt");
    let paths = procfs::net::unix()?.into_iter().filter_map(|socket| socket.path);
    let path = paths.into_iter().find(|path| path.is_absolute() && path.ends_with(&name));
    Ok(path.with_context(|| format!("nothing listens at {name}"))?.display().to_string())
}

/// The fields that a flow matches.
struct Match<'a>(HashMap<&'a str, &'a str>);

impl<'a> Match<'a> {
    fn of(text: &'a str) -> Self {
        Self(
            text.split([',', ' '])
                .map(|field| field.split_once('=').unwrap_or((field, "")))
                .collect(),
        )
    }

    fn text(&self, field: &str) -> Option<&'a str> {
        self.0.get(field).copied()
    }

    /// A field's value and its mask.
    fn number(&self, field: &str) -> Option<(u64, u64)> {
        let text = self.text(field)?;
        match text.split_once('/') {
            Some((value, mask)) => number(value).zip(number(mask)),
            None => Some((number(text)?, u64::MAX)),
        }
    }

    /// The bits of a register that `mask` has, if the flow matches all of them.
    fn bits(&self, register: &str, mask: u64) -> Option<u64> {
        let (value, _) = self.number(register).filter(|(_, matched)| matched & mask == mask)?;
        Some((value & mask) >> mask.trailing_zeros())
    }

    /// Whether it sends a client that session affinity remembers back to its one backend.
    fn is_affinity(&self) -> bool {
        self.bits("reg9", 1 << 6) == Some(1)
    }

    /// Releases differ in whether they match the packet's fields, or copies of them in registers.
    fn vip(&self) -> Option<Vip> {
        let word = |register| self.bits(register, u32::MAX.into()).map(|bits| bits as u32);
        let address = match self.text("nw_dst").or(self.text("ipv6_dst")) {
            Some(text) => text.parse().ok()?,
            None if self.0.keys().any(|key| matches!(*key, "tcp6" | "udp6" | "sctp6" | "ipv6")) => {
                let words: Option<Vec<u32>> =
                    ["reg0", "reg1", "reg2", "reg3"].map(word).into_iter().collect();
                Ipv6Addr::from_bits(
                    words?.into_iter().fold(0, |bits, it| bits << 32 | u128::from(it)),
                )
                .into()
            }
            None => Ipv4Addr::from_bits(word("reg0")?).into(),
        };
        let named = self.0.keys().find_map(|key| key.trim_end_matches('6').parse().ok());
        let ports = match (named, self.bits("reg1", 0xff_0000).filter(|_| word("reg1").is_none())) {
            (Some(proto), _) => {
                let port = self.bits("tp_dst", 0xffff).or(self.bits("reg9", 0xffff_0000));
                Some((proto, port?))
            }
            (None, Some(6)) => Some((Protocol::Tcp, self.bits("reg1", 0xffff)?)),
            (None, Some(17)) => Some((Protocol::Udp, self.bits("reg1", 0xffff)?)),
            (None, Some(132)) => Some((Protocol::Sctp, self.bits("reg1", 0xffff)?)),
            (None, _) => None,
        };
        Some((address, ports.map(|(proto, port)| (proto, port as u16))))
    }
}

fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok())
}

fn number_after(text: &str, prefix: &str) -> Option<u64> {
    number(text.split_once(prefix)?.1.split([',', ' ', ')']).next()?)
}

fn datapath_set_by(actions: &str) -> Option<Datapath> {
    number(actions.split_once("->metadata")?.0.rsplit(':').next()?)
}

/// The addresses after each `nat(dst=`. One without a port gets port zero.
fn nat_targets(actions: &str) -> Vec<SocketAddr> {
    let targets =
        actions.split("nat(dst=").skip(1).filter_map(|rest| rest.split([')', ',']).next());
    targets.filter_map(crate::host::firewall::nat_target).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_releases_match_gives_the_same_balancer() {
        let groups = " group_id=7,type=select,selection_method=dp_hash,bucket=bucket_id:0,weight:100,\
            actions=ct(commit,table=21,zone=NXM_NX_REG13[0..15],nat(dst=10.244.2.3:8080),exec(set_field:0x2/0x2->ct_mark))";
        let to = Destination {
            proto: Protocol::Tcp,
            address: "10.96.0.80:80".parse().unwrap(),
            is_node_port: false,
        };
        let look_up = |fields: &str| {
            let flow = format!(
                " table=20, priority=120,ct_state=+new+trk,{fields},metadata=0x3 actions=group:7"
            );
            Bridge::parse(&flow, groups).look_up(to, |datapath| datapath == 3)
        };
        for fields in [
            "tcp,nw_dst=10.96.0.80,tp_dst=80",
            "tcp,reg0=0xa600050,reg9=0x500000/0xffff0000",
            "ip,reg1=0x60050/0xffffff,nw_dst=10.96.0.80",
            "ip,nw_dst=10.96.0.80",
        ] {
            assert_eq!(
                look_up(fields),
                Some(Entry::of(vec!["10.244.2.3:8080".parse().unwrap()])),
                "{fields}"
            );
        }
        assert_eq!(look_up("udp,nw_dst=10.96.0.80,tp_dst=80"), None);
        assert_eq!(look_up("ip,reg9=0x40/0x40,reg4=0xaf40203,nw_dst=10.96.0.80"), None);
        assert_eq!(look_up("tcp,reg5=0xa600050"), Some(Entry::Unknown));
    }
}
