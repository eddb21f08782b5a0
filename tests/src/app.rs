//! A Service whose backends behave as a test says, and clients that talk to it after the handshake.

use std::{
    io::{Read, Result, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    thread::{scope, sleep},
    time::Duration,
};

use simple_dns::{CLASS, Name, Packet, Question, TYPE};

use crate::{Lab, Namespace, Node, Pod, Server, Service, Vip, machine::patience};

/// Served by the pods of an [`App`].
pub const APP: Vip = Vip("shop/app", 82, 80);
pub const APP_PORT: u16 = 9000;
const FIRST_POD: u8 = 20;

/// The pods `shop/app0`, `shop/app1` and so on. Their numbers on their nodes begin at 20.
pub struct App {
    pub pods: Vec<Pod>,
    _servers: Vec<Server>,
}

impl Lab {
    /// Starts and lists a pod on each of these nodes, as the backends of [`APP`].
    pub fn app_pods(&self, nodes: &[&Node]) -> Vec<Pod> {
        let start = |(node, at): (&&Node, u8)| node.pod(&format!("shop/app{at}"), FIRST_POD + at);
        let pods: Vec<Pod> = nodes.iter().zip(0..).map(start).collect();
        pods.iter().for_each(|pod| self.list_pod(&pod.backend));
        let backends = pods.iter().map(|pod| pod.backend.clone()).collect();
        self.add_services([Service { target_port: APP_PORT, ..Service::new(APP, backends) }]);
        pods
    }

    /// `serve` gets each connection, with the place of its backend among `nodes`.
    pub fn app(
        &self,
        nodes: &[&Node],
        serve: impl Fn(usize, Conversation) -> Result<()> + Clone + Send + 'static,
    ) -> App {
        let pods = self.app_pods(nodes);
        let servers = pods.iter().enumerate().map(|(at, pod)| {
            let serve = serve.clone();
            let serve = move |stream| serve(at, Conversation::new(stream)?);
            Server::accepting(pod, &format!("[::]:{APP_PORT}"), serve)
        });
        App { _servers: servers.collect(), pods }
    }
}

/// Either end of a TCP connection.
pub struct Conversation(pub TcpStream);

impl Conversation {
    const MESSAGE: usize = 200;

    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(patience()))?;
        stream.set_write_timeout(Some(patience()))?;
        Ok(Self(stream))
    }

    pub fn say(&mut self) -> Result<()> {
        self.0.write_all(&[b'.'; Self::MESSAGE])
    }

    pub fn hear(&mut self) -> Result<()> {
        self.0.read_exact(&mut [0; Self::MESSAGE])
    }

    /// Makes this many requests, each after the last one's answer.
    pub fn ask(&mut self, times: usize) -> Result<()> {
        (0..times).try_for_each(|_| self.say().and_then(|()| self.hear()))
    }

    /// Answers each request after this many milliseconds, until the client closes.
    pub fn answer_after(mut self, millis: u64) -> Result<()> {
        loop {
            self.hear()?;
            sleep(Duration::from_millis(millis));
            self.say()?;
        }
    }

    /// Reads until the other end closes.
    pub fn drain(mut self) -> Result<()> {
        std::io::copy(&mut self.0, &mut std::io::sink()).map(drop)
    }

    pub fn give_up_after(&self, millis: u64) -> Result<()> {
        self.0.set_read_timeout(Some(Duration::from_millis(millis)))
    }

    pub fn reset(self) -> Result<()> {
        socket2::SockRef::from(&self.0).set_linger(Some(Duration::ZERO))
    }
}

/// Open connections from one client.
pub struct Clients(pub Vec<Conversation>);

impl Namespace {
    /// Opens this many connections to each address.
    pub fn connect(&self, addresses: &[SocketAddr], count: usize) -> Clients {
        let open =
            |address| TcpStream::connect_timeout(address, patience()).and_then(Conversation::new);
        let all = addresses.iter().flat_map(|address| std::iter::repeat_n(address, count));
        Clients(
            self.enter(|| all.map(open).collect::<Result<_>>()).expect("every connection opens"),
        )
    }

    /// Makes this many lookups at once, as glibc does: each on its own socket, and sent again after
    /// `retry_millis`, up to four times. Gives the number that were answered.
    pub fn look_up(&self, resolver: SocketAddr, count: u16, retry_millis: u64) -> usize {
        let one = |id: u16| -> Result<usize> {
            sleep(Duration::from_millis(id.into()) * 5);
            let socket = UdpSocket::bind(if resolver.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
            socket.connect(resolver)?;
            socket.set_read_timeout(Some(Duration::from_millis(retry_millis)))?;
            let mut query = Packet::new_query(id);
            let name = Name::new_unchecked("web.shop.svc.cluster.local");
            query.questions.push(Question::new(name, TYPE::A.into(), CLASS::IN.into(), false));
            let query = query.build_bytes_vec().expect("a short name");
            let ask = || socket.send(&query).and_then(|_| socket.recv(&mut [0; 512]));
            (1..5).fold(ask(), |result, _| result.or_else(|_| ask()))
        };
        self.enter(|| in_parallel(0..count, one))
    }
}

impl Clients {
    /// Has every connection do this at once. Gives the number for which it succeeded.
    pub fn each(self, talk: impl Fn(Conversation) -> Result<()> + Sync) -> usize {
        in_parallel(self.0, talk)
    }

    #[track_caller]
    pub fn all(self, talk: impl Fn(Conversation) -> Result<()> + Sync) {
        assert_eq!(self.0.len(), self.each(talk), "some clients failed");
    }
}

fn in_parallel<T: Send, R>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> usize {
    scope(|scope| {
        let threads: Vec<_> =
            items.into_iter().map(|item| scope.spawn(|| work(item).is_ok())).collect();
        threads.into_iter().map(|thread| usize::from(thread.join().expect("the work ends"))).sum()
    })
}
