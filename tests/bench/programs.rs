//! A running monitor's tc program, timed by the kernel on one packet of an open flow.

use aya::programs::{SchedClassifier, TestRun, TestRunOptions, loaded_programs};
use etherparse::PacketBuilder;
use lab::Program;

use crate::{
    contender::Tool,
    heading,
    sample::Sample,
    stage::{Stage, pinned},
};

const REPEATS: u32 = 200_000;

pub fn run(stage: &Stage, rounds: u16) {
    let monitor = Tool::viptrace(stage, "monitor");
    let attached = monitor.descriptors("prog_type", "prog_id:");
    let mut programs = loaded_programs().flatten();
    let info = programs
        .find(|info| attached.contains(&info.id().into()) && info.name() == b"viptrace_in")
        .expect("the monitor has a tc program");
    let ours = SchedClassifier::from_program_info(info, "ours".into()).expect("a classifier");
    let mut floor = Program::empty_everywhere(&stage.lab.outside);
    let empty = floor.classifier("lab_empty");

    heading(&["Packet", "Empty program, ns", "viptrace, ns", "Ratio"]);
    for (name, packet) in packets(stage) {
        let time = |program: &SchedClassifier| {
            let options =
                TestRunOptions { data_in: Some(&packet), repeat: REPEATS, ..Default::default() };
            // The kernel's own figure is rounded to whole nanoseconds.
            let began = std::time::Instant::now();
            program.test_run(options).expect("the program runs");
            began.elapsed().as_nanos() as f64 / f64::from(REPEATS)
        };
        let measure = || Vec::from_iter((0..5 * rounds).map(|_| [time(empty), time(&ours)]));
        let pairs = pinned(|| stage.node().enter(measure));
        let [empty, ours] = [0, 1].map(|at| Sample::from_iter(pairs.iter().map(|pair| pair[at])));
        let ratio: Sample = pairs.iter().map(|[empty, ours]| ours / empty).collect();
        println!("| {name} | {empty} | {ours} | {ratio:.2} |");
    }
}

fn packets(stage: &Stage) -> Vec<(&'static str, Vec<u8>)> {
    macro_rules! built {
        ($builder:expr, $payload:expr) => {{
            let mut bytes = Vec::new();
            $builder.write(&mut bytes, $payload).expect("a small packet");
            bytes
        }};
    }
    let ethernet = || PacketBuilder::ethernet2([2; 6], [4; 6]);
    let [v4, v6] = [0, 1].map(|family| {
        let ends = (stage.client().backend.ips[family], lab::WEB.ips()[family]);
        move || match ends {
            (std::net::IpAddr::V4(src), std::net::IpAddr::V4(dst)) => {
                ethernet().ipv4(src.octets(), dst.octets(), 64)
            }
            (std::net::IpAddr::V6(src), std::net::IpAddr::V6(dst)) => {
                ethernet().ipv6(src.octets(), dst.octets(), 64)
            }
            _ => unreachable!("both are of one family"),
        }
    });
    let [tcp4, tcp6] = [v4, v6].map(|ip| built!(ip().tcp(40000, 80, 7, 1000).ack(9), &[0; 64]));
    let [udp4, udp6] = [v4, v6].map(|ip| built!(ip().udp(40000, 80), &[0; 64]));
    let outer = ethernet().ipv4([192, 168, 50, 11], [192, 168, 50, 12], 64).udp(40000, 8472);
    let in_vxlan = built!(outer, &[&[8, 0, 0, 0, 0, 0, 1, 0], &tcp4[..]].concat());
    vec![
        ("TCP, IPv4", tcp4),
        ("TCP, IPv6", tcp6),
        ("TCP in VXLAN", in_vxlan),
        ("UDP, IPv4", udp4),
        ("UDP, IPv6", udp6),
    ]
}
