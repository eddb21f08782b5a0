//! Joins the nodes' probes of each other, and says once what their failures have in common.
//!
//! A node that is cut off fails to reach every peer, as surely as they fail to reach it. So a failure
//! counts against a node only if the node at its other end has some path that works.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::Serialize;

use crate::NodeResult;

/// One failure may be one endpoint's, so a conclusion needs this many nodes.
const WITNESSES: usize = 2;
/// A border counts as closed while at most one path in this many still seems to work. Such results
/// are from before the fault, of peers that have not been probed since.
const STALE_ONE_IN: usize = 10;
const NAMED: usize = 5;

/// The node that probed, and the node that it probed.
type Path<'a> = (&'a str, &'a str);
type Nodes<'a> = BTreeSet<&'a str>;

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum MeshFinding {
    /// Two groups of nodes do not reach each other. `zones` are their labels, if those explain it.
    Split {
        groups: [Vec<String>; 2],
        #[serde(skip_serializing_if = "Option::is_none")]
        zones: Option<[String; 2]>,
        summary: String,
    },
    /// One node is at one end of the failures. `peers` are at the other.
    Culprit { node: String, peers: Vec<String>, summary: String },
    /// The failures that have nothing in common, each as the node that probed and its peer.
    BrokenPaths { paths: Vec<[String; 2]>, summary: String },
}

impl MeshFinding {
    pub fn summary(&self) -> &str {
        match self {
            Self::Split { summary, .. }
            | Self::Culprit { summary, .. }
            | Self::BrokenPaths { summary, .. } => summary,
        }
    }
}

struct Mesh<'a> {
    working: BTreeSet<Path<'a>>,
    /// The failures that no finding explains yet.
    failing: BTreeSet<Path<'a>>,
    /// Each node that has a working path, with the nodes at the other ends.
    neighbours: BTreeMap<&'a str, Nodes<'a>>,
}

pub fn join(results: &[NodeResult]) -> Vec<MeshFinding> {
    let paths = |peers: fn(&NodeResult) -> &BTreeSet<String>| -> BTreeSet<Path<'_>> {
        results.iter().flat_map(|it| peers(it).iter().map(|peer| (&*it.node, &**peer))).collect()
    };
    let failing = paths(|result| &result.summary.unreachable);
    let working = paths(|result| &result.summary.reaches);
    let both_ways = working.iter().filter(|(from, to)| !failing.contains(&(*to, *from)));
    let both_ways = both_ways.flat_map(|(from, to)| [(*from, *to), (*to, *from)]);
    let neighbours = both_ways.into_grouping_map().collect::<Nodes<'_>>().into_iter().collect();
    let mut mesh = Mesh { working, failing, neighbours };

    let zones = results.iter().filter_map(|it| Some((it.zone.as_deref()?, &*it.node)));
    let zones = zones.into_grouping_map().collect::<Nodes<'_>>().into_iter().sorted();
    let by_zone = zones.collect_vec().into_iter().tuple_combinations();
    let mut found = by_zone
        .filter_map(|((one, its), (other, theirs))| mesh.split([&its, &theirs], Some([one, other])))
        .collect_vec();
    // Of the nodes that a selector left out, it is not known whether they reach each other.
    let chosen: Nodes<'_> = results.iter().map(|it| &*it.node).collect();
    let left_out = mesh.failing.iter().map(|(_, to)| *to);
    let left_out = left_out.filter(|it| !chosen.contains(it) && !mesh.neighbours.contains_key(it));
    let groups = mesh.groups().into_iter().chain([left_out.collect()]).tuple_combinations();
    found.extend(groups.filter_map(|(one, other)| mesh.split([&one, &other], None)));
    found.extend(mesh.culprits());
    found.extend(mesh.rest());
    found
}

impl<'a> Mesh<'a> {
    /// The sets of nodes that working paths connect, as far as they have a failure. The largest are first.
    fn groups(&self) -> Vec<Nodes<'a>> {
        let (mut groups, mut placed) = (Vec::new(), Nodes::new());
        for first in self.failing.iter().flat_map(|(from, to)| [*from, *to]) {
            let (mut group, mut open) = (Nodes::new(), vec![first]);
            while let Some(node) = open.pop() {
                if placed.insert(node) {
                    group.insert(node);
                    open.extend(self.neighbours.get(node).into_iter().flatten());
                }
            }
            groups.extend((group.len() >= WITNESSES).then_some(group));
        }
        groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
        groups
    }

    fn split(&mut self, sides: [&Nodes<'a>; 2], zones: Option<[&str; 2]>) -> Option<MeshFinding> {
        let [one, other] = sides;
        let crosses = |(from, to): &Path<'_>| {
            (one.contains(from) && other.contains(to)) || (one.contains(to) && other.contains(from))
        };
        let failed = self.failing.iter().filter(|path| crosses(path)).collect_vec();
        let ends: Nodes<'_> = failed.iter().flat_map(|(from, to)| [*from, *to]).collect();
        let is_wide = sides.iter().all(|side| side.intersection(&ends).count() >= WITNESSES);
        let is_closed = || {
            STALE_ONE_IN * self.working.iter().filter(|path| crosses(path)).count() <= failed.len()
        };
        // Where no path works at all, a border explains nothing.
        let has_a_way = || ends.iter().any(|node| self.neighbours.contains_key(node));
        (is_wide && is_closed() && has_a_way()).then_some(())?;
        let [first, second] = [0, 1].map(|at| match zones {
            Some(zones) => format!("zone {} ({})", zones[at], some_of(sides[at])),
            None => some_of(sides[at]),
        });
        let summary = format!(
            "the nodes are split: {} paths fail between {first} and the other side, {second}",
            failed.len()
        );
        self.failing.retain(|path| !crosses(path));
        let groups = sides.map(owned);
        Some(MeshFinding::Split {
            groups,
            zones: zones.map(|zones| zones.map(Into::into)),
            summary,
        })
    }

    fn culprits(&mut self) -> Vec<MeshFinding> {
        let is_sound = |node: &str| self.neighbours.contains_key(node);
        let by_node = |paths: &mut dyn Iterator<Item = Path<'a>>| {
            paths.into_grouping_map().collect::<Nodes<'a>>()
        };
        let turned = |(from, to): &Path<'a>| (*to, *from);
        let fail_to_it = by_node(&mut self.failing.iter().map(turned).filter(|it| is_sound(it.1)));
        let it_fails_to = by_node(&mut self.failing.iter().copied().filter(|it| is_sound(it.1)));
        let reach_it = self.working.iter().map(|(_, to)| *to).counts();
        let unreachable = fail_to_it.into_iter().filter(|(node, peers)| {
            peers.len() >= WITNESSES && peers.len() > reach_it.get(node).copied().unwrap_or(0)
        });
        // A node without endpoints is probed by nobody.
        let isolated =
            it_fails_to.into_iter().filter(|(node, to)| to.len() >= WITNESSES && !is_sound(node));
        let named = (isolated
            .map(|(node, to)| (node, (format!("it cannot reach {}", some_of(&to)), to))))
        .chain(
            unreachable.map(|(node, by)| (node, (format!("{} cannot reach it", some_of(&by)), by))),
        )
        .collect::<BTreeMap<_, _>>();
        self.failing.retain(|(from, to)| !named.contains_key(from) && !named.contains_key(to));
        let describe = |(node, (why, peers)): (&str, (String, Nodes<'_>))| MeshFinding::Culprit {
            node: node.into(),
            peers: owned(&peers),
            summary: format!("{node} is the likely culprit: {why}, and their other paths work"),
        };
        named.into_iter().map(describe).collect()
    }

    fn rest(&self) -> Option<MeshFinding> {
        let paths = self.failing.iter().map(|(from, to)| format!("{from} to {to}")).collect_vec();
        (!paths.is_empty()).then(|| MeshFinding::BrokenPaths {
            paths: self
                .failing
                .iter()
                .map(|(from, to)| [from, to].map(|it| it.to_string()))
                .collect(),
            summary: format!("paths that fail, with no one node to blame: {}", some_of(&paths)),
        })
    }
}

fn owned(nodes: &Nodes<'_>) -> Vec<String> {
    nodes.iter().map(ToString::to_string).collect()
}

fn some_of(all: impl IntoIterator<Item: std::fmt::Display, IntoIter: ExactSizeIterator>) -> String {
    let all = all.into_iter();
    let more = all.len().checked_sub(NAMED + 1).map(|more| format!(" and {} more", more + 1));
    all.take(NAMED).join(", ") + &more.unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::VerdictSummary;

    /// Each node probes the next `fan_out` nodes, and is in the zone that `zone` gives.
    fn join_with(
        (nodes, fan_out): (usize, usize),
        zone: impl Fn(usize) -> Option<usize>,
        fails: impl Fn(usize, usize) -> bool,
    ) -> Vec<String> {
        summaries(&results((nodes, fan_out), zone, fails))
    }

    fn summaries(results: &[NodeResult]) -> Vec<String> {
        join(results).iter().map(|it| it.summary().into()).collect()
    }

    fn results(
        (nodes, fan_out): (usize, usize),
        zone: impl Fn(usize) -> Option<usize>,
        fails: impl Fn(usize, usize) -> bool,
    ) -> Vec<NodeResult> {
        let result = |from: usize| {
            let peers = (1..=fan_out).map(|step| (from + step) % nodes);
            let name = |to| format!("n{to}");
            let summary = VerdictSummary {
                unreachable: peers.clone().filter(|to| fails(from, *to)).map(name).collect(),
                reaches: peers.filter(|to| !fails(from, *to)).map(name).collect(),
                ..VerdictSummary::stopped()
            };
            let zone = zone(from).map(|zone| format!("z{zone}"));
            NodeResult {
                node: name(from),
                zone,
                summary,
                is_stale: false,
                age: None,
                lasted: None,
                time: None,
            }
        };
        (0..nodes).map(result).collect()
    }

    #[test]
    fn nodes_that_a_selector_left_out_are_not_each_blamed_for_a_split() {
        let all = results((6, 5), |_| None, |from, to| (from < 3) != (to < 3));
        let said =
            "the nodes are split: 9 paths fail between n0, n1, n2 and the other side, n3, n4, n5";
        assert_eq!(summaries(&all[..3]), [said]);
        let found = summaries(&results((6, 5), |_| None, |from, to| from == 5 || to == 5)[..3]);
        assert!(matches!(&found[..], [only] if only.starts_with("n5 is the likely")), "{found:?}");
    }

    #[test]
    fn a_node_that_is_cut_off_is_named_once_and_no_other() {
        for size in [(3, 2), (4, 3), (50, 4), (5000, 4)] {
            let found = join_with(size, |node| Some(node % 2), |from, to| from == 1 || to == 1);
            assert!(
                matches!(&found[..], [only] if only.starts_with("n1 is the likely")),
                "{found:?}"
            );
        }
    }

    #[test]
    fn two_nodes_that_are_cut_off_do_not_get_the_others_blamed() {
        let found = join_with((4, 3), |_| None, |from, to| from >= 2 || to >= 2);
        let named = found.iter().map(|it| it.split(" is the likely").next().unwrap()).collect_vec();
        assert_eq!(named, ["n2", "n3"]);
    }

    #[test]
    fn a_split_is_said_once_with_its_zones_if_they_explain_it() {
        let halves = |from: usize, to: usize| (from < 2) != (to < 2);
        let said = "the nodes are split: 12 paths fail between";
        assert_eq!(
            join_with((5, 4), |node| Some(usize::from(node < 2)), halves),
            [format!("{said} zone z0 (n2, n3, n4) and the other side, zone z1 (n0, n1)")]
        );
        assert_eq!(
            join_with((5, 4), |node| Some(node % 2), halves),
            [format!("{said} n2, n3, n4 and the other side, n0, n1")]
        );
    }

    #[test]
    fn a_zone_that_is_cut_off_in_a_large_cluster_gets_no_single_node_blamed() {
        let zone = |node: usize| node * node / 7 % 3;
        let found =
            join_with((5000, 4), |it| Some(zone(it)), |a, b| (zone(a) == 0) != (zone(b) == 0));
        assert!(found.len() == 2 && found.iter().all(|it| it.contains("zone z0")), "{found:?}");
    }

    #[test]
    fn nobody_is_blamed_for_one_path_or_where_none_works() {
        let one = join_with((4, 3), |_| None, |from, to| from + to == 1);
        assert_eq!(one, ["paths that fail, with no one node to blame: n0 to n1, n1 to n0"]);
        let all = join_with((4, 3), |node| Some(node % 2), |_, _| true);
        assert!(matches!(&all[..], [only] if only.contains("no one node")), "{all:?}");
        assert_eq!(join_with((4, 3), |_| None, |_, _| false), [""; 0]);
    }
}
