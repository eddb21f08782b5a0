//! Routes that are followed from the kernel's notifications, and those that it removes without one.

use std::collections::BTreeSet;

use lab::{Lab, Run};

/// The routes in 172.16.0.0/12 and fd99::/16 that a run's changes leave.
fn left_by_changes(run: &Run) -> BTreeSet<String> {
    let mut routes = BTreeSet::new();
    for change in run.verdict["changes"].as_array().unwrap() {
        let Some((route, verb)) = change["what"]
            .as_str()
            .unwrap()
            .strip_prefix("route `")
            .and_then(|it| it.split_once("` was "))
        else {
            continue;
        };
        if route.contains("172.") || route.contains("fd99") {
            let is_change =
                if verb == "added" { routes.insert(route.into()) } else { routes.remove(route) };
            assert!(is_change, "{change}");
        }
    }
    routes
}

#[test]
fn a_monitor_keeps_up_with_each_kind_of_change_to_the_routes() {
    let lab = Lab::new();
    let monitor = lab.monitor(&lab.n2, "--no-probe --window 20m");
    let pod = lab.n2.pod("shop/passing", 9);
    let via = |prefix: &str, gateway: &str| format!("{prefix} via {gateway} dev eth0 table main");
    let (first, second) =
        (via("172.16.0.0/24", "192.168.50.1"), via("172.16.0.0/24", "192.168.50.10"));
    let sixes = ["fd50::1", "fd50::10"].map(|gateway| via("fd99::/64", gateway));
    let twin = via("172.20.0.0/24", "192.168.50.1");
    let steps = [
        ("route add 172.16.0.0/24 via 192.168.50.1", vec![first.clone()]),
        ("route replace 172.16.0.0/24 via 192.168.50.10", vec![second.clone()]),
        (
            "route replace 172.16.0.0/24 nexthop via 192.168.50.1 nexthop via 192.168.50.10",
            vec![first, second],
        ),
        (
            "route del 172.16.0.0/24\nroute add fd99::/64 via fd50::1\nroute append fd99::/64 via fd50::10",
            sixes.to_vec(),
        ),
        ("route del fd99::/64 via fd50::1", sixes[1..].to_vec()),
        (
            "route del fd99::/64\nroute add 172.17.0.1 dev veth9",
            vec!["172.17.0.1/32 dev veth9 table main".into()],
        ),
        // The kernel removes the IPv4 routes of a link or an address without a word.
        ("link set veth9 down", vec![]),
        (
            "address add 192.168.60.2/24 dev eth0\nroute add 172.18.0.0/24 via 192.168.60.1 src 192.168.60.2",
            vec![via("172.18.0.0/24", "192.168.60.1")],
        ),
        ("address del 192.168.60.2/24 dev eth0", vec![]),
        (
            "link add spare up type bridge\nlink add near up master spare type veth peer name far\nlink set far up",
            vec![],
        ),
        (
            "nexthop add id 7 dev near\nroute add 172.19.0.0/24 nhid 7",
            vec!["172.19.0.0/24 dev near table main".into()],
        ),
        // So it does those of a next-hop object whose link has lost its carrier.
        ("link set far down", vec![]),
        (
            "route add 172.20.0.0/24 via 192.168.50.1 proto static\nroute append 172.20.0.0/24 via 192.168.50.1 proto bgp",
            vec![twin.clone()],
        ),
        (
            "route del 172.20.0.0/24 proto static\nroute add 172.21.0.0/24 via 192.168.50.1",
            vec![twin, via("172.21.0.0/24", "192.168.50.1")],
        ),
    ];
    for (commands, expected) in steps {
        lab.n2.ip(commands);
        monitor.wait_until(commands, |run| {
            left_by_changes(run) == BTreeSet::from_iter(expected.clone())
        });
    }
    drop(pod);
}
