//! Facts that can bear on any cause. Each becomes one line of evidence.

use std::{fmt, time::Duration};

use super::{DropSite, contrast::Contrast};
use crate::model::{host::RoutingRule, net::Brief, service::Name};

#[derive(Clone, Debug)]
pub enum Note {
    /// The node changed just before the failure.
    Change {
        description: String,
        into_run: Duration,
    },
    PodAge(Name, Duration),
    Unhooked(Unhooked),
    /// Another packet of the flow than the one that shows its cause was dropped.
    AlsoDropped(DropSite),
    /// The dropped packet had this mark, which this policy rule matches.
    Mark(u32, RoutingRule),
    Contrast(Contrast),
    /// Records that this version cannot read lie where the flow's reply would be.
    UnreadableRecords,
    /// The cause was found in the recording of the node that the flow reached.
    FoundOnPeer {
        peer: String,
        node: String,
    },
}

/// Why some of a pod's packets passed no hook.
#[derive(Clone, Debug)]
pub enum Unhooked {
    /// Its interface has no hooks.
    Always { link: String },
    /// The hooks were attached this long after the flow began.
    StartOfFlow { link: String, length: Duration },
    /// The hooks were attached after the pod had sent these packets.
    StartOfPod { link: String, packets: u64, into_run: Duration },
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Change { description, into_run } => {
                write!(f, "just before: {description}, {} into the run", Brief(*into_run))
            }
            Self::PodAge(pod, age) => write!(f, "pod {pod} was {} old", Brief(*age)),
            Self::Unhooked(unhooked) => unhooked.fmt(f),
            Self::AlsoDropped(drop) => write!(f, "besides, {drop}"),
            Self::Mark(mark, rule) => {
                write!(f, "the packet had the mark {mark:#x}, for the policy rule: {}", rule.text)
            }
            Self::Contrast(contrast) => contrast.fmt(f),
            Self::UnreadableRecords => {
                f.write_str("not seen: records from that time that this version cannot read")
            }
            Self::FoundOnPeer { peer, node } => {
                write!(f, "from the recording of {peer}, where it arrived from {node}")
            }
        }
    }
}

impl fmt::Display for Unhooked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Always { link } => write!(f, "not seen: {link}, which has no hooks"),
            Self::StartOfFlow { link, length } => write!(
                f,
                "not seen: the flow's first {}, before the hooks were on {link}",
                Brief(*length)
            ),
            Self::StartOfPod { link, packets, into_run } => write!(
                f,
                "not seen: the pod's first {packets} packets, before the hooks were on {link} {} into the run",
                Brief(*into_run)
            ),
        }
    }
}
