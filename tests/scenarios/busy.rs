//! Connections that are so busy that a monitor only samples them.

use std::{
    io::{Result, Write},
    net::Shutdown,
    thread::sleep,
    time::Duration,
};

use lab::{APP, Conversation, Lab};

use crate::loss::lose_one_in;

const SAMPLED: &str = "on the busiest connections";
/// Enough for several times the packets that are measured in a turn.
const BURST: usize = 2 << 20;

/// Has the client send each segment as a packet of its own, so that even a slow machine is busy.
fn lab_without_gso() -> Lab {
    let lab = Lab::new();
    lab.client.ip("link set eth0 gso_max_segs 1");
    lab
}

fn upload(mut talk: Conversation) -> Result<()> {
    talk.0.write_all(&vec![0; BURST])?;
    talk.0.shutdown(Shutdown::Write)?;
    talk.drain()
}

#[test]
fn a_monitor_says_that_it_samples_and_a_trace_measures_everything() {
    let lab = lab_without_gso();
    let _app = lab.app(&[&lab.n1, &lab.n2], |_, talk| talk.drain());
    let (trace, monitor) = (lab.trace(&lab.n1), lab.monitor(&lab.n1, "--window 60s"));
    monitor.wait_for_status("healthy");
    lab::wait_for("a connection to be sampled", || {
        lab.client.connect(&APP.both(), 1).all(upload);
        monitor.verdict().not_seen().contains(SAMPLED)
    });
    for run in [monitor.verdict(), trace.recorded_so_far()] {
        assert!(run.findings().is_empty() && run.status() == "healthy", "{run}");
    }
    let run = trace.stop();
    assert!(!run.not_seen().contains(SAMPLED), "{run}");
}

#[test]
fn a_backend_that_turns_slow_on_a_sampled_connection_is_named() {
    let lab = lab_without_gso();
    let _app = lab.app(&[&lab.n2, &lab.n2], |at, mut talk| {
        std::io::copy(&mut std::io::Read::take(&talk.0, BURST as u64), &mut std::io::sink())?;
        talk.say()?;
        talk.answer_after(700 * at as u64)
    });
    let monitor = lab.monitor(&lab.n1, "--window 60s");
    monitor.wait_for_status("healthy");
    lab::wait_for("the slow backend", || {
        lab.client.connect(&APP.both(), 2).all(|mut talk| {
            talk.0.write_all(&vec![0; BURST])?;
            talk.hear()?;
            sleep(Duration::from_millis(300));
            talk.ask(4)
        });
        let run = monitor.verdict();
        run.not_seen().contains(SAMPLED) && !run.findings().is_empty()
    });
    let run = monitor.verdict();
    run.expect("backend_slow", &["shop/app1"]);
    assert_eq!(run.findings().len(), 1, "{run}");
}

#[test]
fn loss_on_busy_connections_is_named_with_its_true_share() {
    let lab = lab_without_gso();
    let _app = lab.app(&[&lab.n2], |_, talk| talk.drain());
    lose_one_in(&lab.n2, 25);
    let monitor = lab.monitor(&lab.n1, "--window 60s");
    monitor.wait_for_status("healthy");
    lab.client.connect(&APP.both(), 2).all(upload);
    monitor.wait_for_cause("packet_loss").expect("packet_loss", &["to n2"]);
    let share = monitor.metric(r#"viptrace_peer_loss_ratio{peer="n2"}"#);
    assert!(share.is_some_and(|share| (0.02..0.06).contains(&share)), "{share:?}");
}
