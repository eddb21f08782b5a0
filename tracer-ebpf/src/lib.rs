//! The types and code that the kernel programs and the daemon share: ring records, settings and the
//! packet parser.
//!
//! Internal to viptrace. Nothing here is a stable API.
#![no_std]

pub mod key;
pub mod packet;
pub mod parse;
pub mod prefilter;
pub mod record;
pub mod settings;
