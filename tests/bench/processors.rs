//! New connections on several processors at once, which then share the kernel's tables.

use std::{
    net::{Ipv4Addr, TcpListener, TcpStream},
    time::Duration,
};

use lab::{Service, Vip};

use crate::{
    contender::{Contender, Running},
    heading,
    load::repeat,
    sample::Sample,
    stage::{Stage, on_core},
};

const LENGTH: Duration = Duration::from_secs(1);
const FIRST_PORT: u16 = 9300;

pub fn run(stage: &Stage, rounds: u16) {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let ports = FIRST_PORT..FIRST_PORT + cores as u16;
    stage.lab.add_services(ports.clone().map(|port| Service {
        name: format!("cores/s{port}"),
        target_port: port,
        ..Service::new(Vip("", port, 80), vec![stage.server().backend.clone()])
    }));
    let bind = |port| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).expect("a free port");
    let listeners: Vec<_> = stage.server().enter(|| ports.map(bind).collect());
    heading(&["Processors", "The floor, k/s", "`monitor`, % of the floor"]);
    for count in
        std::iter::successors(Some(1), |count| Some(2 * count).filter(|next| *next <= cores))
    {
        let round = |_| {
            [Contender::Floor, Contender::Monitor].map(|it| rate(stage, it, &listeners[..count]))
        };
        let pairs = Vec::from_iter((0..rounds).map(round));
        let floor: Sample = pairs.iter().map(|[floor, _]| floor / 1e3).collect();
        let share: Sample = pairs.iter().map(|[floor, monitor]| 100.0 * monitor / floor).collect();
        println!("| {count} | {floor} | {share} |");
    }
}

/// Connections a second. With a core to spare, the daemon's time is added to that of the work.
fn rate(stage: &Stage, contender: Contender, listeners: &[TcpListener]) -> f64 {
    let (running, client) = (contender.start(stage), &**stage.client());
    let cpu = || if let Running::Tool(tool) = &running { tool.cpu() } else { Duration::ZERO };
    let work = |(core, listener): (usize, &TcpListener)| {
        let vip = Vip("", FIRST_PORT + core as u16, 80).v4()[0];
        let step = || {
            _ = TcpStream::connect(vip)
                .and_then(|it| Ok((it, listener.accept()?)))
                .expect("it works")
        };
        client.enter(|| on_core(core, || repeat(LENGTH, step))).0
    };
    let before = cpu();
    let steps: u32 = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter(listeners.iter().enumerate().map(|it| scope.spawn(move || work(it))));
        threads.into_iter().map(|thread| thread.join().expect("the work ends")).sum()
    });
    let has_spare =
        std::thread::available_parallelism().is_ok_and(|all| all.get() > listeners.len());
    let daemon = if has_spare { (cpu() - before) / listeners.len() as u32 } else { Duration::ZERO };
    f64::from(steps) / (LENGTH + daemon).as_secs_f64()
}
