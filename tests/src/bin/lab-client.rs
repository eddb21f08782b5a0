//! The lab's client. It is a process of its own so that its sockets are in the lab's cgroup.
//!
//! It prints a line for each socket when that has its first answer or has failed: its port, then
//! the answer or `error:`.

use std::{
    io::{BufRead, BufReader, IoSlice, Read, Result, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use clap::Parser;
use lab::dns::query;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use simple_dns::TYPE;
use socket2::{Domain, Socket, Type};

const PAUSE: Duration = Duration::from_millis(200);

#[derive(Parser)]
struct Options {
    addresses: Vec<SocketAddr>,
    /// Sockets to each address, all at once
    #[arg(long, default_value_t = 1)]
    count: u16,
    /// Use this many sockets to each address, one after the other, and print only how many failed
    #[arg(long)]
    rush: Option<u32>,
    /// Milliseconds that each socket of a rush waits, where that is less than `--wait`
    #[arg(long)]
    patience: Option<u16>,
    #[arg(long)]
    udp: bool,
    /// Send with `sendmsg`, on a socket that is not connected
    #[arg(long)]
    unconnected: bool,
    /// Ask for this name's A and AAAA records together
    #[arg(long)]
    dns: Option<String>,
    /// What to send once connected
    #[arg(long, default_value = "hello")]
    say: String,
    /// Pad that to this many bytes
    #[arg(long, default_value_t = 0)]
    size: usize,
    /// Send it this many times, five a second
    #[arg(long)]
    times: Option<u8>,
    /// Milliseconds to wait for an answer, or to stay after sending
    #[arg(long, default_value_t = 6000)]
    wait: u16,
    /// Send from this port, and in a rush from those after it
    #[arg(long)]
    port: Option<u16>,
    /// Send each datagram with a control message
    #[arg(long)]
    control: bool,
    /// End with a reset
    #[arg(long)]
    reset: bool,
    /// In a rush, answer the SYN-ACK with a reset, as HAProxy's health checks do
    #[arg(long)]
    check: bool,
}

impl Options {
    fn message(&self) -> Vec<u8> {
        let mut message = self.say.clone().into_bytes();
        message.resize(self.size.max(message.len()), b'.');
        message
    }

    /// `number` is that of the socket in a rush.
    fn socket(&self, address: SocketAddr, kind: Type, number: u32) -> Result<Socket> {
        let socket = Socket::new(Domain::for_address(address), kind, None)?;
        if let Some(port) = self.port {
            let any: IpAddr = if address.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::new(any, port + number as u16).into())?;
        }
        Ok(socket)
    }

    fn wait(&self) -> Duration {
        Duration::from_millis(self.wait.into())
    }
}

fn main() {
    let options = &Options::parse();
    std::thread::scope(|scope| {
        for address in options
            .addresses
            .iter()
            .flat_map(|address| std::iter::repeat_n(*address, options.count.into()))
        {
            scope.spawn(move || {
                let result = if let Some(sockets) = options.rush {
                    rush(address, sockets, options);
                    Ok(())
                } else if options.udp || options.dns.is_some() {
                    udp(address, options)
                } else {
                    tcp(address, options)
                };
                result.unwrap_or_else(|error| println!("0 error: {error}"));
            });
        }
    });
}

fn rush(address: SocketAddr, sockets: u32, options: &Options) {
    let patience = Duration::from_millis(options.patience.unwrap_or(options.wait).into());
    let first_id = fastrand::u16(..);
    let call = |number: u32| -> Result<()> {
        let socket = options.socket(
            address,
            if options.dns.is_some() { Type::DGRAM } else { Type::STREAM },
            number,
        )?;
        socket.set_read_timeout(Some(patience))?;
        let Some(name) = &options.dns else {
            socket.set_linger((options.reset || options.check).then_some(Duration::ZERO))?;
            if options.check {
                socket.set_tcp_quickack(false)?;
                return socket.connect_timeout(&address.into(), patience);
            }
            socket.connect_timeout(&address.into(), patience)?;
            // A slow greeting is no failure of the flow.
            socket.set_read_timeout(Some(options.wait()))?;
            return (&socket).read(&mut [0; 64]).map(drop);
        };
        // A query with the id of one that went unanswered would be taken for its retry.
        let id = first_id.wrapping_add((2 * number) as u16);
        let queries = [query(name, TYPE::A, id), query(name, TYPE::AAAA, id.wrapping_add(1))];
        if options.unconnected {
            queries
                .iter()
                .try_for_each(|query| socket.send_to(query, &address.into()).map(drop))?;
        } else {
            socket.connect(&address.into())?;
            queries.iter().try_for_each(|query| socket.send(query).map(drop))?;
        }
        queries.iter().try_for_each(|_| (&socket).read(&mut [0; 512]).map(drop))
    };
    let began = Instant::now();
    // A rush that takes longer than this is cut short, and its other sockets count as failed.
    let longest = 4 * options.wait();
    match (0..sockets).filter(|number| began.elapsed() > longest || call(*number).is_err()).count()
    {
        0 => println!("0 answered"),
        failed => println!("0 error: {failed}"),
    }
}

fn tcp(address: SocketAddr, options: &Options) -> Result<()> {
    let socket = options.socket(address, Type::STREAM, 0)?;
    socket.set_linger(options.reset.then_some(Duration::ZERO))?;
    socket.connect_timeout(&address.into(), options.wait())?;
    let mut stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(options.wait()))?;
    stream.set_write_timeout(Some(options.wait()))?;
    let mut greeting = String::new();
    // A proxy accepts whether or not a server does.
    let _ = BufReader::new(&stream).read_line(&mut greeting);
    println!(
        "{} {}",
        stream.local_addr()?.port(),
        Some(greeting.trim()).filter(|name| !name.is_empty()).unwrap_or("connected")
    );
    let Some(times) = options.times else { return Ok(()) };
    let rest = || -> Result<()> {
        for _ in 0..times {
            stream.write_all(&options.message())?;
            std::thread::sleep(PAUSE);
        }
        let deadline = Instant::now() + options.wait();
        while Instant::now() < deadline && stream.read(&mut [0; 1 << 16])? > 0 {}
        Ok(())
    };
    drop({ rest }());
    Ok(())
}

fn udp(address: SocketAddr, options: &Options) -> Result<()> {
    let socket = UdpSocket::from(options.socket(address, Type::DGRAM, 0)?);
    if !options.unconnected {
        socket.connect(address)?;
    }
    let messages = match &options.dns {
        Some(name) => vec![query(name, TYPE::A, 1), query(name, TYPE::AAAA, 2)],
        None => vec![options.message()],
    };
    socket.set_read_timeout(Some(if options.times.is_some() { PAUSE } else { options.wait() }))?;
    let (mut answered, mut buffer) = (false, [0; 4096]);
    for _ in 0..options.times.unwrap_or(1) {
        for message in &messages {
            // An ICMP error for an earlier datagram fails this call, and a resolver sends again.
            let send = || {
                if options.control {
                    send_with_control(&socket, message, address)
                } else if options.unconnected {
                    socket.send_to(message, address)
                } else {
                    socket.send(message)
                }
            };
            let _ = send().or_else(|_| send());
        }
        let started = Instant::now();
        if let Some(Ok(len)) = messages.iter().map(|_| socket.recv(&mut buffer)).reduce(Result::and)
            && !std::mem::replace(&mut answered, true)
        {
            let answer = if options.dns.is_some() {
                "answered".into()
            } else {
                String::from_utf8_lossy(&buffer[..len])
            };
            println!("{} {answer}", socket.local_addr()?.port());
        }
        std::thread::sleep(PAUSE.saturating_sub(started.elapsed()));
    }
    if answered { Ok(()) } else { Err(std::io::ErrorKind::TimedOut.into()) }
}

/// Sends on a connected socket, with the TTL in a control message.
fn send_with_control(socket: &UdpSocket, message: &[u8], address: SocketAddr) -> Result<usize> {
    let ttl = if address.is_ipv4() {
        ControlMessage::Ipv4Ttl(&64)
    } else {
        ControlMessage::Ipv6HopLimit(&64)
    };
    Ok(sendmsg::<()>(
        socket.as_raw_fd(),
        &[IoSlice::new(message)],
        &[ttl],
        MsgFlags::empty(),
        None,
    )?)
}
