//! A healthy cluster that never stands still.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use lab::{Vip, WEB, holds_soon, kubernetes::Kubernetes};

const PODS: usize = 200;
const AT_ONCE: usize = 10;
const LIMIT: Duration = Duration::from_secs(300);

#[test]
fn raises_nothing_against_a_node_and_leaves_nothing_behind() {
    let (cluster, workload) = Kubernetes::start("iptables", 2);
    cluster.install_chart("monitor.window=10s");
    let monitors: Vec<_> = cluster.nodes.iter().map(|node| cluster.monitor(node)).collect();
    monitors.iter().for_each(|monitor| drop(monitor.wait_for_status("healthy")));
    let before: Vec<_> = monitors.iter().map(|monitor| monitor.resources()).collect();

    let (cluster, began, ended) = (&cluster, Instant::now(), &AtomicUsize::new(0));
    let goes_on = || ended.load(Ordering::Relaxed) < PODS && began.elapsed() < LIMIT;
    let brief = Vip("default/brief", 90, 80);
    scope(|threads| {
        for worker in 0..AT_ONCE {
            threads.spawn(move || {
                for number in (worker..PODS).step_by(AT_ONCE) {
                    let node = &cluster.nodes[number % 2];
                    let pod = cluster.pod(node, &format!("default/web-{number}"), "web");
                    cluster.call(&pod, &WEB.both(), "--wait 300").results();
                    sleep(Duration::from_millis(500));
                    cluster.remove_pod(node, pod);
                    ended.fetch_add(1, Ordering::Relaxed);
                }
            });
        }
        threads.spawn(|| {
            while goes_on() {
                cluster.service(brief, "web");
                sleep(Duration::from_secs(3));
                cluster.remove_service(brief);
                sleep(Duration::from_secs(3));
            }
        });
        for from in [&*workload.client, &*cluster.nodes[1]] {
            threads.spawn(move || {
                while goes_on() {
                    let _calls = cluster.call(
                        from,
                        &[WEB.both(), brief.both()].concat(),
                        "--count 2 --wait 1200",
                    );
                    sleep(Duration::from_millis(400));
                }
            });
        }
    });

    for (monitor, before) in monitors.iter().zip(before) {
        monitor.wait_until("a clean window", |run| {
            run.status() == "healthy" && run.verdict["failed"] == 0
        });
        let blamed: Vec<_> =
            monitor.raised().into_iter().filter(|finding| finding["scope"] == "node").collect();
        assert!(blamed.is_empty(), "{blamed:#?}");
        assert!(
            monitor.metric(r#"viptrace_flows_total{cause="",outcome="delivered"}"#)
                > Some(PODS as f64)
        );
        // It remembers the last minutes' pods and flows, which takes about 10 MiB.
        let is_back = || {
            let now = monitor.resources();
            now.attachments == before.attachments
                && now.descriptors <= before.descriptors
                && now.resident_kib < before.resident_kib + (16 << 10)
        };
        assert!(
            before.attachments > 0 && holds_soon(is_back),
            "{before:?}, then {:?}",
            monitor.resources()
        );
        assert!(monitor.get("/metrics").1.lines().count() < 1000);
    }
}
