//! The kernel programs, a file per hook. They only observe: none alters, delays or drops a packet.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod backup;
mod calls;
mod client_ports;
mod connections;
mod drops;
mod filter;
mod first_look;
mod flood;
mod follow;
mod fragments;
mod held;
mod kernel;
mod leaky;
mod maps;
mod measure;
mod paged;
mod queues;
mod resets;
mod rests;
mod sites;
mod skb;
mod sockets;
mod state;
mod table;
mod tc;
mod xdp;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program in which this is reachable.
    loop {}
}
