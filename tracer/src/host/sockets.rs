//! The sockets of the calling thread's namespace.

use std::{io, net::SocketAddr};

use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, IPPROTO_UDP, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, InetResponseHeader, SocketId, StateFlags},
};
use netlink_sys::protocols::NETLINK_SOCK_DIAG;
use tracer_core::model::{net::Protocol, query::Listener};

use super::netlink::Netlink;

/// The sockets of both families that are in one of `states`.
pub fn in_states(proto: Protocol, states: StateFlags) -> io::Result<Vec<InetResponseHeader>> {
    // Asking about another protocol would make the kernel load a module.
    if !proto.is_followed_by_default() {
        return Err(io::Error::other(format!("{proto} sockets are not read")));
    }
    let netlink = Netlink::open(NETLINK_SOCK_DIAG)?;
    let protocol = if proto == Protocol::Tcp { IPPROTO_TCP } else { IPPROTO_UDP };
    let mut found = Vec::new();
    for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
        let (extensions, states) = (ExtensionFlags::empty(), states.clone());
        let request = InetRequest { family, protocol, extensions, states, socket_id };
        found.extend(netlink.dump(SockDiagMessage::InetRequest(request), |reply| match reply {
            SockDiagMessage::InetResponse(socket) => Some(socket.header),
            _ => None,
        })?);
    }
    Ok(found)
}

pub fn listeners(proto: Protocol) -> io::Result<Vec<Listener>> {
    // A UDP socket that is bound and not connected is in the closed state.
    let states = if proto == Protocol::Tcp { StateFlags::LISTEN } else { StateFlags::CLOSE };
    let listener = |InetResponseHeader { socket_id: id, recv_queue, send_queue, .. }| Listener {
        address: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
        queued: recv_queue,
        backlog: send_queue,
    };
    let mut found = Vec::from_iter(in_states(proto, states)?.into_iter().map(listener));
    found.sort_by_key(|listener| listener.address);
    Ok(found)
}
