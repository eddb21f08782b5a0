//! A monitor's memory on a node with 10,000 Services, under the traffic that takes the most.

use std::{
    net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    time::Duration,
};

use lab::{ApiStub, Backend, Service, Vip};
use simple_dns::TYPE;
use socket2::{Domain, Protocol, Socket, Type};

use crate::{
    contender::Tool,
    heading,
    load::{Load, Work, paced},
    stage::Stage,
};

const SOURCE_PORTS: u32 = 62_500;
const FIRST_PORT: u16 = 9100;
/// As the chart runs it, but for the audit, which would find the listed Services missing.
const MONITOR: &str =
    "monitor --no-audit --kubeconfig kubeconfig --service-cidr 10.96.0.0/12 --record-dir flight";

/// Makes the flow with this number.
type Step<'a> = Box<dyn FnMut(u32) + Send + 'a>;

#[derive(clap::Args)]
#[group(id = "memory")]
pub struct Options {
    /// Only the traffic whose name has this
    #[arg(long, default_value = "")]
    traffic: String,
    /// Seconds of each traffic; a window is 60
    #[arg(long, default_value_t = 70)]
    seconds: u32,
}

pub fn run(stage: &Stage, Options { traffic, seconds }: &Options) {
    let servers = one_way_servers(stage);
    let silent = Service::new(SILENT, vec![Backend::host(10)]);
    stage.lab.add_services([Service { protocols: vec!["udp"], ..silent }]);
    stage.lab.outside.sh("iptables -A INPUT -p udp -j DROP");
    stage.list_services(0..10_000);
    let _api = ApiStub::start(&stage.lab, &[]);
    let load = std::sync::Mutex::new(Load::new(stage));
    let of = |work| {
        Box::new({
            let load = &load;
            move |_| load.lock().expect("no step has failed").step(work)
        })
    };
    let all: [(&str, u32, u32, Step<'_>); 6] = [
        ("None", 1, *seconds / 4, Box::new(drop)),
        ("Lookups", 10_000, 10_000 * seconds, of(Work::Lookups)),
        ("Lookups that get no answer", 10_000, 10_000 * seconds, Box::new(look_up_in_vain)),
        ("A scan", 1000, 1000 * seconds, Box::new(scan)),
        ("One-way UDP flows", 20_000, 1_000_000, one_way(stage, &servers)),
        ("Connections that stay open", 2000, 2000 * seconds, stay_open(stage)),
    ];
    heading(&[
        "Traffic",
        "A second",
        "Flows",
        "Counted",
        "Lost",
        "Findings",
        "Verdict, kB",
        "% of a core",
        "Resident MiB",
        "Peak MiB",
    ]);
    for (name, rate, count, step) in all.into_iter().filter(|(name, ..)| name.contains(traffic)) {
        let monitor = Tool::viptrace(stage, &format!("{MONITOR} --no-probe"));
        let share = monitor.share_during(|| stage.client().enter(|| paced(rate, count, step)));
        let verdict = monitor.get(stage, "/v1/verdict");
        // A flow without an answer gets its outcome after 2 s.
        std::thread::sleep(Duration::from_secs(5));
        let (counted, [resident, peak]) = (monitor.flows(stage), monitor.resident_mib());
        let (run, size) = (monitor.stop(), verdict.len() / 1000);
        let (lost, findings) = (&run.verdict["lost"], run.findings().len());
        println!(
            "| {name} | {rate} | {count} | {counted} | {lost} | {findings} | {size} | {share:.1} | {resident:.0} | {peak:.0} |"
        );
    }
}

const SILENT: Vip = Vip("bench/silent", 92, 53);

fn look_up_in_vain(number: u32) {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).expect("a free port");
    let query = lab::dns::query("example.test", TYPE::A, number as u16);
    socket.send_to(&query, SILENT.v4()[0]).expect("a route");
}

/// Each SYN goes to a new address and port. One address in eight is a Service's.
fn scan(number: u32) {
    let first = Ipv4Addr::new(10, if number.is_multiple_of(8) { 97 } else { 100 }, 0, 0);
    let ip = Ipv4Addr::from_bits(
        first.to_bits() + if number.is_multiple_of(8) { number / 8 } else { number },
    );
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).expect("a socket");
    // It has sent its SYN when it says that it is not done.
    let _ = socket.connect(&SocketAddr::from((ip, 1000 + (number % 60_000) as u16)).into());
}

/// Conntrack's table is kernel-wide and too small, so these flows go straight to the endpoints, past it.
fn one_way_servers(stage: &Stage) -> Vec<UdpSocket> {
    let ports = FIRST_PORT..FIRST_PORT + (1_000_000 / SOURCE_PORTS) as u16;
    stage.lab.add_services(ports.clone().map(|port| Service {
        name: format!("flows/s{port}"),
        target_port: port,
        protocols: vec!["udp"],
        ..Service::new(Vip("", port, 80), vec![stage.server().backend.clone()])
    }));
    stage.node().sh(&format!(
        "nft 'add table ip flows
        add chain ip flows in {{ type filter hook prerouting priority raw; }}
        add rule ip flows in udp dport {}-{} notrack'",
        ports.start, ports.end
    ));
    let bind = |port| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).expect("a free port");
    stage.server().enter(|| ports.map(bind).collect())
}

/// Each flow is one datagram.
fn one_way<'a>(stage: &Stage, servers: &'a [UdpSocket]) -> Step<'a> {
    let to = SocketAddr::new(stage.server().backend.ips[0], 0).into();
    let open = || Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP));
    let socket = stage.client().enter(open).expect("a raw socket");
    let send = move |number: u32| {
        let server = &servers[(number / SOURCE_PORTS) as usize];
        let header = [1024 + (number % SOURCE_PORTS) as u16, server.local_addr()?.port(), 12, 0];
        let datagram =
            [header.map(u16::to_be_bytes).as_flattened(), &number.to_be_bytes()].concat();
        socket.send_to(&datagram, &to)?;
        server.set_read_timeout(Some(Duration::from_secs(5)))?;
        server.recv(&mut [0; 8])
    };
    Box::new(move |number| _ = send(number).expect("the datagram arrives"))
}

/// Both ends go into repair mode before they close, so no packet shows that a connection has ended.
fn stay_open(stage: &Stage) -> Step<'_> {
    const PORTS: std::ops::Range<u16> = 9200..9216;
    stage.lab.add_services(PORTS.map(|port| Service {
        name: format!("open/s{port}"),
        target_port: port,
        ..Service::new(Vip("", port, 80), vec![stage.server().backend.clone()])
    }));
    let bind =
        |port| std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).expect("a free port");
    let listeners: Vec<_> = stage.server().enter(|| PORTS.map(bind).collect());
    Box::new(move |number| {
        let at = number as usize % listeners.len();
        let client = Socket::new(Domain::IPV4, Type::STREAM, None).expect("a socket");
        let port = 10_000 + (number as usize / listeners.len()) as u16;
        client.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into()).expect("a free port");
        client
            .connect(&Vip("", PORTS.start + at as u16, 80).v4()[0].into())
            .expect("the Service works");
        for end in [TcpStream::from(client), listeners[at].accept().expect("a connection").0] {
            nix::sys::socket::setsockopt(&end, nix::sys::socket::sockopt::TcpRepair, &1)
                .expect("root");
        }
    })
}
