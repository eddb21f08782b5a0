//! Servers, on threads of the test itself.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use simple_dns::{Packet, QTYPE, RCODE, TYPE};
use socket2::{Domain, Socket, Type};

use crate::Namespace;

const PATIENCE: Duration = Duration::from_secs(20);

/// Stops when dropped.
pub struct Server {
    socket: Arc<Socket>,
    served: Arc<AtomicUsize>,
}

impl Server {
    /// Binds, and serves nothing.
    pub fn bind(namespace: &Namespace, address: &str, kind: Type) -> Self {
        let any = if crate::machine::has_ipv6() { "[::]" } else { "0.0.0.0" };
        let address: SocketAddr =
            address.replace("[::]", any).parse().expect("an address and port");
        let socket = namespace
            .enter(|| Socket::new(Domain::for_address(address), kind, None))
            .expect("a socket");
        socket
            .set_reuse_address(true)
            .and_then(|()| socket.bind(&address.into()))
            .expect("the port is free");
        Self { socket: Arc::new(socket), served: Arc::default() }
    }

    pub fn never_accepting(namespace: &Namespace, address: &str, backlog: i32) -> Self {
        let server = Self::bind(namespace, address, Type::STREAM);
        server.socket.listen(backlog).expect("a listener");
        server
    }

    /// Takes one connection from a server that does not accept by itself.
    pub fn accept(&self) -> TcpStream {
        self.socket.accept().expect("a connection").0.into()
    }

    /// Says its name. Then it echoes, unless asked for a download (`D`) or for ticks (`T`).
    pub fn tcp(namespace: &Namespace, address: &str, name: &str) -> Self {
        let greeting = format!("{name}\n");
        Self::accepting(namespace, address, move |stream| converse(stream, &greeting))
    }

    /// Gives each connection to `serve`, on a thread of its own.
    pub fn accepting(
        namespace: &Namespace,
        address: &str,
        serve: impl Fn(TcpStream) -> std::io::Result<()> + Clone + Send + 'static,
    ) -> Self {
        let server = Self::never_accepting(namespace, address, 4096);
        let (socket, served) = (server.socket.clone(), server.served.clone());
        std::thread::spawn(move || {
            while let Ok((stream, _)) = socket.accept() {
                served.fetch_add(1, Ordering::Relaxed);
                let serve = serve.clone();
                std::thread::spawn(move || serve(stream.into()));
            }
        });
        server
    }

    /// Answers each datagram with what `answer` makes of it.
    pub fn udp(
        namespace: &Namespace,
        address: &str,
        mut answer: impl FnMut(&[u8]) -> Option<Vec<u8>> + Send + 'static,
    ) -> Self {
        let server = Self::bind(namespace, address, Type::DGRAM);
        let socket: std::net::UdpSocket = server.socket.try_clone().expect("a descriptor").into();
        let (alive, served) = (Arc::downgrade(&server.socket), server.served.clone());
        socket.set_read_timeout(Some(Duration::from_millis(200))).expect("a timeout");
        std::thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while alive.strong_count() > 0 {
                // Shutting the socket down wakes a reader with no sender, which `recv_from` cannot take.
                if socket2::SockRef::from(&socket)
                    .peek_sender()
                    .is_ok_and(|sender| sender.as_socket().is_some())
                    && let Ok((len, from)) = socket.recv_from(&mut buffer)
                {
                    served.fetch_add(1, Ordering::Relaxed);
                    answer(&buffer[..len]).map(|reply| socket.send_to(&reply, from));
                }
            }
        });
        server
    }

    /// A resolver. `code` is told whether the query is for AAAA, and gives none to stay silent.
    pub fn dns(
        namespace: &Namespace,
        address: &str,
        mut code: impl FnMut(bool) -> Option<RCODE> + Send + 'static,
    ) -> Self {
        Self::udp(namespace, address, move |query| {
            let query = Packet::parse(query).ok()?;
            let code = code(query.questions.first()?.qtype == QTYPE::TYPE(TYPE::AAAA))?;
            let mut reply = query.into_reply();
            *reply.rcode_mut() = code;
            reply.build_bytes_vec().ok()
        })
    }

    /// Sets `UDP_SEGMENT`, as QUIC servers do. Its replies are then in pages, not in an skb's
    /// linear part.
    pub fn segment_replies(&self) {
        let option = nix::sys::socket::sockopt::UdpGsoSegment;
        nix::sys::socket::setsockopt(&*self.socket, option, &1200).expect("a UDP socket");
    }

    /// Connections accepted, or datagrams read.
    pub fn served(&self) -> usize {
        self.served.load(Ordering::Relaxed)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }
}

fn converse(mut stream: TcpStream, greeting: &str) -> std::io::Result<()> {
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(greeting.as_bytes())?;
    let mut buffer = [0; 8192];
    loop {
        let len = stream.read(&mut buffer)?;
        match buffer[..len] {
            [] => return Ok(()),
            [b'D'] => stream.write_all(&[b'.'; 100_000])?,
            [b'T'] => {
                for _ in 0..100 {
                    std::thread::sleep(Duration::from_millis(200));
                    stream.write_all(b".")?;
                }
            }
            _ => stream.write_all(b".")?,
        }
    }
}
