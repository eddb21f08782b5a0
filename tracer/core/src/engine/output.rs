//! What the engine gives out.

use std::sync::Arc;

use crate::model::{
    query::Query,
    report::{FindingChange, FlowReport, MonitorStatus, Start, Verdict},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Start(Start),
    /// A question for the host, which must answer it, if only to say that it cannot.
    Query(Query),
    /// A flow's outcome. It replaces any earlier report with the same id.
    Flow(Arc<FlowReport>),
    /// The outcome of a probe straight to an endpoint. It is evidence, and no flow of the run.
    Control(Arc<FlowReport>),
    /// From a monitor: a flow that has its first outcome, or that had worked and has now failed.
    Counted(Arc<FlowReport>),
    /// From a monitor: further flows that went just as this one did, by their handshake times.
    Repeated(Arc<FlowReport>, Vec<u64>),
    /// From a live monitor: a finding that was raised, or has gone.
    Finding(Box<FindingChange>),
    /// From a live monitor, once a second.
    Status(Box<MonitorStatus>),
    /// The last output.
    Verdict(Box<Verdict>),
}
