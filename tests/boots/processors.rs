//! Four processors that all make traffic at once, and so race for the kernel's tables.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
    net::{SocketAddr, UdpSocket},
};

use lab::{API, LOCAL, Namespace, Vip, WEB, machine::patience};
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use socket2::{Domain, Socket, Type};

const PROCESSORS: u16 = 4;
const FLOWS_EACH: u16 = 300;
/// What the flows do in turn: a Service, a kind of socket, and the name that answers. The firewall
/// drops the last kind.
const KINDS: [(Vip, Type, &str); 5] = [
    (WEB, Type::STREAM, "web2"),
    (LOCAL, Type::DGRAM, "web1"),
    (LOCAL, Type::STREAM, "web1"),
    (API, Type::STREAM, "apiserver"),
    (WEB, Type::DGRAM, ""),
];

/// Each flow has a source port of its own, and that decides what it does.
fn plan(port: u16) -> (SocketAddr, Type, &'static str) {
    let (vip, kind, name) = KINDS[usize::from(port) % KINDS.len()];
    (vip.both()[usize::from(port % 2)], kind, name)
}

fn call(port: u16) -> Socket {
    let (vip, kind, name) = plan(port);
    let socket = Socket::new(Domain::for_address(vip), kind, None).unwrap();
    let any = if vip.is_ipv4() { "0.0.0.0" } else { "::" };
    socket.bind(&SocketAddr::new(any.parse().unwrap(), port).into()).unwrap();
    socket.set_read_timeout(Some(patience())).unwrap();
    socket.connect(&vip.into()).unwrap();
    if kind == Type::DGRAM {
        UdpSocket::from(socket.try_clone().unwrap()).send(&port.to_be_bytes()).unwrap();
    }
    let mut answer = vec![0; name.len()];
    (&socket).read_exact(&mut answer).unwrap();
    assert_eq!(answer, name.as_bytes());
    socket
}

fn call_from(client: &Namespace, processor: u16) -> Vec<Socket> {
    client.enter(|| {
        let mut only = CpuSet::new();
        only.set(processor.into()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &only).unwrap();
        let first = 10_000 + processor * FLOWS_EACH;
        (first..first + FLOWS_EACH).map(call).collect()
    })
}

#[test]
fn every_event_joins_its_own_flow_and_the_counts_are_exact() {
    let lab = crate::lab();
    let _member = lab.join_cgroup();
    lab.call(&lab.client, &[WEB.both(), LOCAL.both(), API.both()].concat(), "--wait 60000")
        .answered();
    lab.n1.sh_both("$iptables -I FORWARD -p udp -d $(pick 10.244.2.3 fd44:2::3) -j DROP");
    let (mut trace, client) = (lab.start(&lab.n1, "trace --from shop/client"), &*lab.client);
    let _sockets: Vec<Vec<Socket>> = std::thread::scope(|scope| {
        let start = |processor| scope.spawn(move || call_from(client, processor));
        let threads: Vec<_> = (0..PROCESSORS).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let all = usize::from(PROCESSORS * FLOWS_EACH);
    let dropped = all / KINDS.len();
    trace.wait_for_flows(all - dropped, "outcome", "delivered");
    trace.wait_for_flows(dropped, "cause", "firewall_drop");
    let run = trace.stop();

    let port_of =
        |end: &serde_json::Value| end.as_str().unwrap().parse::<SocketAddr>().unwrap().port();
    let by_port: BTreeMap<u16, _> =
        run.flows.values().map(|it| (port_of(&it["src"]), it)).collect();
    assert_eq!((run.flows.len(), by_port.len()), (all, all), "{run}");
    let (mut shapes, mut last_sources) = (BTreeMap::new(), BTreeSet::new());
    for (port, flow) in by_port {
        let (vip, kind, name) = plan(port);
        assert_eq!(flow["dst"], vip.to_string(), "{flow}");
        assert_eq!(
            flow["outcome"],
            if name.is_empty() { "dropped" } else { "delivered" },
            "{flow}"
        );
        let [hops, reply] =
            ["hops", "reply"].map(|path| flow[path].as_array().cloned().unwrap_or_default());
        // Masquerading gives a flow a second source, which no other flow has.
        let last_source = &hops.last().unwrap()["src"];
        assert!(last_sources.insert(last_source.to_string()), "{flow}");
        let is_own = |end: &serde_json::Value| port_of(end) == port || end == last_source;
        assert_eq!(port_of(&hops[0]["src"]), port, "{flow}");
        assert!(hops.iter().all(|hop| is_own(&hop["src"])), "{flow}");
        assert!(reply.iter().all(|hop| is_own(&hop["dst"])), "{flow}");
        assert!(reply.first().is_none_or(|hop| hop["dst"] == *last_source), "{flow}");
        let shape = (flow["backend"].clone(), hops.len(), reply.len());
        let usual = shapes.entry((vip, kind == Type::STREAM)).or_insert(shape.clone());
        assert_eq!(*usual, shape, "{flow}");
    }
    let verdict = &run.verdict;
    assert_eq!(
        [&verdict["flows"], &verdict["failed"], &verdict["lost"]],
        [all, dropped, 0],
        "{run}"
    );
    assert_eq!(verdict["drops"]["NETFILTER_DROP"], dropped, "{run}");
}
