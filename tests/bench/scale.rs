//! What each doubling of pods and Services costs, and what many routes do.

use std::{
    fmt::Write as _,
    time::{Duration, Instant},
};

use lab::Pod;

use crate::{
    contender::{Contender, Tool},
    heading, idle,
    load::paced,
    overhead,
    stage::Stage,
};

const WATCHED_FOR: Duration = Duration::from_secs(20);
const ROUTES: u32 = 50_000;

pub fn run(stage: &Stage) {
    heading(&[
        "Node",
        "Start, s",
        "Idle, % of a core",
        "Resident MiB",
        "Detaching, s",
        "New connections, % of the floor",
    ]);
    let mut pods = Vec::new();
    for count in [32, 64, 128, 250] {
        pods.extend(idle::pods(stage, pods.len() as u8 + 2..count));
        measure(stage, &format!("{count} pods"));
    }
    drop::<Vec<Pod>>(pods);
    let mut listed = 0;
    for count in [2500, 5000, 10_000, 20_000] {
        stage.list_services(std::mem::replace(&mut listed, count)..count);
        measure(stage, &format!("{count} Services"));
    }
}

fn measure(stage: &Stage, name: &str) {
    let mut command = stage.lab.viptrace(stage.node(), "monitor -o json --no-audit");
    let began = Instant::now();
    let monitor = Tool::spawn(stage, &mut command);
    monitor.wait_for_start();
    let start = began.elapsed().as_secs_f64();
    monitor.settle();
    let (share, [resident, _]) =
        (monitor.share_during(|| std::thread::sleep(WATCHED_FOR)), monitor.resident_mib());
    let rate = overhead::of_connections(stage, &monitor);
    let began = Instant::now();
    monitor.stop();
    let end = began.elapsed().as_secs_f64();
    let floor = Contender::Floor.start(stage);
    let rate = 100.0 * rate / overhead::of_connections(stage, None);
    drop(floor);
    println!("| {name} | {start:.2} | {share:.2} | {resident:.0} | {end:.1} | {rate:.1} |");
}

/// Each change removes a route or adds it again.
pub fn routes(stage: &Stage) {
    const CHANGES_A_SECOND: u32 = 20;
    let route =
        |number: u32| format!("172.{}.{}.0/24 via 192.168.50.1", number / 256, number % 256);
    let _pods = idle::pods(stage, 2..250);
    for first in (0..ROUTES).step_by(1000) {
        let mut commands = String::new();
        (first..first + 1000)
            .for_each(|number| _ = writeln!(commands, "route add {}", route(number)));
        stage.node().ip(&commands);
    }
    let monitor = Tool::viptrace(stage, "monitor");
    let change = |number: u32| {
        let verb = if number.is_multiple_of(2) { "del" } else { "add" };
        stage.node().ip(&format!("route {verb} {}", route(number / 2)));
    };
    let share = monitor.share_during(|| paced(CHANGES_A_SECOND, 70 * CHANGES_A_SECOND, change));
    let [resident, _] = monitor.resident_mib();
    println!(
        "250 pods and {ROUTES} routes, {CHANGES_A_SECOND} changes a second: {share:.2}% of a core, {resident:.0} MiB"
    );
}
