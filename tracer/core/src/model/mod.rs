//! The words that sources, the core and outputs share.

pub mod audit;
pub mod baseline;
pub mod cause;
pub mod cilium;
pub mod cluster;
pub mod filter;
pub mod firewall;
pub mod histogram;
pub mod host;
pub mod mode;
pub mod net;
pub mod observation;
pub mod packet;
pub mod query;
pub mod report;
pub mod routes;
pub mod selector;
pub mod service;
pub mod text;
pub mod threshold;
pub mod traffic;
pub mod traffic_report;
