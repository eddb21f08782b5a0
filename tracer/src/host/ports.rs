//! How the ephemeral ports of the calling thread's namespace are used, and who holds them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::SocketAddr,
    ops::RangeInclusive,
};

use itertools::Itertools;
use netlink_packet_sock_diag::inet::{InetResponseHeader, StateFlags};
use procfs::process::{FDTarget, all_processes};
use tracer_core::model::query::{LocalPorts, PortHolder, PortUse};

use super::sockets;

const HOLDERS_KEPT: usize = 3;
/// The kernel's socket states from 1 on, as `ss` names them.
const STATES: [&str; 11] = [
    "ESTAB",
    "SYN-SENT",
    "SYN-RECV",
    "FIN-WAIT-1",
    "FIN-WAIT-2",
    "TIME-WAIT",
    "UNCONN",
    "CLOSE-WAIT",
    "LAST-ACK",
    "LISTEN",
    "CLOSING",
];

pub fn port_use(question: &LocalPorts) -> io::Result<PortUse> {
    let range = setting("ip_local_port_range", '\t')?.pop().ok_or(io::ErrorKind::InvalidData)?;
    let mut sockets = sockets::in_states(question.proto, StateFlags::all())?;
    sockets.retain(|socket| range.contains(&socket.socket_id.source_port));
    let reserved = setting("ip_local_reserved_ports", '-')?.into_iter().flatten();
    let reserved = BTreeSet::from_iter(reserved.filter(|port| range.contains(port)));
    let count = |wanted: &dyn Fn(Option<SocketAddr>) -> bool| {
        let held = sockets.iter().filter(|socket| wanted(peer(socket)));
        held.map(|socket| socket.socket_id.source_port).chain(reserved.clone()).unique().count()
            as u32
    };
    // TCP uses one port for many peers, unless a socket has bound it.
    let unusable = count(&|peer| peer.zip(question.dst).is_none_or(|(peer, dst)| peer == dst));
    let mut ports = PortUse { range, in_use: count(&|_| true), unusable, holders: Vec::new() };
    if ports.is_nearly_all(ports.in_use) {
        ports.holders = holders(&sockets);
    }
    Ok(ports)
}

/// Reads a list of port ranges. `between` separates the two ends of one.
fn setting(name: &str, between: char) -> io::Result<Vec<RangeInclusive<u16>>> {
    let text = fs::read_to_string(format!("/proc/sys/net/ipv4/{name}"))?;
    let range = |part: &str| {
        let (first, last) = part.split_once(between).unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    Ok(text.trim().split(',').filter_map(range).collect())
}

fn peer(socket: &InetResponseHeader) -> Option<SocketAddr> {
    let id = &socket.socket_id;
    (id.destination_port != 0)
        .then(|| SocketAddr::new(id.destination_address.to_canonical(), id.destination_port))
}

fn holders(sockets: &[InetResponseHeader]) -> Vec<PortHolder> {
    let owners = owners(&sockets.iter().map(|socket| socket.inode.into()).collect());
    let kinds = sockets.iter().map(|s| (owners.get(&s.inode.into()), s.state, peer(s))).counts();
    let largest = kinds.into_iter().sorted_by_key(|(kind, count)| (Reverse(*count), *kind));
    let holders = largest.map(|((process, state, peer), count)| {
        let state = STATES.get(usize::from(state).wrapping_sub(1)).copied().unwrap_or("UNKNOWN");
        PortHolder { process: process.cloned(), state: state.into(), peer, sockets: count as u32 }
    });
    holders.take(HOLDERS_KEPT).collect()
}

/// The name and id of the process that has each of these sockets, by the socket's inode.
fn owners(inodes: &BTreeSet<u64>) -> BTreeMap<u64, (String, u32)> {
    let mut owners = BTreeMap::new();
    for process in all_processes().into_iter().flatten().flatten() {
        let Ok(stat) = process.stat() else { continue };
        for descriptor in process.fd().into_iter().flatten().flatten() {
            if let FDTarget::Socket(inode) = descriptor.target
                && inodes.contains(&inode)
            {
                owners.insert(inode, (stat.comm.clone(), stat.pid.unsigned_abs()));
            }
        }
    }
    owners
}
