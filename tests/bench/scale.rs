//! The usual size, and ten times that: flows at once, and Services.

use std::{
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use lab::{Service, Vip};
use socket2::{Domain, Protocol, Socket, Type};

use crate::{contender::Tool, heading, idle, stage::Stage};

const FLOWS_A_SECOND: u32 = 20_000;
const SOURCE_PORTS: u32 = 62_500;
const FIRST_PORT: u16 = 9100;

pub fn run(stage: &Stage) {
    heading(&["Flows at once", "CPU, s", "Peak MiB", "Followed", "Lost", "Status"]);
    let ports = FIRST_PORT..FIRST_PORT + (1_000_000 / SOURCE_PORTS) as u16;
    stage.lab.add_services(ports.clone().map(|port| Service {
        name: format!("flows/s{port}"),
        target_port: port,
        protocols: vec!["udp"],
        ..Service::new(Vip("", port, 80), vec![stage.server().backend.clone()])
    }));
    // Conntrack's table is kernel-wide and smaller, so they go straight to the endpoints, past it.
    stage.node().sh(&format!(
        "nft 'add table ip flows
        add chain ip flows in {{ type filter hook prerouting priority raw; }}
        add rule ip flows in udp dport {}-{} notrack'",
        ports.start, ports.end
    ));
    let bind = |port| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).expect("a free port");
    let servers: Vec<UdpSocket> = stage.server().enter(|| ports.map(bind).collect());
    [100_000, 1_000_000].into_iter().for_each(|count| flows(stage, &servers, count));

    println!();
    idle::head();
    for numbers in [0..10_000, 10_000..100_000] {
        stage.list_services(numbers.clone());
        idle::measure(stage, &format!("{} Services", numbers.end), "--no-audit", 1);
    }
}

/// Each flow is one datagram. All are sent before the first is forgotten.
fn flows(stage: &Stage, servers: &[UdpSocket], count: u32) {
    let monitor = Tool::viptrace(stage, "monitor");
    let (before, began) = (monitor.cpu(), Instant::now());
    let to = SocketAddr::new(stage.server().backend.ips[0], 0).into();
    let send = || -> std::io::Result<()> {
        let socket = Socket::new(Domain::IPV4, Type::RAW, Some(Protocol::UDP))?;
        for number in 0..count {
            let server = &servers[(number / SOURCE_PORTS) as usize];
            let header =
                [1024 + (number % SOURCE_PORTS) as u16, server.local_addr()?.port(), 12, 0];
            let datagram =
                [header.map(u16::to_be_bytes).as_flattened(), &number.to_be_bytes()].concat();
            socket.send_to(&datagram, &to)?;
            server.set_read_timeout(Some(Duration::from_secs(5)))?;
            server.recv(&mut [0; 8])?;
            let due = Duration::from_secs(number.into()) / FLOWS_A_SECOND;
            std::thread::sleep(due.saturating_sub(began.elapsed()));
        }
        Ok(())
    };
    stage.client().enter(send).expect("the datagrams arrive");
    // One-way flows get their outcome after 2 s.
    std::thread::sleep(Duration::from_secs(4));
    let (cpu, [_, peak]) = ((monitor.cpu() - before).as_secs_f64(), monitor.resident_mib());
    let run = monitor.stop();
    let (flows, lost, status) = (&run.verdict["flows"], &run.verdict["lost"], run.status());
    println!("| {count} | {cpu:.1} | {peak:.0} | {flows} | {lost} | {status} |");
}
