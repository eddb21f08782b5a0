//! Healthy traffic that looks like a slow backend, a reset or a loss.

use std::{
    io::{Read, Result, Write},
    net::Shutdown,
    thread::sleep,
    time::Duration,
};

use lab::{APP, APP_PORT, Conversation, Lab, Run};

use crate::slow::CLIENTS;

fn pause(millis: u64) {
    sleep(Duration::from_millis(millis));
}

/// Has many clients talk so to three backends, and checks that there is no finding.
#[track_caller]
fn stays_quiet(
    serve: fn(usize, Conversation) -> Result<()>,
    talk: fn(Conversation) -> Result<()>,
) -> Run {
    let lab = Lab::new();
    let _app = lab.app(&[&lab.n1, &lab.n2, &lab.n2], serve);
    let trace = lab.trace(&lab.n1);
    lab.client.connect(&APP.both(), CLIENTS).all(talk);
    // A program that another test is starting holds a copy of each socket for a moment.
    lab::wait_for("every close", || lab.client.sh("ss -Htn state established").is_empty());
    let run = trace.stays_quiet(2 * CLIENTS, "delivered");
    run.expect_end("healthy", 0);
    run
}

#[test]
fn a_sink_that_never_answers() {
    let run = stays_quiet(
        |_, talk| talk.drain(),
        |mut talk| {
            talk.say().map(|()| pause(1300))?;
            talk.0.shutdown(Shutdown::Write).and_then(|()| talk.drain())
        },
    );
    assert!(run.measured(APP.0, "/given_up") > 0, "{run}");
}

#[test]
fn a_sink_that_closes_by_reset() {
    let run = stays_quiet(
        |_, talk| std::io::copy(&mut &talk.0, &mut std::io::sink()).and_then(|_| talk.reset()),
        |mut talk| {
            talk.say().and_then(|()| talk.0.shutdown(Shutdown::Write)).map(|()| drop(talk.drain()))
        },
    );
    assert_eq!(run.measured(APP.0, "/resets/backend"), 2 * CLIENTS as u64, "{run}");
}

#[test]
fn long_polls_that_are_slow_on_every_backend() {
    let run =
        stays_quiet(|at, talk| talk.answer_after(600 + 300 * at as u64), |mut talk| talk.ask(2));
    assert_eq!(run.measured(APP.0, "/requests"), 4 * CLIENTS as u64, "{run}");
}

/// The kubelet's probes reach only the backend on its own node, and that answers them at once.
#[test]
fn long_polls_beside_quick_probes_from_the_host() {
    let lab = Lab::new();
    let app = lab.app(&[&lab.n1, &lab.n2], |at, talk| talk.answer_after(700 * at as u64));
    let [local, remote] = [0, 1].map(|at| app.pods[at].backend.port(APP_PORT));
    let trace = lab.trace(&lab.n1);
    lab.n1.connect(&local, 3).all(|mut talk| talk.ask(1));
    lab.client.connect(&remote, 3).all(|mut talk| talk.ask(1));
    let run = trace.stays_quiet(12, "delivered");
    assert_eq!(run.measured(APP.0, "/requests"), 12, "{run}");
}

#[test]
fn clients_that_close_by_reset_after_an_exchange() {
    let run = stays_quiet(
        |_, talk| talk.answer_after(0),
        |mut talk| talk.ask(2).and_then(|()| talk.reset()),
    );
    assert_eq!(run.measured(APP.0, "/resets/client"), 2 * CLIENTS as u64, "{run}");
}

#[test]
fn servers_that_close_by_reset_after_an_exchange() {
    let run = stays_quiet(
        |_, mut talk| {
            talk.hear().and_then(|()| talk.say()).map(|()| pause(100)).and_then(|()| talk.reset())
        },
        |mut talk| talk.ask(1).map(|()| drop(talk.drain())),
    );
    assert_eq!(run.measured(APP.0, "/resets/backend"), 2 * CLIENTS as u64, "{run}");
}

#[test]
fn connections_that_idle_between_requests() {
    let run = stays_quiet(
        |_, talk| talk.answer_after(0),
        |mut talk| (0..3).try_for_each(|_| talk.ask(1).map(|()| pause(1100))),
    );
    assert_eq!(run.measured(APP.0, "/requests"), 6 * CLIENTS as u64, "{run}");
}

#[test]
fn health_checks_that_only_connect() {
    let run = stays_quiet(
        |at, talk| if at == 0 { talk.drain() } else { talk.answer_after(0) },
        |talk| {
            pause(1100);
            talk.reset()
        },
    );
    assert_eq!(run.measured(APP.0, "/requests"), 0, "{run}");
}

#[test]
fn a_slow_reader() {
    let serve =
        |_, mut talk: Conversation| talk.hear().and_then(|()| talk.0.write_all(&vec![0; 400_000]));
    let run = stays_quiet(serve, |mut talk| {
        talk.say().map(|()| pause(1500))?;
        talk.0.read_exact(&mut [0; 50_000]).map(|()| pause(700))?;
        talk.drain()
    });
    assert!(run.measured(APP.0, "/segments") > 10_000, "{run}");
}

/// One backend has had no news for its watchers at first, and the others have.
#[test]
fn watches_and_other_streams() {
    let serve = |at, mut talk: Conversation| {
        talk.hear().map(|()| pause(if at == 1 { 700 } else { 0 }))?;
        (0..3).try_for_each(|_| talk.say().map(|()| pause(600)))
    };
    let run = stays_quiet(serve, |mut talk| talk.say().and_then(|()| talk.drain()));
    assert_eq!(run.measured(APP.0, "/requests"), 2 * CLIENTS as u64, "{run}");
}

#[test]
fn a_server_that_closes_an_idle_connection_just_as_it_is_used() {
    let serve = |at, mut talk: Conversation| {
        // After an answer that took a while, its kernel acknowledges the next request at once.
        talk.hear().map(|()| pause(50 * at as u64)).and_then(|()| talk.say())?;
        // It closes before the request comes, or with the request unread.
        if at == 1 {
            pause(300);
            return Ok(());
        }
        // The last is held up, as by a CPU quota.
        talk.0.peek(&mut [0]).map(|_| pause(35 * at as u64))
    };
    let run = stays_quiet(serve, |mut talk| {
        talk.ask(1).map(|()| pause(600))?;
        talk.ask(1).err().map(drop).ok_or(std::io::ErrorKind::InvalidData.into())
    });
    assert!(run.measured(APP.0, "/resets/backend") >= 3, "{run}");
}

#[test]
fn a_lone_retransmission() {
    let lab = Lab::new();
    let _app = lab.app(&[&lab.n2], |_, talk| talk.answer_after(0));
    lab.n2.sh("iptables -t raw -A PREROUTING -i eth0 -m length --length 250:65535 -m statistic --mode nth --every 1000 --packet 3 -j DROP");
    let mut trace = lab.trace(&lab.n1);
    // Until viptrace knows where a NIC frees its sent packets, they look like drops that explain a loss.
    lab.client.connect(&APP.v4(), 1).all(|_| Ok(()));
    trace.wait_for_flows(1, "outcome", "delivered");
    lab.client.connect(&APP.v4(), 2).all(|mut talk| talk.ask(5));
    let run = trace.stays_quiet(3, "delivered");
    assert_eq!(run.verdict["peers"][0]["lost"], 1, "{run}");
}

/// The sender's timer runs out while its packets wait in a queue beyond this node.
#[test]
fn retransmissions_that_prove_needless() {
    let lab = Lab::new();
    let _app = lab.app(&[&lab.n2], |_, talk| talk.answer_after(0));
    let trace = lab.trace(&lab.n1);
    let mut clients = lab.client.connect(&APP.both(), 6);
    clients.0.iter_mut().for_each(|talk| talk.ask(3).unwrap());
    lab.n2.sh("tc qdisc add dev veth20 root tbf rate 40kbit burst 1600 limit 10mb");
    clients.all(|mut talk| talk.ask(4));
    let run = trace.stays_quiet(12, "delivered");
    assert!(run.measured(APP.0, "/retransmissions") >= 3, "{run}");
}
