//! The types and code that the kernel programs and the daemon share: ring records, settings, the
//! packet parsers and the measurement of a connection.
//!
//! Internal to viptrace. Nothing here is a stable API.
#![no_std]

pub mod connection;
pub mod dns;
pub mod glance;
pub mod held;
pub mod key;
pub mod packet;
pub mod parse;
pub mod record;
pub mod segment;
pub mod settings;
