//! What the kernel programs and the daemon share: records, settings and the packet parser.
//!
//! Internal to viptrace. Nothing here is a stable API.
#![no_std]

pub mod key;
pub mod packet;
pub mod parse;
pub mod prefilter;
pub mod record;
pub mod settings;
