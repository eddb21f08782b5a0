//! Sends probes, on a thread of its own.
//!
//! A probe's last ACK is held back, and the socket is reset as soon as the handshake ends, so the
//! server's application never accepts it. The kernel holds that ACK for 200 ms at most, and the
//! main loop can be busy for longer.

use std::{io, time::Duration};

use nix::libc;
use simple_dns::TYPE;
use socket2::{Domain, SockAddr, SockAddrStorage, SockRef, Socket, Type};
use tokio::{
    net::{TcpSocket, TcpStream, UdpSocket},
    sync::mpsc::{self, UnboundedSender},
};
use tracer_core::model::{
    net::{PEER_PROBE_TTL, Protocol, SocketId},
    observation::{Observation, Probe, ProbeResult},
};

use super::{Payload, Request};
use crate::{
    background,
    host::{self, lookup::query, netns::Namespaces},
};

/// The time for which a probe waits for an answer. It equals the core's wait for a packet that is
/// still on the node.
const PATIENCE: Duration = Duration::from_secs(4);

pub struct Sender(UnboundedSender<Request>);

impl Sender {
    /// `announce` is told of each socket before it is used.
    pub fn start(
        namespaces: Namespaces,
        announce: impl Fn(SocketId) -> anyhow::Result<()> + Send + 'static,
        observations: UnboundedSender<Observation>,
    ) -> io::Result<Self> {
        let (requests, mut inbox) = mpsc::unbounded_channel::<Request>();
        background::spawn(move || async move {
            avoid_waiting();
            while let Some(request) = inbox.recv().await {
                match open(&request, &namespaces, &announce) {
                    Ok(socket) => drop(tokio::spawn(send(request, socket, observations.clone()))),
                    Err(error) => {
                        let why = format!("some probes could not be sent: {error}");
                        // A pod that has ended since the round was planned hides nothing.
                        let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
                        drop(observations.send(match cause {
                            Some(io::ErrorKind::NotFound) => Observation::Blind(why),
                            _ => Observation::Impaired(why),
                        }))
                    }
                }
                // A handshake that has ended is reset before the next begins.
                tokio::task::yield_now().await;
            }
        })?;
        Ok(Self(requests))
    }

    pub fn send(&self, request: Request) {
        // The thread ends only when this is dropped.
        let _ = self.0.send(request);
    }
}

fn open(
    request: &Request,
    namespaces: &Namespaces,
    announce: impl Fn(SocketId) -> anyhow::Result<()>,
) -> anyhow::Result<(Socket, SocketId)> {
    let kind = if request.payload.proto() == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
    let domain = Domain::for_address(request.dst);
    let socket =
        namespaces.enter(request.netns, || Socket::new(domain, kind.nonblocking(), None))?;
    match (&request.payload, request.dst.is_ipv4()) {
        (Payload::PeerHandshake, true) => socket.set_ttl_v4(PEER_PROBE_TTL.into())?,
        (Payload::PeerHandshake, false) => socket.set_unicast_hops_v6(PEER_PROBE_TTL.into())?,
        _ => {}
    }
    let cookie = SocketId(socket.cookie()?);
    announce(cookie).map(|()| (socket, cookie))
}

async fn send(
    request: Request,
    (socket, cookie): (Socket, SocketId),
    observations: UnboundedSender<Observation>,
) {
    let Request { id, netns, dst, control_for, .. } = request;
    let observe = |observation| drop(observations.send(observation));
    let proto = request.payload.proto();
    observe(Observation::Probe(Probe {
        time: host::now(),
        id,
        netns,
        socket: cookie,
        proto,
        dst,
        control_for,
    }));
    if let Ok(result) = tokio::time::timeout(PATIENCE, exchange(socket, &request)).await {
        let result = result.map_or_else(
            |error| ProbeResult::Failed(error.to_string()),
            |()| ProbeResult::Answered,
        );
        observe(Observation::ProbeEnded { time: host::now(), socket: cookie, result });
    }
}

async fn exchange(socket: Socket, request: &Request) -> io::Result<()> {
    let datagrams = match &request.payload {
        Payload::Handshake | Payload::PeerHandshake => {
            socket.set_tcp_quickack(false)?;
            socket.set_linger(Some(Duration::ZERO))?;
            let stream = TcpSocket::from_std_stream(socket.into()).connect(request.dst).await?;
            reset(&stream);
            return Ok(());
        }
        Payload::Lookup(name) => {
            let first_id = (request.id.0 as u16).wrapping_mul(2);
            vec![query(name, TYPE::A, first_id)?, query(name, TYPE::AAAA, first_id + 1)?]
        }
        Payload::Datagram => vec![b"viptrace probe\n".to_vec()],
    };
    socket.connect(&request.dst.into())?;
    let socket = UdpSocket::from_std(socket.into())?;
    for datagram in &datagrams {
        socket.send(datagram).await?;
    }
    for _ in &datagrams {
        socket.recv(&mut [0; 512]).await?;
    }
    Ok(())
}

/// Resets the connection at once. Closing the socket is not enough, because a child process may
/// hold a copy of it until its `exec`.
fn reset(stream: &TcpStream) {
    // SAFETY: a zeroed address is `AF_UNSPEC`, which is whole at that length.
    let nowhere =
        unsafe { SockAddr::new(SockAddrStorage::zeroed(), size_of::<libc::sockaddr>() as u32) };
    let _ = SockRef::from(stream).connect(&nowhere);
}

/// Keeps the thread from waiting longer than the kernel holds an ACK.
fn avoid_waiting() {
    const URGENT: i32 = -10;
    const DESCRIPTORS: i32 = 2 * super::schedule::MOST_IN_FLIGHT as i32;
    // SAFETY: neither call takes a pointer, and the descriptor closed is the copy just made.
    unsafe {
        libc::setpriority(libc::PRIO_PROCESS, 0, URGENT);
        // Each time the table of descriptors grows, its process waits for every CPU. So grow it now.
        libc::close(libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, DESCRIPTORS));
    }
}
