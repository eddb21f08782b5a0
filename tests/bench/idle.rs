//! How long a monitor takes to start on a large node, and what it uses there at rest.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{ApiStub, Pod};

use crate::{contender::Tool, heading, sample::Sample, stage::Stage};

const PODS: u8 = 250;
const STARTS: usize = 5;
/// Long enough to hold the monitor's slowest chores.
const REST: Duration = Duration::from_secs(60);

pub fn run(stage: &Stage) {
    let _pods = pods(stage, 2..PODS);
    head();
    measure(stage, "250 pods", "", STARTS);
    stage.list_services(0..10_000);
    // These Services have no rules, so to the audit the node is not at rest.
    measure(stage, "250 pods, 10,000 Services in a file", "--no-audit", STARTS);
    measure(stage, "The same, while the audit finds all of them missing", "", STARTS);
    let _api = ApiStub::start(&stage.lab, &[]);
    measure(
        stage,
        "10,000 Services from the API",
        "--no-audit --no-cluster --kubeconfig kubeconfig",
        1,
    );
}

/// Starts the pods that take the node from one number of them to another. It begins with two.
pub fn pods(stage: &Stage, counts: std::ops::Range<u8>) -> Vec<Pod> {
    let add = |before: u8| {
        let pod = stage.node().pod(&format!("many/p{before}"), before + 2);
        stage.lab.list_pod(&pod.backend);
        pod
    };
    counts.map(add).collect()
}

fn head() {
    let columns =
        ["Node", "First hook, s", "All hooks, s", "% of a core", "Resident MiB", "Maps MiB"];
    heading(&columns);
}

fn measure(stage: &Stage, name: &str, arguments: &str, starts: usize) {
    let (mut times, mut last) = (Vec::new(), None::<Tool>);
    for _ in 0..starts {
        last.take().map(Tool::stop);
        let mut command = stage.lab.viptrace(stage.node(), &format!("monitor -o json {arguments}"));
        let began = Instant::now();
        let monitor = last.insert(Tool::spawn(stage, &mut command));
        let when = |done: &dyn Fn() -> bool, pause: Duration| {
            while !done() {
                assert!(began.elapsed() < REST, "it did not start: {}", monitor.output());
                sleep(pause);
            }
            began.elapsed().as_secs_f64()
        };
        let pause = Duration::from_millis(5);
        let first = when(&|| !monitor.descriptors("link_type", "link_id:").is_empty(), pause);
        times.push([first, when(&|| monitor.output().contains(r#""type":"start""#), pause)]);
    }
    let monitor = last.expect("at least one start");
    let [first, all] = [0, 1].map(|at| Sample::from_iter(times.iter().map(|pair| pair[at])));
    monitor.settle();
    let share = monitor.share_during(|| sleep(REST));
    let maps = monitor.descriptors("map_type", "memlock:").iter().sum::<u64>() as f64;
    let ([resident, _], maps) = (monitor.resident_mib(), maps / f64::from(1 << 20));
    println!("| {name} | {first:.2} | {all:.2} | {share:.2} | {resident:.0} | {maps:.0} |");
    monitor.stop();
}
