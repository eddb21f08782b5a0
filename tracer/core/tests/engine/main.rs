//! The core, on a simulated node in virtual time. None of this needs root.

mod audit;
mod builder;
mod claims;
mod crowd;
mod dedup;
mod gaps;
mod node;
mod rules;
mod timing;
mod traffic;
mod window;
