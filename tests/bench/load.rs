//! Traffic from pod to VIP to pod. One thread plays both ends, so nothing waits for the scheduler.

use std::{
    io::{Read, Result, Write},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use simple_dns::TYPE;
use socket2::{Domain, SockRef, Socket, Type};

use crate::stage::{RESOLVER, RESOLVER_PORT, SERVER_PORT, Stage};

const CHUNK: usize = 1 << 16;
/// No call may block for longer.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(5));

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Work {
    Throughput,
    RequestResponse,
    Datagrams,
    Connections,
    ResetConnections,
    ShortRequests,
    Lookups,
}

impl Work {
    /// Its name, and what one step is in the unit that the name ends with.
    pub fn unit(self) -> (&'static str, f64) {
        match self {
            Self::Throughput => ("TCP throughput, Gbit/s", (CHUNK * 8) as f64 / 1e9),
            Self::RequestResponse => ("TCP request-response, k/s", 1e-3),
            Self::Datagrams => ("64-byte UDP, k/s", 1e-3),
            Self::Connections => ("New connections, k/s", 1e-3),
            Self::ResetConnections => ("The same, ended by a reset, k/s", 1e-3),
            Self::ShortRequests => ("The same, with one request, k/s", 1e-3),
            Self::Lookups => ("DNS lookups, k/s", 1e-3),
        }
    }

    pub fn opens_sockets(self) -> bool {
        !matches!(self, Self::Throughput | Self::RequestResponse | Self::Datagrams)
    }
}

/// Use it on a thread in the client's namespace.
pub struct Load {
    vip: SocketAddr,
    listener: TcpListener,
    streams: (TcpStream, TcpStream),
    datagrams: (UdpSocket, UdpSocket),
    resolver: UdpSocket,
    query: Vec<u8>,
    buffer: Vec<u8>,
}

impl Load {
    pub fn new(stage: &Stage) -> Self {
        let (vip, server, here) =
            (stage.vip(), stage.server(), (Ipv4Addr::UNSPECIFIED, SERVER_PORT));
        let open = || -> Result<Self> {
            let (listener, receiver) =
                server.enter(|| (TcpListener::bind(here), UdpSocket::bind(here)));
            let (listener, receiver) = (listener?, receiver?);
            let sender = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            sender.connect(vip)?;
            receiver.set_read_timeout(PATIENCE)?;
            SockRef::from(&listener).set_read_timeout(PATIENCE)?;
            let streams = (TcpStream::connect(vip)?, listener.accept()?.0);
            for stream in [&streams.0, &streams.1] {
                stream.set_nodelay(true)?;
                stream.set_read_timeout(PATIENCE)?;
                stream.set_write_timeout(PATIENCE)?;
                SockRef::from(stream).set_send_buffer_size(4 * CHUNK)?;
            }
            let (datagrams, buffer) = ((sender, receiver), vec![0; CHUNK]);
            let resolver =
                server.enter(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, RESOLVER_PORT)))?;
            resolver.set_read_timeout(PATIENCE)?;
            let query = lab::dns::query("example.test", TYPE::A, 0);
            Ok(Self { vip, listener, streams, datagrams, resolver, query, buffer })
        };
        stage.client().enter(open).expect("the Service works")
    }

    pub fn step(&mut self, work: Work) {
        let Self { streams: (client, server), datagrams: (sender, receiver), buffer, .. } = self;
        let pass = |from: &mut TcpStream, to: &mut TcpStream, bytes: &mut [u8]| {
            from.write_all(bytes).and_then(|()| to.read_exact(bytes))
        };
        let connect = |linger: Option<Duration>| {
            let (client, server) = (TcpStream::connect(self.vip)?, self.listener.accept()?);
            SockRef::from(&client).set_linger(linger)?;
            drop((client, server));
            Ok(())
        };
        match work {
            Work::Throughput => pass(client, server, buffer),
            Work::RequestResponse => pass(client, server, &mut buffer[..1])
                .and_then(|()| pass(server, client, &mut buffer[..1])),
            Work::Datagrams => {
                sender.send(&buffer[..64]).and_then(|_| receiver.recv(buffer)).map(drop)
            }
            Work::Connections => connect(None),
            Work::ResetConnections => connect(Some(Duration::ZERO)),
            Work::ShortRequests => TcpStream::connect(self.vip).and_then(|mut client| {
                let mut server = self.listener.accept()?.0;
                pass(&mut client, &mut server, &mut buffer[..100])?;
                pass(&mut server, &mut client, &mut buffer[..500]).map(|()| drop(client))
            }),
            Work::Lookups => self.look_up(),
        }
        .expect("the Service works");
    }

    /// One query from a new socket, and its answer.
    fn look_up(&mut self) -> Result<()> {
        const RESPONSE: u8 = 0x80;
        let mut message = [0; 512];
        let client = UdpSocket::from(Socket::new(Domain::IPV4, Type::DGRAM, None)?);
        self.query[..2].copy_from_slice(&fastrand::u16(..).to_ne_bytes());
        client.connect(RESOLVER.v4()[0])?;
        client.set_read_timeout(PATIENCE)?;
        client.send(&self.query)?;
        let (len, from) = self.resolver.recv_from(&mut message)?;
        message[2] |= RESPONSE;
        self.resolver.send_to(&message[..len], from)?;
        client.recv(&mut message).map(drop)
    }

    /// Gives the steps made, and the time that they took.
    pub fn repeat(&mut self, work: Work, length: Duration) -> (u32, Duration) {
        repeat(length, || self.step(work))
    }
}

/// Gives the steps made, and the time that they took.
pub fn repeat(length: Duration, mut step: impl FnMut()) -> (u32, Duration) {
    const BATCH: u32 = 4;
    let (began, mut steps) = (Instant::now(), 0);
    while began.elapsed() < length && steps < u32::MAX - BATCH {
        (0..BATCH).for_each(|_| step());
        steps += BATCH;
    }
    (steps, began.elapsed())
}

/// Makes `count` steps, at `rate` a second or as fast as they go.
pub fn paced(rate: u32, count: u32, mut step: impl FnMut(u32)) {
    let began = Instant::now();
    for number in 0..count {
        step(number);
        let due = Duration::from_secs((number + 1).into()) / rate;
        std::thread::sleep(due.saturating_sub(began.elapsed()));
    }
}
