//! Each contender's rate at each kind of work.
//!
//! A shared machine's speed changes by a third from one second to the next. So a contender's work
//! alternates, every few milliseconds, with work in a second lab that nothing traces, and is measured
//! against that. The contenders take turns in one lab, and are compared within a round.

use std::time::Duration;

use clap::ValueEnum;

use crate::{
    contender::{Contender, Running, Tool},
    heading,
    load::{Load, Work},
    sample::Sample,
    stage::{Stage, pinned},
};

const BURST: Duration = Duration::from_millis(4);

#[derive(clap::Args)]
#[group(id = "overhead")]
pub struct Options {
    /// Compare only these with the floor
    #[arg(long, value_delimiter = ',')]
    only: Vec<Contender>,
    /// Measure only this work
    #[arg(long, value_delimiter = ',')]
    work: Vec<Work>,
    /// Bursts of each work in a turn; raise it to profile
    #[arg(long, default_value_t = 45, value_parser = clap::value_parser!(u16).range(1..))]
    bursts: u16,
}

#[derive(Clone, Copy)]
struct Rate {
    /// Steps a second.
    plain: f64,
    /// Steps for each of the yardstick's.
    steadied: f64,
    /// The tracer's process, as a percentage of the time.
    daemon: f64,
}

#[derive(Default)]
struct Results {
    rounds: Vec<Vec<Rate>>,
    lost: u64,
}

pub fn run(stage: &Stage, rounds: u16, Options { only, work, bursts }: &Options) {
    let works = if work.is_empty() { Work::value_variants() } else { work };
    let wanted = |contender: &&Contender| {
        matches!(contender, Contender::NoTracer | Contender::Floor)
            || only.is_empty()
            || only.contains(contender)
    };
    let contenders = Contender::value_variants().iter().filter(wanted);
    let mut all: Vec<(Contender, Results)> = contenders.map(|c| (*c, Results::default())).collect();
    let twin = stage.twin();
    let mut loads = [Load::new(stage), Load::new(&twin)];
    let mut order: Vec<usize> = (0..all.len()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..rounds {
        random.shuffle(&mut order);
        for at in &order {
            let (contender, results) = &mut all[*at];
            let running = contender.start(stage);
            let tool = if let Running::Tool(tool) = &running { Some(tool) } else { None };
            let each = |work: &Work| measure(*work, *bursts, &mut loads, tool);
            results
                .rounds
                .push(stage.client().enter(|| pinned(|| works.iter().map(each).collect())));
            if let Running::Tool(tool) = running {
                results.lost += tool.stop().verdict["lost"].as_u64().unwrap_or(0);
            }
        }
    }

    let [(_, nothing), (_, floor), ..] = &all[..] else { unreachable!("both always run") };
    heading(&["Work", "Under", "Rate", "% of the floor", "% of no tracer", "% in its process"]);
    for (at, (name, step)) in works.iter().map(|work| work.unit()).enumerate() {
        for (contender, results) in &all {
            let rate: Sample = results.rounds.iter().map(|rates| rates[at].plain * step).collect();
            let [of_floor, of_nothing] = [floor, nothing].map(|base| -> Sample {
                let pairs = results.rounds.iter().zip(&base.rounds);
                pairs.map(|(rates, base)| 100.0 * rates[at].steadied / base[at].steadied).collect()
            });
            let daemon =
                Sample::from_iter(results.rounds.iter().map(|rates| rates[at].daemon)).median();
            println!(
                "| {name} | {contender:?} | {rate} | {of_floor} | {of_nothing} | {daemon:.1} |"
            );
        }
    }
    for (contender, results) in &all {
        if matches!(contender, Contender::Monitor | Contender::Trace) {
            println!("\n{contender:?} lost {} events.", results.lost);
        }
    }
}

/// The rate of new connections, in a unit that the machine's drift does not change.
pub fn of_connections<'a>(stage: &Stage, tool: impl Into<Option<&'a Tool>>) -> f64 {
    const BURSTS: u16 = 200;
    let (twin, tool) = (stage.twin(), tool.into());
    let mut loads = [Load::new(stage), Load::new(&twin)];
    stage
        .client()
        .enter(|| pinned(|| measure(Work::Connections, BURSTS, &mut loads, tool)))
        .steadied
}

/// For new sockets, the tracer's own CPU time is added to the time that the work took.
fn measure(work: Work, bursts: u16, [load, twin]: &mut [Load; 2], tool: Option<&Tool>) -> Rate {
    // A hook on any cgroup slows every new connection on the machine a little, the yardstick's too.
    let (yardstick, bursts) = if work.opens_sockets() {
        (Work::RequestResponse, 3 * u32::from(bursts))
    } else {
        (work, bursts.into())
    };
    let cpu = || tool.map_or(Duration::ZERO, Tool::cpu);
    let before = cpu();
    let pair = |_| [load.repeat(work, BURST), twin.repeat(yardstick, BURST)];
    let bursts: Vec<[(u32, Duration); 2]> = (0..bursts).map(pair).collect();
    tool.filter(|_| work.opens_sockets()).into_iter().for_each(Tool::settle);
    let worked: Duration = bursts.iter().map(|[(_, time), _]| *time).sum();
    let share = worked.div_duration_f64(worked + (cpu() - before));

    let rate = |(steps, time): (u32, Duration)| f64::from(steps) / time.as_secs_f64();
    let median = |of: &dyn Fn(f64, f64) -> f64| {
        (if work.opens_sockets() { share } else { 1.0 })
            * Sample::from_iter(bursts.iter().map(|[a, b]| of(rate(*a), rate(*b)))).median()
    };
    Rate {
        plain: median(&|own, _| own),
        steadied: median(&|own, twin| own / twin),
        daemon: 100.0 * (1.0 - share),
    }
}
