//! A Service breaks while the node makes as many healthy connections and lookups as it can.

use std::{
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use lab::{API, Run};

use crate::{
    contender::Tool,
    heading,
    load::{Load, Work, repeat},
    stage::Stage,
};

const RUNS: u32 = 3;
const BEFORE: Duration = Duration::from_secs(3);
const AFTER: Duration = Duration::from_secs(20);
const READ_EVERY: Duration = Duration::from_millis(250);
/// The broken Service gets a call at every so many readings of the verdict.
const CALL_EVERY: u32 = 4;

pub fn run(stage: &Stage) {
    heading(&["Healthy flows a second", "Named after, s", "Later readings without it", "Lost"]);
    let (client, mut load) = (stage.client(), Load::new(stage));
    for _ in 0..RUNS {
        let monitor = Tool::viptrace(stage, "monitor");
        let both = || [Work::Connections, Work::Lookups].into_iter().for_each(|it| load.step(it));
        let ((pairs, time), readings) = scope(|scope| {
            let busy = scope.spawn(|| client.enter(|| repeat(BEFORE + AFTER, both)));
            sleep(BEFORE);
            let readings = break_and_read(stage, &monitor);
            (busy.join().expect("the healthy Services work"), readings)
        });
        let named = Vec::from_iter(readings.into_iter().skip_while(|(_, is_named)| !is_named));
        println!(
            "| {:.0} | {} | {} | {} |",
            2.0 * f64::from(pairs) / time.as_secs_f64(),
            named.first().map_or("never".into(), |(time, _)| format!("{:.1}", time.as_secs_f64())),
            named.iter().filter(|(_, is_named)| !is_named).count(),
            monitor.stop().verdict["lost"],
        );
        stage.node().translate_again();
    }
}

/// Gives the time of each reading of the verdict, and whether that named the fault.
fn break_and_read(stage: &Stage, monitor: &Tool) -> Vec<(Duration, bool)> {
    let (began, vip, mut calls) = (Instant::now(), API.v4(), Vec::new());
    stage.node().skip_translation(API);
    let read = |number: u32| {
        calls.extend(
            number.is_multiple_of(CALL_EVERY).then(|| stage.lab.call(stage.client(), &vip, "")),
        );
        sleep(READ_EVERY);
        let run = Run::parse(monitor.get(stage, "/v1/verdict").as_bytes());
        (began.elapsed(), run.findings().iter().any(|it| it["cause"] == "vip_not_translated"))
    };
    (0..).take_while(|_| began.elapsed() < AFTER).map(read).collect()
}
