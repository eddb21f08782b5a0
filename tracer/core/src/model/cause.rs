//! The causes that viptrace names, and the one table that says how each is treated.
//!
//! A cause's code is part of the interface. Findings are listed in the order of the table.

use serde::Serialize;

macro_rules! causes {
    ($($cause:ident: $scope:ident $sign:ident $applies:ident $outcome:ident
        $absorbed:ident $lag:ident $revised:ident;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
        #[derive(strum::Display, strum::EnumString, strum::VariantArray, strum::VariantNames)]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case", ascii_case_insensitive)]
        pub enum Cause {
            $($cause,)*
        }

        impl Cause {
            /// Its row of the table.
            pub(crate) fn traits(self) -> Traits {
                match self {
                    $(Self::$cause => Traits {
                        scope: Scope::$scope,
                        sign: Sign::$sign,
                        applies_to: AppliesTo::$applies,
                        outcome: Shown::$outcome,
                        absorbed_by: AbsorbedBy::$absorbed,
                        rule_lag: RuleLag::$lag,
                        revised: Revised::$revised,
                    },)*
                }
            }
        }
    };
}

causes! {
    //                     scope   sign      applies   outcome      absorbed by rule lag    revised
    UplinkDown:            Node    NodeState Unsent    AsSeen       Nothing     Never       Usual;
    CniNotReady:           Node    NodeState OneWay    AsSeen       Nothing     Never       Usual;
    VipNotTranslated:      Node    Path      OneWay    Untranslated Nothing     NewRules    Always;
    FrontendNotTranslated: Node    Path      OneWay    Untranslated Nothing     NewRules    Always;
    StaleEndpoint:         Node    Failure   Answered  Misrouted    Nothing     OldEndpoint Always;
    MissingEndpoint:       Node    Failure   Unsent    AsSeen       Nothing     Hidden      Usual;
    StaleConntrack:        Node    Failure   OneWay    Misrouted    Nothing     OldEntry    InDoubt;
    ReplyNotTranslated:    Node    Path      OneWay    Misrouted    Nothing     Never       Usual;
    SourceNotTranslated:   Node    Failure   TwoWay    Misrouted    Either      Never       Always;
    DuplicateAddress:      Node    Path      Answered  Misrouted    Nothing     Never       Usual;
    HairpinBlocked:        Node    Failure   OneWay    AsSeen       Nothing     Never       Usual;
    FirewallDrop:          Node    Drop      OneWay    AsSeen       Nothing     NewVip      Usual;
    BpfDrop:               Node    Drop      OneWay    AsSeen       Nothing     Never       Usual;
    OvsDrop:               Node    Switch    OneWay    AsSeen       Either      Hidden      Usual;
    ForwardingDisabled:    Node    Drop      OneWay    AsSeen       Nothing     Never       Usual;
    RpFilter:              Node    Drop      OneWay    AsSeen       Nothing     Never       Usual;
    NoRoute:               Node    Drop      Unsent    AsSeen       Either      Never       Usual;
    WrongRoute:            Node    Failure   TwoWay    Misrouted    Either      Never       Usual;
    RoutingLoop:           Node    Path      OneWay    Misrouted    EndedPod    Never       Usual;
    NeighborFailed:        Node    Drop      OneWay    AsSeen       Either      Never       Usual;
    FdbEntryMissing:       Node    Drop      OneWay    AsSeen       Nothing     Never       Usual;
    NodeIsolated:          Node    Silence   TwoWay    AsSeen       NodeState   Never       Always;
    WrongMac:              Node    Drop      OneWay    AsSeen       Nothing     Never       Usual;
    MtuBlackHole:          Node    Failure   OneWay    AsSeen       Either      Never       Usual;
    BadChecksum:           Node    Drop      OneWay    AsSeen       Nothing     Never       Usual;
    ConntrackFull:         Node    Drop      OneWay    AsSeen       Nothing     Never       Usual;
    NatClash:              Node    Drop      OneWay    AsSeen       Nothing     Never       Usual;
    ConntrackInvalid:      Node    Failure   OneWay    AsSeen       Nothing     Never       Usual;
    QueueDrop:             Node    Drop      TwoWay    AsSeen       NodeState   Never       Usual;
    KernelDrop:            Node    Drop      OneWay    AsSeen       Either      Never       Usual;
    PolicyDrop:            Policy  Drop      OneWay    AsSeen       Nothing     Never       Usual;
    ProxyRefused:          Pod     Drop      OneWay    AsSeen       Nothing     Never       Usual;
    PodBypassesNode:       Pod     Path      Unsent    Misrouted    Nothing     Never       Usual;
    PortsExhausted:        Pod     Path      Unsent    AsSeen       Nothing     Never       Usual;
    DnsFailure:            Service Failure   TwoWay    AsSeen       Nothing     Never       Always;
    NoEndpoints:           Service Failure   OneWay    AsSeen       Nothing     Never       Usual;
    NoSuchPort:            Service Failure   OneWay    AsSeen       Nothing     Never       Usual;
    BackendRefused:        Service Failure   OneWay    AsSeen       Nothing     Never       Usual;
    BackendUnreachable:    Service Failure   OneWay    AsSeen       NodeState   Never       Usual;
    BackendOverloaded:     Service Failure   OneWay    AsSeen       Nothing     Never       Usual;
    RejectedRemotely:      Network Failure   OneWay    AsSeen       Nothing     Never       Usual;
    NoReply:               Network Silence   TwoWay    AsSeen       NodeState   Never       Always;
    LostBetweenNodes:      Network Silence   OneWay    AsSeen       Nothing     Never       Usual;
    Unexplained:           Unknown Failure   TwoWay    AsSeen       Either      NewRules    Always;
    BackendSlow:           Service Traffic   TwoWay    AsSeen       Nothing     Never       Usual;
    ConnectionReset:       Service Traffic   TwoWay    AsSeen       Nothing     Never       Usual;
    PacketLoss:            Network Traffic   TwoWay    AsSeen       NodeState   Never       Always;
    QueueDelay:            Node    Traffic   TwoWay    AsSeen       Nothing     Never       Usual;
}

impl Cause {
    /// Its usual scope. A rule may know better.
    pub fn scope(self) -> Scope {
        self.traits().scope
    }

    /// Whether it rests on the node's state alone, and so needs no flow and no Service.
    pub fn is_node_state(self) -> bool {
        self.traits().sign == Sign::NodeState
    }

    /// Whether it shows in the measures of traffic that mostly works. Such a cause has no bearing on
    /// the node's status.
    pub fn is_of_traffic(self) -> bool {
        self.traits().sign == Sign::Traffic
    }
}

/// How the core treats one cause.
#[derive(Clone, Copy)]
pub(crate) struct Traits {
    pub scope: Scope,
    pub sign: Sign,
    pub applies_to: AppliesTo,
    pub outcome: Shown,
    pub absorbed_by: AbsorbedBy,
    pub rule_lag: RuleLag,
    pub revised: Revised,
}

/// Where a fault lies. Only `Node` makes a node degraded or broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Scope {
    Node,
    Network,
    Service,
    Pod,
    Policy,
    /// The evidence does not say. It may be this node, which is then not called healthy.
    Unknown,
}

/// What shows a cause.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sign {
    /// The node's links, addresses, routes or CNI configuration.
    NodeState,
    /// The way that a packet went, or the state that kept it from being sent. That holds even if a reply was among events that were lost.
    Path,
    /// A drop that the kernel reported.
    Drop,
    /// A packet that ended inside a switch on this node, whether or not the kernel reported that.
    Switch,
    /// A flow's failure, together with the state of the node or the cluster.
    Failure,
    /// Silence after the packet left, which the other node's recording may explain.
    Silence,
    /// The measures of many flows together.
    Traffic,
}

/// The flows that can have a cause. A flow that failed while it expected a reply always can.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AppliesTo {
    /// No others.
    TwoWay,
    /// Also UDP flows that expect no reply.
    OneWay,
    /// Those too, and UDP calls that no packet followed.
    Unsent,
    /// Those that expect no reply too, and flows that were answered.
    Answered,
}

/// The outcome that a cause gives its flows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shown {
    /// Whatever their packets showed: dropped, refused, unanswered and so on.
    AsSeen,
    Misrouted,
    /// Misrouted for lack of a Service's rule. The finding lists the Services that do work.
    Untranslated,
}

/// What a cause may be only a symptom of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AbsorbedBy {
    /// It is a fault in itself. An untranslated VIP finds no route while the uplink is down, but its
    /// rule was missing anyway.
    Nothing,
    /// A dead uplink or CNI, which is then named in its place.
    NodeState,
    /// A pod that has ended, which is nobody's fault.
    EndedPod,
    Either,
}

/// The change to a Service that excuses a cause while the proxy catches up.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RuleLag {
    Never,
    /// The Service came, went, or changed its addresses, its ports or whether it has endpoints.
    NewRules,
    /// The same, if the packet was still addressed to the VIP.
    NewVip,
    /// The same, or the removal of any endpoint, since the backend that was chosen is not seen.
    Hidden,
    /// The flow's backend was removed, or the Service needs new rules.
    OldEndpoint,
    /// The flow's backend was removed, and the proxy has yet to delete its conntrack entries.
    OldEntry,
}

/// When a failed flow is judged again, in case other flows have since shown more.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Revised {
    /// While its cause is uncertain, or its connection is stalled.
    InDoubt,
    /// Then too, and always for UDP, where a newer flow may show a stale conntrack entry.
    Usual,
    Always,
}
